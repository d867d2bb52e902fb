"""Gaussian approximations to posteriors whose likelihood is not Gaussian."""
