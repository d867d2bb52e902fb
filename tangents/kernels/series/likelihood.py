"""The log-likelihood of a series, and its gradient by a reverse pass of its own.

On a CPU each pass is one kernel, which takes the observations one at a time. For one of them, with
c = P h, variance s = h · c + r, gain g = c / s and innovation v = y − hᵀ A, the step is

    A ← A + g v        P ← P − g cᵀ

where A holds the columns of the mean. Both changes can be undone by adding, so the reverse pass
needs only the filtered state of each time. A bar marks a cotangent. On other platforms, and for
higher derivatives, autodiff of `kalman.py` gives the same gradient.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, matmul, symmetric_part
from tangents.kernels.series import kalman, regression
from tangents.kernels.series.kalman import Chain, Rows, Series, Steps, as_first_column
from tangents.kernels.series.loops import (
    at,
    combination,
    compiled_whole,
    in_turn,
    prepended,
    small_product,
)
from tangents.kernels.units import sum_of_logs
from tangents.kernels.xla.by_platform import by_platform
from tangents.kernels.xla.lasting import lasting_jvp, with_derivatives_of
from tangents.kernels.xla.primitives import Target

# The gradient of a constant is summed over this many steps at a time, so that rounding does not
# pile up over a long series.
BLOCK = 256


class Evidence(NamedTuple):
    value: Array  # without the constants of the normal densities
    faults: Array  # 1 if an observation's variance is rounding, and then those of the fit of z


def evidence_of(found: regression.Fit, variances: Array, is_clear: Array) -> Evidence:
    faults = prepended(~is_clear, found.faults)
    return Evidence(found.log_integral - sum_of_logs(variances) / 2, faults.astype(variances.dtype))


class _Saved(NamedTuple):
    cov: Array
    means: Array
    gains: Array
    variances: Array
    innovations: Array


def _forward(chain: Chain, series: Series) -> tuple[Array, _Saved]:
    k = series.start.shape[1]

    def step(state: Any, t: Array) -> tuple[Any, _Saved]:
        (P, A, largest, is_clear), (F, Q, rows) = state, at(chain.steps, t)
        largest = jnp.maximum(largest, diagonal(P))

        def observe(state: Any, row: Any) -> tuple[Any, Any]:
            (P, A, is_clear), (h, r, y) = state, row
            P, gain, variance = kalman.observe(P, h, r)
            innovation = as_first_column(y, k) - combination(h, A)
            is_clear &= kalman.is_above_rounding(variance, h, largest)
            return (P, A + gain[:, None] * innovation[None], is_clear), (gain, variance, innovation)

        inputs = *rows.inert(), at(series.data, t)
        (P, A, is_clear), found = lax.scan(observe, (P, A, is_clear), inputs)
        moved = small_product(F, A) + as_first_column(at(series.drift, t), k)
        return (kalman.predict(P, F, Q), moved, largest * kalman.kept_share(F), is_clear), _Saved(
            P, A, *found
        )

    start = chain.start, series.start, jnp.zeros_like(chain.start[0]), jnp.array(True)
    end, saved = in_turn(step, start, chain.length)
    return end[3], saved


def _backward(steps: Steps, saved: _Saved, of_rows: tuple[Array, Array], drifts: int) -> Any:
    """The gradients, given the cotangents of each row's variance and innovation."""
    T, d = saved.cov.shape[:2]
    lengths = *map(len, (steps.transition, steps.noise)), drifts, *map(len, steps.rows[:2])
    shapes = (d, d), (d, d), (d,), steps.rows.readout.shape[1:], steps.rows.variances.shape[1:]

    def unobserve(state: Any, row: Any) -> tuple[Any, Any]:
        (P, A, P_bar, A_bar), (h, g, s, v, s_bar, v_bar) = state, row
        P, A = P + (s * g)[:, None] * g[None], A - g[:, None] * v[None]
        v_bar += combination(g, A_bar)
        pulled, pushed = combination(g, P_bar), jnp.sum(A_bar * v[None], axis=1) / s
        s_bar += jnp.sum(g * (pulled - pushed))
        c_bar = pushed - 2 * pulled + s_bar * h
        h_bar = s_bar * s * g + combination(c_bar, P) - jnp.sum(A * v_bar[None], axis=1)
        P_bar += (c_bar[:, None] * h[None] + h[:, None] * c_bar[None]) / 2
        return (P, A, P_bar, A_bar - h[:, None] * v_bar[None]), (h_bar, s_bar, v_bar[0])

    def step(state: Any, t: Array) -> tuple[Any, Array]:
        (P_bar, A_bar, totals), (F, _, rows), (P, A, *of_each) = state, at(steps, t), at(saved, t)
        half = small_product(P_bar, F)
        of_move = 2 * small_product(half, P) + small_product(A_bar, A.T), P_bar, A_bar[:, 0]
        state = P, A, symmetric_part(small_product(F.T, half)), small_product(F.T, A_bar)
        inputs = rows.inert()[0], *of_each, *at(of_rows, t)
        (_, _, P_bar, A_bar), (H_bar, r_bar, y_bar) = lax.scan(
            unobserve, state, inputs, reverse=True
        )
        terms = *of_move, jnp.where(rows.seen[:, None], H_bar, 0), jnp.where(rows.seen, r_bar, 0)
        slots = [t // BLOCK if length == 1 else t for length in lengths]
        return (P_bar, A_bar, tuple(map(_added_at, totals, slots, terms))), y_bar

    totals = tuple(
        jnp.zeros((-(-T // BLOCK) if length == 1 else length, *shape), saved.cov.dtype)
        for length, shape in zip(lengths, shapes, strict=True)
    )
    # No transition follows the last step. Its terms are zero, and land in the slot before.
    end = jnp.zeros_like(saved.cov[0]), jnp.zeros_like(saved.means[0]), totals
    return in_turn(step, end, T, reverse=True)


def _added_at(total: Array, slot: Array, term: Array) -> Array:
    return lax.dynamic_update_index_in_dim(
        total, at(total, slot) + term, slot, 0, allow_negative_indices=False
    )


def _in_turn(
    target: Target, chain: Chain, series: Series, precisions: Array
) -> tuple[Evidence, Any]:
    d = max(series.start.shape)
    is_clear, saved = compiled_whole(target, d, _forward, chain, series)
    scales = lax.rsqrt(saved.variances)[..., None]
    whitened = saved.innovations * scales
    rounding = regression.squared_rounding(chain.steps, saved.means[..., 1:], saved.variances)
    found = regression.fit(whitened, precisions, rounding)

    def gradients() -> tuple[Chain, Series]:
        of_columns = matmul(found.residual, found.mean.T) + matmul(found.basis, found.root.T)
        of_whitened = -jnp.hstack([found.residual, of_columns]).reshape(whitened.shape)
        of_variances = -(1 + jnp.sum(of_whitened * whitened, axis=2)) / saved.variances / 2
        backward = partial(_backward, drifts=len(series.drift))
        steps = chain.steps._replace(noise=chain.steps.noise[:, :0, :0])  # only its length is used
        (P_bar, A_bar, totals), y_bar = compiled_whole(
            target, d, backward, steps, saved, (of_variances, of_whitened * scales)
        )
        primals = *chain.steps[:2], series.drift, *chain.steps.rows[:2]
        F, Q, drift, H, r = (
            jnp.sum(total, 0, keepdims=True) if len(x) == 1 else total
            for total, x in zip(totals, primals, strict=True)
        )
        return _floats(Chain(P_bar, Steps(F, Q, Rows(H, r, chain.steps.rows.seen)))), Series(
            A_bar, drift, y_bar
        )

    return evidence_of(found, saved.variances, is_clear), gradients


def _floats(chain: Chain) -> Chain:
    """The chain without its mask, which has no derivative."""
    return _with_mask(chain, None)


def _with_mask(chain: Chain, seen: Any) -> Chain:
    return Chain(chain.start, chain.steps._replace(rows=chain.steps.rows._replace(seen=seen)))


def _by_gains(chain: Chain, series: Series, precisions: Array) -> Evidence:
    gains = kalman.gains(chain)
    means, innovations = gains.innovations(*series.as_columns())
    rounding = regression.squared_rounding(chain.steps, means[..., 1:], gains.variances())
    found = regression.fit(innovations, precisions, rounding)
    is_clear = kalman.has_clear_variances(chain, diagonal(gains.predicted), gains.variances())
    return evidence_of(found, gains.variances(), is_clear)


def _by_autodiff(chain: Chain, series: Series, precisions: Array) -> tuple[Evidence, Any]:
    def value(floats: Chain, series: Series) -> tuple[Array, Evidence]:
        found = _by_gains(_with_mask(floats, chain.steps.rows.seen), series, precisions)
        return found.value, found

    gradients, found = jax.grad(value, (0, 1), has_aux=True)(_floats(chain), series)
    return found, gradients


def _blank(like: Array) -> Evidence:
    return Evidence(*(jax.ShapeDtypeStruct(shape, like.dtype) for shape in [(), (3,)]))  # type: ignore[arg-type]


@lasting_jvp
def log_likelihood(chain: Chain, series: Series, precisions: Array) -> Evidence:
    """`precisions` are those of z in `regression.py`, and have no derivative."""

    def method(target: Target, *args: Any) -> Evidence:
        return _in_turn(target, *args)[0] if target.cpu else _by_gains(*args)

    return by_platform(method, _blank(precisions), chain, series, precisions)


@log_likelihood.defjvp
def _(primals: Any, tangents: Any) -> tuple[Evidence, Evidence]:
    def method(target: Target, *args: Any) -> tuple[Evidence, Any]:
        if not target.cpu:
            return _by_autodiff(*args)
        found, gradients = _in_turn(target, *args)
        return found, gradients()

    chain, series, precisions = primals
    both = by_platform(method, (_blank(precisions), (_floats(chain), series)), *primals)
    found, gradients = with_derivatives_of(_by_autodiff, both, *primals)
    pairs = jax.tree.map(
        lambda g, t: jnp.sum(g * t), gradients, (_floats(tangents[0]), tangents[1])
    )
    return found, Evidence(jax.tree.reduce(jnp.add, pairs), jnp.zeros_like(found.faults))
