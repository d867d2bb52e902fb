"""Bayes' rule for linear observations with Gaussian noise. `routes.py` is the place to start."""
