"""The covariances of series that are read from a small state."""
