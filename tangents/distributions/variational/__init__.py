"""Expectations by quadrature, and the Gaussian that maximises the evidence lower bound."""
