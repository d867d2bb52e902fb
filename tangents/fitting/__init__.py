"""Whole fits: from an objective to its maximum, with standard errors."""
