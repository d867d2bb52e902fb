"""Covariances that are a base of any type and a correction, and are never formed."""
