"""Whole time series: state-space models, and the Gaussians that they are."""

# This holds no public name. It registers the density and the conditioning of a `Quasiseparable`.
from tangents.distributions.series import quasiseparable_rules  # noqa: F401
