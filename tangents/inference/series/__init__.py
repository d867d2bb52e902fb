"""The likelihood, filter and smoother of a whole time series."""
