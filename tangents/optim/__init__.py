"""Optimisation steps that respect structure. Needs the `optim` extra."""

from tangents._extras import require

require("optax", extra="optim")

from tangents.optim.fisher import fisher_descent
from tangents.optim.information import fisher_gradient, register_fisher
from tangents.optim.positive import keep_positive
from tangents.optim.retraction import register_retraction, retract

__all__ = [
    "fisher_descent",
    "fisher_gradient",
    "keep_positive",
    "register_fisher",
    "register_retraction",
    "retract",
]
