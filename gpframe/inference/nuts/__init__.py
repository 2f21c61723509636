"""The No-U-Turn sampler, on a surrogate of the log likelihood."""
