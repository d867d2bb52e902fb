"""Bayes' rule for Gaussians: linear observations, missing entries and other likelihoods."""
