"""Stationary covariances at evenly spaced times."""
