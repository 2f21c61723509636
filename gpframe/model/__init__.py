"""The log joint of the hyperparameters and the data."""
