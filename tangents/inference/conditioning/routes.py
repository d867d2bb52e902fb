"""The choice among the routes to a posterior.

| route | serves | file |
|---|---|---|
| add precisions | wherever Σ⁻¹ + Hᵀ R⁻¹ H has a structure | `precisions.py` |
| stay implicit | `dense=False`, if the observations are few or structured | `implicit.py` |
| rotate square roots | low rank, and whatever must be dense | `roots.py`, `singular.py` |

Two steps reduce a problem to one that these serve. `improper.py` makes a flat or restricted prior
proper, and `effects.py` takes a few dense effects away from a structured block.
"""

from dataclasses import replace
from functools import partial

from tangents.inference.conditioning.curvature import with_curvature
from tangents.inference.conditioning.effects import beside_effects
from tangents.inference.conditioning.evidence import evidence_by_densities
from tangents.inference.conditioning.implicit import stay_implicit
from tangents.inference.conditioning.improper import from_improper_prior
from tangents.inference.conditioning.observation import NoStructure, Observation
from tangents.inference.conditioning.precisions import add_precisions
from tangents.inference.conditioning.roots import (
    from_dense_roots,
    shrink_low_rank,
    widen_low_rank_precision,
)
from tangents.inference.conditioning.singular import exactly_on_low_rank, from_singular_roots
from tangents.matrices.abstract.base import may_be_singular
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.covariance.equivalents import equivalent
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.covariance.status import Fault
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.dispatch.table import CONDITION
from tangents.matrices.inverse import precision_of
from tangents.matrices.sparse.matrix import as_sparse

_NO_FACTOR = Fault(
    "The noise is singular, so the posterior is too, and a Cholesky cannot hold it. Start from a "
    "Semidefinite, or pass noise=None for observations that are all exact."
)


def find_posterior(prior: Factor, seen: Observation, dense: bool) -> Conditional:
    """The posterior by the best route, and NaN throughout if that or its input is not valid."""
    found = route_posterior(prior, seen, dense)
    for check in found.checks:
        found = found.requiring(check())
    # Observations can outweigh a negative precision, so the result need not show an invalid input.
    return found.requiring(prior.status + seen.noise.status, of_input=True)


def route_posterior(prior: Factor, seen: Observation, dense: bool) -> Conditional:
    """The same without the last checks, for the steps of a search whose end will have them."""
    if isinstance(prior.cov, Cholesky) and not (seen.noise.is_definite or seen.is_exact):
        noise = factorise(seen.noise.cov)  # its class is kept, and cannot be singular
        found = route_posterior(prior, seen._replace(noise=noise), dense)
        return found.requiring(_NO_FACTOR.unless(noise.status.ok), of_input=True)
    found = _choose(prior, seen, dense)
    is_whole = seen.curvature is None or found.has_curvature
    return found if is_whole else with_curvature(found, seen, dense)


def _choose(prior: Factor, seen: Observation, dense: bool) -> Conditional:
    """Each route that is tried gives `None` where it cannot serve."""
    # Users' rules are promised a proper prior and definite noise, so the other cases come first.
    if prior.directions is not None:
        found = beside_effects(prior, seen, dense, route_posterior)
        return found or from_improper_prior(prior, seen, dense, route_posterior)
    if seen.noise.is_definite and (found := _by_rule(prior, seen)):
        return found
    if found := beside_effects(prior, seen, dense, route_posterior):
        return found
    if may_be_singular(prior.cov) or not seen.noise.is_definite:
        found = exactly_on_low_rank(prior, seen) or stay_implicit(
            prior, seen, dense, route_posterior
        )
        return found or from_singular_roots(_formable(prior, seen, dense), seen)
    return (
        shrink_low_rank(prior, seen, dense)
        or add_precisions(prior, seen, dense)
        or widen_low_rank_precision(prior, seen)
        or _as_built_in_types(prior, seen, dense)
        or stay_implicit(prior, seen, dense, route_posterior)
        or from_dense_roots(_formable(prior, seen, dense), seen, dense)
    )


def _formable(prior: Factor, seen: Observation, dense: bool) -> Factor:
    """The prior, if a dense posterior was allowed, or is no larger than what the call was given."""
    (m, n), given = seen.H.matrix_shape, (prior.cov, seen.H, seen.noise.cov)
    if dense or n * n <= m or any(A.cost_of("matmul_columns") is Cost.DENSE for A in given):
        return prior
    raise NoStructure(
        f"With dense=False, this posterior of a {type(prior.cov).__name__} cannot avoid a {n:,} × "
        f"{n:,} array: the covariance of the observations has no structure, as with missing cells, "
        "unequal noise or another likelihood on a grid. Wrap the prior's covariance, or its large "
        "block, in Estimated(A, error=…), and give the observations noise. Or pass dense=True."
    )


def _by_rule(prior: Factor, seen: Observation) -> Conditional | None:
    """By a user's rule in the table, or that of a family which has a better way."""
    if (found := CONDITION(prior.cov, seen.H, seen.noise.matrix)) is None:
        return None
    evidence = found.log_evidence or partial(evidence_by_densities, prior, seen, found)
    return Conditional(*found)._replace(log_evidence=evidence)


def _as_built_in_types(prior: Factor, seen: Observation, dense: bool) -> Conditional | None:
    """A user's type may say that it equals a built-in one, whose structure a route can keep."""
    cov, noise, H = equivalent(prior.cov), equivalent(seen.noise.cov), seen.H
    if cov is prior.cov and noise is seen.noise.cov:
        return None
    if not H.matrix_traits.diagonal and precision_of(cov).matrix_traits.half_bandwidth:
        H = as_sparse(H) or H  # a chain that is read as a band no longer matches H's blocks
    seen = seen._replace(H=H, noise=seen.noise if noise is seen.noise.cov else factorise(noise))
    return route_posterior(replace(prior, cov=cov), seen, dense)
