"""Ways to learn the hyperparameters."""
