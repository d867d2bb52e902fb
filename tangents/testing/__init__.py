"""Checkers for your own rules and types. Each raises `AssertionError`, and says what failed.

Their oracles are finite differences and dense autodiff, never `project`.
"""

from tangents.testing.matrix import check_matrix
from tangents.testing.projection import check_projection
from tangents.testing.rule import check_rule
from tangents.testing.sampling import random_tangent

__all__ = ["check_matrix", "check_projection", "check_rule", "random_tangent"]
