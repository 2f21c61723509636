"""Ways to handle the n×n covariance, behind one protocol."""
