"""Whole programs in other libraries, each of which ends by printing its maximum."""
