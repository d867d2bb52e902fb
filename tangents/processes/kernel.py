"""What a kernel on a line is, its sums and products, and its predictions."""

import abc
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array

from tangents.core.batching import MATRIX, align_batches, vectorize
from tangents.core.errors import TangentError
from tangents.core.exporting import register_for_export
from tangents.core.staging import compiled, eagerly_if_known
from tangents.core.trees import held_fixed, is_traced
from tangents.distributions.base import AbstractModel
from tangents.inference.series.arguments import as_shocks
from tangents.kernels.arrays import (
    diagonal,
    epsilon,
    in_any_member,
    matmul,
    nan_unless,
    plus,
    promote,
    stack,
    varying_like,
)
from tangents.matrices.abstract.base import MatrixLike
from tangents.matrices.covariance.refusals import refuse_nan
from tangents.matrices.covariance.status import Fault
from tangents.matrices.reading.inputs import (
    ArrayInput,
    as_array,
    as_field,
    common_dtype,
    in_common_precision,
    with_precision,
)
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import as_matrix, as_real_vectors, operation
from tangents.matrices.series.kernels import square_root
from tangents.matrices.series.kernels.kalman import Chain, Series
from tangents.matrices.series.matrix import Quasiseparable, as_chain
from tangents.processes.times import Gaps, as_times, gaps_of, is_negligible, merged

# The most by which the rounding of the times may change an entry of a transition.
MOST_CHANGE = 0.01


class AbstractKernel(AbstractModel):
    """A stationary Gaussian process on a line that is read from a small Markov state.

    A subclass writes three methods for one kernel. Its `positive_fields` are kept positive by
    `unconstrained` and `keep_positive`, and with `leaf_ranks` its parameters may be a batch.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> from tangents.processes import AbstractKernel
        >>> class Constant(AbstractKernel):
        ...     variance: jax.Array
        ...     positive_fields = ("variance",)
        ...     def stationary_covariance(self):
        ...         return self.variance * jnp.ones((1, 1))
        ...     def readout(self):
        ...         return jnp.ones(1)
        ...     def step(self, gap):
        ...         return jnp.ones((1, 1)), jnp.zeros((1, 1))
        >>> tg.to_dense(Constant(jnp.array(2.0)).covariance([0, 5])).tolist()
        [[2.0, 2.0], [2.0, 2.0]]
    """

    @abc.abstractmethod
    def stationary_covariance(self) -> Array:
        """The covariance P of the state at any one time, `(d, d)`."""

    @abc.abstractmethod
    def readout(self) -> Array:
        """The vector h, `(d,)`, for which the process is h · state."""

    @abc.abstractmethod
    def step(self, gap: Array) -> tuple[Array, Array]:
        """The transition F and the noise Q over one `gap` ≥ 0.

        Q equals P − F P Fᵀ. That difference cancels at short gaps, so find Q without it if you can.
        """

    def at_offset(self, offset: Array) -> Array:
        """The covariance of two points that differ by `offset`, `(d,)`.

        By default it comes from `step`, and d must be 1. Override it for a kernel that is positive
        definite in more dimensions.
        """
        if len(offset) != 1:
            raise TangentError(
                f"{type(self).__name__} is a kernel on a line, but these points have {len(offset)} "
                "coordinates. Use Matern, or write a function of two points."
            )
        h, moved = self.readout(), self.step(jnp.abs(offset[0]))[0]
        return matmul(h[None], matmul(matmul(moved, self.stationary_covariance()), h[:, None]))[
            0, 0
        ]

    def __call__(self, x: ArrayInput, y: ArrayInput) -> Array:
        """The covariance of the process at two points, `(..., d)`, or at two scalar times."""
        if not is_traced((x, y)):  # a large origin then costs no digits
            first, second = (np.atleast_1d(np.asarray(point)) for point in (x, y))
            x, y = np.subtract(as_times(first, "x"), as_times(second, "y")), 0
        offset = jnp.atleast_1d(plus(as_array(x, "x"), -as_array(y, "y")))
        dtype = common_dtype((self, offset))
        at_offset = vectorize(lambda kernel, offset: kernel.at_offset(offset), MATRIX, 1)
        return at_offset(with_precision(self, dtype), offset.astype(dtype))

    def __add__(self, other: "AbstractKernel") -> "AbstractKernel":
        return Sum(self, other)

    def __mul__(self, other: "AbstractKernel") -> "AbstractKernel":
        return Product(self, other)

    def __radd__(self, other: "AbstractKernel") -> "AbstractKernel":
        return (
            self if isinstance(other, int) and other == 0 else Sum(other, self)
        )  # as `sum` starts

    def __rmul__(self, other: "AbstractKernel") -> "AbstractKernel":
        return Product(other, self)

    def covariance(self, times: ArrayInput) -> Quasiseparable:
        """That of the process at sorted `times`, `(..., T)`. They may tie.

        Raises:
            TangentError: If the times are not sorted, or are floats whose rounding is large beside
                their gaps or the kernel's own scale. Traced, they give NaN.
        """
        return _covariance(self, _checked(self, gaps_of(as_times(times, "times"))))

    def predict(
        self, times: ArrayInput, y: ArrayInput, noise: MatrixLike | None, new_times: ArrayInput
    ) -> tuple[Array, Array]:
        """`(mean, variance)` of the process at `new_times`, given y = process + noise at `times`.

        Args:
            times: Shape `(..., T)`, in any order.
            y: Shape `(..., T)`. The process has mean zero.
            noise: A diagonal covariance, such as `ScaledIdentity(variance, T)`, or `None`.
            new_times: Shape `(..., n)`, in any order.
        """
        require_one_order({"times": (times, -1), "y": (y, -1)} | both_axes("the noise", noise))
        times, new_times = as_times(times, "times"), as_times(new_times, "new_times")
        T, y = times.shape[-1], as_real_vectors(y, "y", times.shape[-1], "times")
        noise = as_diagonal_noise(noise, T, "times")
        gaps, order = merged(times, new_times)
        found = _predict(self, _checked(self, gaps), order, y, noise)
        fault = Fault(
            "Rounding would decide the prediction: the noise is zero or tiny at times that tie or "
            "nearly tie. Give the observations more noise, or use float64."
        )
        refuse_nan(found, (self, y, noise), fault)
        return found


def as_diagonal_noise(noise: Any, size: int, of: str) -> Any:
    noise = None if noise is None else as_shocks(noise, size, "noise", of)
    if noise is not None and size > 1 and not as_matrix(noise).matrix_traits.diagonal:
        raise TangentError(
            f"This call needs diagonal noise, but got a {type(noise).__name__}. Pass "
            f"Diagonal(variances) or ScaledIdentity(variance, {size})."
        )
    return noise


def set_parameters(kernel: AbstractKernel, **given: ArrayInput) -> None:
    """Store scalars in one precision and one batch rank. A variance may be zero."""
    require_one_order({name: (x, -1) for name, x in given.items()})
    for name, x in given.items():
        with eagerly_if_known(x):
            given[name] = x = as_field(x, name, "")
            if jnp.iscomplexobj(x) or not (is_traced(x) or jnp.all(is_allowed(name, x))):
                raise TangentError(
                    f"{type(kernel).__name__}'s {name} must be finite and positive, but is {x}."
                )
    for name, x in zip(
        given, align_batches(in_common_precision(*given.values()), [0] * len(given)), strict=True
    ):
        setattr(kernel, name, x)


def is_allowed(name: str, x: Array) -> Array:
    return jnp.isfinite(x) & ((x >= 0) if name == "variance" else (x > 0))


def checked_variance(kernel: Any) -> Array:
    """Its variance, or NaN if any of its parameters is not valid, as traced ones may not be."""
    allowed = [is_allowed(name, getattr(kernel, name)) for name in kernel.positive_fields]
    return nan_unless(jnp.all(stack(allowed)), kernel.variance)


class _AbstractPair(AbstractKernel):
    first: AbstractKernel
    second: AbstractKernel

    leaf_ranks = {"first": MATRIX, "second": MATRIX}

    def __init__(self, first: AbstractKernel, second: AbstractKernel):
        if not (isinstance(first, AbstractKernel) and isinstance(second, AbstractKernel)):
            raise TangentError(
                f"Only kernels can be added and multiplied, but got a {type(first).__name__} and a "
                f"{type(second).__name__}. To scale a kernel, set its variance. To add noise, use "
                "`tg.add(kernel.covariance(times), noise)`."
            )
        self.first, self.second = align_batches([first, second], [MATRIX, MATRIX])


@final
class Sum(_AbstractPair):
    """Two independent processes added, with their states side by side."""

    def at_offset(self, offset: Array) -> Array:
        return self.first.at_offset(offset) + self.second.at_offset(offset)

    def stationary_covariance(self) -> Array:
        return block_diag(
            *in_common_precision(
                self.first.stationary_covariance(), self.second.stationary_covariance()
            )
        )

    def readout(self) -> Array:
        return jnp.concatenate(promote(self.first.readout(), self.second.readout()))

    def step(self, gap: Array) -> tuple[Array, Array]:
        F, Q = map(block_diag, *in_common_precision(self.first.step(gap), self.second.step(gap)))
        return F, Q


def _kron(a: Array, b: Array) -> Array:
    return jnp.kron(*promote(a, b))


@final
class Product(_AbstractPair):
    """The product of two kernels, whose state is the Kronecker product of theirs."""

    def at_offset(self, offset: Array) -> Array:
        return self.first.at_offset(offset) * self.second.at_offset(offset)

    def stationary_covariance(self) -> Array:
        return _kron(self.first.stationary_covariance(), self.second.stationary_covariance())

    def readout(self) -> Array:
        return _kron(self.first.readout(), self.second.readout())

    def step(self, gap: Array) -> tuple[Array, Array]:
        """With P = F P Fᵀ + Q for each, the product's noise is a sum, and nothing is subtracted."""
        (F, Q), (G, R) = self.first.step(gap), self.second.step(gap)
        moved = matmul(matmul(F, self.first.stationary_covariance()), F.T)
        return _kron(F, G), plus(_kron(Q, self.second.stationary_covariance()), _kron(moved, R))


@compiled
def _survives_rounding(kernel: AbstractKernel, gaps: Array, doubt: Array) -> Array:
    """Whether the times' rounding is small beside their gaps, and hardly changes any transition."""

    def one(kernel: AbstractKernel, gaps: Array, doubt: Array) -> Array:
        is_fine = is_negligible(gaps, doubt)
        for x in jax.tree.leaves(kernel):  # under `shard_map`, the branches must vary alike
            is_fine = varying_like(is_fine, x)
        return lax.cond(
            in_any_member(~is_fine),
            lambda: is_fine | by_steps(kernel, gaps, doubt),
            lambda: is_fine,
        )

    def by_steps(kernel: AbstractKernel, gaps: Array, doubt: Array) -> Array:
        F, moved = (jax.vmap(kernel.step)(x)[0] for x in (gaps, gaps + doubt))
        deviations = jnp.sqrt(diagonal(kernel.stationary_covariance())).astype(gaps.dtype)
        changes = jnp.abs(moved - F) * deviations[None, None]
        # Times that begin near zero are as finely spaced as their range allows, however many they
        # are.
        span, most = jnp.sum(gaps), jnp.max(doubt, initial=0)
        is_crowded = (16 * len(gaps) * most > span) & (most > 4 * epsilon(gaps) * span) & (span > 0)
        return ~is_crowded & ~jnp.any(changes > MOST_CHANGE * deviations[None, :, None])

    dtype = common_dtype((kernel, gaps))
    return vectorize(one, MATRIX, 1, 1)(
        *held_fixed((with_precision(kernel, dtype), gaps.astype(dtype), doubt.astype(dtype)))
    )


def _checked(kernel: AbstractKernel, gaps: Gaps) -> Array:
    if gaps.doubt is None:
        return gaps.sizes
    valid = _survives_rounding(kernel, gaps.sizes, gaps.doubt)
    if is_traced(valid):
        return nan_unless(
            valid[..., None], plus(gaps.sizes, jnp.zeros((), common_dtype((kernel, gaps.sizes))))
        )
    if not valid.all():
        raise TangentError(
            "These times are too far from zero for their precision: rounding has moved them by up "
            f"to {np.max(gaps.doubt) / 2:.3g}, which changes their gaps. Subtract their origin "
            "first, or pass them as integers, or as a NumPy array of float64."
        )
    return gaps.sizes


def _of_one(kernel: AbstractKernel, gaps: Array) -> Quasiseparable:
    # Traced times may be out of order. Every entry depends on the start, so its NaN marks them all.
    start = nan_unless(jnp.all(gaps >= 0), kernel.stationary_covariance())
    readout, (F, Q) = kernel.readout(), jax.vmap(kernel.step)(gaps)
    readout, diag = (
        jnp.broadcast_to(readout, (len(gaps) + 1, len(start))),
        jnp.zeros(len(gaps) + 1, gaps.dtype),
    )
    return with_precision(Quasiseparable(start, F, Q, readout, diag), gaps.dtype)


@operation
def _covariance(kernel: AbstractKernel, gaps: Array) -> Quasiseparable:
    dtype = common_dtype((kernel, gaps))
    return vectorize(_of_one, MATRIX, 1)(with_precision(kernel, dtype), gaps.astype(dtype))


@operation
def _predict(
    kernel: AbstractKernel, gaps: Array, order: Array, y: Array, noise: Any
) -> tuple[Array, Array]:
    """The new times join the old as steps that are not seen, and all are smoothed."""

    def one(kernel: AbstractKernel, gaps: Array, order: Array, y: Array, noise: Any) -> Any:
        (start, steps), T = as_chain(_of_one(kernel, gaps)), len(y)
        variances = jnp.zeros_like(y) if noise is None else as_matrix(noise).diagonal()
        data, variances = (jnp.pad(x, (0, len(order) - T))[order, None] for x in (y, variances))
        rows, zeros = (
            steps.rows._replace(variances=variances, seen=order[:, None] < T),
            jnp.zeros_like(start[:1]),
        )
        found, is_clear = square_root.states(
            Chain(start, steps._replace(rows=rows)), Series(zeros.T, zeros, data), smooths=True
        )
        assert found.signals is not None
        valid = is_clear & jnp.all(variances >= 0) & ~jnp.any(jnp.isnan(start))
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))[T:]
        means = matmul(rows.readout, found.means)[places, 0, 0]
        return nan_unless(valid, means), nan_unless(valid, found.signals[places, 0])

    dtype = common_dtype((kernel, gaps, y, noise))
    (kernel, noise), gaps = with_precision((kernel, noise), dtype), gaps.astype(dtype)
    return vectorize(one, MATRIX, 1, 1, 1, MATRIX)(kernel, gaps, order, y.astype(dtype), noise)


register_for_export("tangents.processes", [Sum, Product])
