"""Matrices that are stored as n × n arrays."""
