"""Adapters to NumPyro, Distrax and Lineax. Each module needs the extra of its name."""
