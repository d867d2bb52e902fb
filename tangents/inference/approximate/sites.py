"""The Gaussians among which the best one lies, and the bound at each.

Let E be the expected log-likelihood, as a function of the means and variances v of η = H x. The
best q is the prior times a factor exp(b η − W η² / 2) for each term, with η measured from its prior
mean. These are the `Sites`. That product is an `update`, as a step of `laplace` is. At the optimum,

    W = −2 ∂E/∂v        b = ∂E/∂η + W η

For any sites, tr(Σ⁻¹ Σ_q) = n − Σ W v. So the bound needs no trace, and holds for any prior:

    E + ½ Σ W v − ½ shiftᵀ Σ⁻¹ shift + ½ log (det Σ_q / det Σ)
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from tangents.inference.approximate.expansion import Model, Weights
from tangents.inference.variances import unchecked_variances
from tangents.kernels.arrays import at_least, stack
from tangents.kernels.quadrature import Quadrature, plain_expectation
from tangents.matrices.dispatch.posterior import Conditional


class Sites(NamedTuple):
    precision: Array  # W
    information: Array  # b

    @classmethod
    def matching(cls, moved: Array, slope: Array, bend: Array) -> "Sites":
        """Those with this slope and second derivative, where η has `moved` from its prior mean."""
        return cls(-bend, slope - bend * moved)

    @property
    def weights(self) -> Weights:
        return Weights.of(self.precision[:, None, None])


class Candidate(NamedTuple):
    model: Model
    sites: Sites
    posterior: Conditional
    shift: Array  # of the mean of x
    moved: Array  # H shift

    @classmethod
    def of(cls, model: Model, sites: Sites, is_search: bool = False) -> "Candidate":
        weights = sites.weights
        posterior = model.posterior(weights, is_search)
        shift = posterior.shift(sites.information[:, None] / weights.scales)[:, 0]
        return cls(model, sites, posterior, shift, model.image(shift)[:, 0])

    @property
    def eta(self) -> Array:
        return self.model.image(self.model.mean)[:, 0] + self.moved

    def variances(self) -> Array:
        return at_least(0.0, unchecked_variances(self.posterior.cov, self.model.H))

    def bound(self, rule: Quadrature, variances: Array) -> tuple[Array, Array]:
        """Its value, and the size of its terms. The variances are not differentiated."""
        model, (W, b) = self.model, self.sites
        expected = plain_expectation(rule, model.terms, self.eta, variances)
        squares = model.squares(
            self.shift, (b - W * self.moved)[:, None], self.sites.weights.scales
        )
        parts = stack([jnp.sum(W * variances) / 2, -squares / 2, model.kept_volume(self.posterior)])
        size = jnp.sum(jnp.abs(expected)) + jnp.sum(jnp.abs(parts)) + len(W) + len(self.shift)
        return jnp.sum(expected) + jnp.sum(parts), size
