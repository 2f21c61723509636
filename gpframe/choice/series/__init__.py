"""The default model of a time series: its seasons, its priors, and a quick fit of its variances."""
