"""What conditioning gives: a rule's `Posterior`, and the library's own fuller form of it."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array

from tangents.kernels.arrays import nan_unless
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.covariance.status import Status
from tangents.matrices.covariance.validity import nan_unless_valid
from tangents.matrices.reading.operands import as_matrix


class Posterior(NamedTuple):
    """What a rule for `"condition"` returns, for one prior and observations y = H x + ε.

    A rule is asked only if the noise is definite. Missing entries reach it as rows of zeros in H.

    Attributes:
        cov: The covariance of x given y.
        shift: From columns `(m, k)` of the surprise y − H μ, to those `(n, k)` by which μ moves.
        log_evidence: Optional. From one surprise `(m,)` to its log-density. By default that is
            found from the densities of the prior, the noise and the posterior.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> from tangents.protocol import Posterior
        >>> class Variance(tg.AbstractPDMatrix):
        ...     value: jax.Array
        ...     def to_dense(self):
        ...         return self.value[None, None]
        >>> @tg.register_pair("condition", Variance, tg.AbstractMatrix)
        ... def _(cov, H, noise):
        ...     gain = noise.solve_columns(H.to_dense())
        ...     value = 1 / (1 / cov.value + jnp.sum(gain * H.to_dense()))
        ...     return Posterior(Variance(value), lambda surprise: value * gain.T @ surprise)
        >>> p = tg.MvNormal(0, Variance(jnp.ones(()))).condition([[1]], [4], [[1]])
        >>> p.mean.tolist(), float(p.cov.value)
        ([2.0], 0.5)
    """

    cov: AbstractMatrix
    shift: Callable[[Array], Array]
    log_evidence: Callable[[Array], Array] | None = None


class Conditional(NamedTuple):
    """A `Posterior`, with what the library needs to know about it.

    Attributes:
        status: The faults that have left some part of it NaN. A part that does not depend on the
            failed step stays right, so the evidence alone never costs a posterior's checks.
        checks: Costly ones that have yet to be made. The steps of a search leave them out.
        has_curvature: Whether the precision gained Hᵀ W H for the observation's `curvature` W,
            and not just Hᵀ H.
        of_evidence: The faults that have left only the evidence NaN.
    """

    cov: AbstractMatrix
    shift: Callable[[Array], Array]
    log_evidence: Callable[[Array], Array]
    status: Status = Status()
    checks: tuple[Callable[[], Status], ...] = ()
    has_curvature: bool = False
    of_evidence: Status = Status()

    def requiring(self, status: Status, of_input: bool = False) -> "Conditional":
        """The same, but NaN throughout unless these checks pass too.

        A fault `of_input` may be the cause of the others, and so ranks before them.
        """
        if not status.faults:
            return self
        valid = status.ok
        return self._replace(
            cov=nan_unless_valid(valid, as_matrix(self.cov)),
            shift=lambda surprise: nan_unless(valid, self.shift(surprise)),
            log_evidence=lambda surprise: nan_unless(valid, self.log_evidence(surprise)),
            status=status + self.status if of_input else self.status + status,
        )
