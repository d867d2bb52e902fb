"""A Kronecker product plus noise: the covariance of a Gaussian process on a grid.

This folder uses the library's public names alone, so it is also the model of a first-class type.
"""
