"""Hyperparameters: how they are declared and named, and their priors."""
