"""Sums that are never formed."""
