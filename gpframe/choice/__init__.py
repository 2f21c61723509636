"""Choose the kernel, a transform of y and the shape of the noise from the data."""
