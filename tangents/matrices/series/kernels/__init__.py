"""Recursions along a series: Kalman filters and smoothers, and what they are made of."""
