"""What follows from a fit: predictions, leave-one-out scores, components and importances."""
