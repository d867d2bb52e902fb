"""Derivatives of a function against finite differences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from tangents.core.staging import direct_pullbacks
from tangents.core.trees import is_inexact, split
from tangents.testing.compare import (
    assert_close,
    coarsest_epsilon,
    errors_as_failures,
    flat,
    floats,
    norm,
)
from tangents.testing.sampling import random_tangent

Leaves = list[Any]


@dataclass(frozen=True)
class _Probe:
    """A point, a valid direction for each argument, and how closely results must agree."""

    point: Leaves
    directions: dict[str, Leaves]
    epsilon: float
    rtol: float

    def moved(self, direction: Leaves, step: float) -> Leaves:
        pairs = zip(self.point, direction, strict=True)
        return [np.asarray(x) + step * np.asarray(t) for x, t in pairs]

    def compare(
        self, what: str, f: Callable[[Leaves], np.ndarray], direction: Leaves, slope: np.ndarray
    ) -> None:
        """Pass if a fourth-order difference agrees at any of three step sizes."""
        centre, failures = f(self.point), []
        for step in (self.epsilon**0.2 * factor for factor in (0.1, 0.01, 0.5)):
            at = {k: f(self.moved(direction, k * step)) for k in (-2, -1, 1, 2)}
            estimate = (8 * (at[1] - at[-1]) - (at[2] - at[-2])) / (12 * step)
            # The one-sided difference gives a scale where the slope itself is zero.
            scale = max(norm(estimate), norm(at[1] - centre) / step)
            noise = 8 * self.epsilon * max(norm(centre), norm(at[2])) / step
            if norm(slope - estimate) <= self.rtol * scale + noise:
                return
            failures.append(estimate)
        raise AssertionError(
            f"{what} disagrees with finite differences.\nderivative  {slope[:8]}\n"
            f"differences {failures[0][:8]}"
        )


def _check_derivatives(
    order: str, f: Callable[[Leaves], Leaves], probe: _Probe, ct: Leaves, forward_mode: bool | None
) -> bool:
    """Check both modes of `f`, and return whether it has a forward mode."""
    value = jax.jit(f)
    gradient = flat(jax.jit(_pullback(f))(probe.point, ct))

    def paired(x: Leaves) -> np.ndarray:
        return np.array([np.sum(flat(ct) * flat(value(x))).real])

    for name, direction in probe.directions.items():
        slope = np.array([np.sum(gradient * flat(direction)).real])
        probe.compare(f"The {order} in reverse mode, in {name},", paired, direction, slope)
    if forward_mode is False:
        return False
    forward = jax.jit(lambda x, t: jax.jvp(f, (x,), (t,))[1])
    for name, direction in probe.directions.items():
        try:
            slope = flat(forward(probe.point, direction))
        except TypeError as error:
            if "custom_vjp" not in str(error):
                raise
            if forward_mode:
                raise AssertionError("There is no forward mode. Use forward_mode=True.") from error
            return False
        what = f"The {order} in forward mode, in {name},"
        probe.compare(what, lambda x: flat(value(x)), direction, slope)
    return True


def _pullback(f: Callable[[Leaves], Leaves]) -> Callable[[Leaves, Leaves], Leaves]:
    return lambda x, ct: jax.vjp(f, x)[1](ct)[0]


def _check_linearity(f: Callable[[Leaves], Leaves], probe: _Probe, a: Leaves, b: Leaves) -> None:
    # Transposition silently drops a pullback's constant term, so run the pullbacks as written.
    pull = jax.jit(_pullback(f))
    mixed = [2 * x - 3 * y for x, y in zip(a, b, strict=True)]
    with direct_pullbacks():
        at_a, at_b, at_mixed = (flat(pull(probe.point, ct)) for ct in (a, b, mixed))
    what = "The pullback is not linear in its cotangent"
    assert_close(what, at_mixed, 2 * at_a - 3 * at_b, probe.rtol, floor=norm(at_a))


def _check_transformations(f: Callable[[Leaves], Leaves], probe: _Probe, ct: Leaves) -> None:
    def both(x: Leaves) -> tuple[Leaves, Leaves]:
        out, pull = jax.vjp(f, x)
        return out, pull(ct)[0]

    single = jax.jit(both)
    what = "The value under jit, beside the forward function's,"
    assert_close(what, single(probe.point)[0], f(probe.point), probe.rtol, floor=probe.epsilon**0.5)
    points = [probe.point, probe.moved(next(iter(probe.directions.values())), 1e-2)]
    batched = jax.jit(jax.vmap(both))([np.stack(xs) for xs in zip(*points, strict=True)])
    expected = jax.tree.map(lambda *xs: np.stack(xs), *map(single, points))
    assert_close("The value and gradient under vmap", batched, expected, probe.rtol)


def check_rule(
    f: Callable[..., PyTree],
    *args: PyTree,
    order: int = 2,
    forward_mode: bool | None = None,
    rtol: float | None = None,
    seed: int = 0,
) -> None:
    """Check the derivatives of `f` at `args`, in every floating-point leaf.

    Both modes are compared with finite differences along directions that are valid for each
    type. Pullbacks must be linear, and `jit` and `vmap` must change nothing.

    Args:
        f: A function of pytrees, with or without rules of its own.
        *args: The point, at which `f` must be smooth. Prefer float64.
        order: 2 also checks the derivatives of the gradient; 1 does not.
        forward_mode: `None` checks it if `f` has one, `True` demands it, and `False` skips it.
        rtol: By default 1e-6 in float64, and 1e-2 in float32.
        seed: Chooses the directions.

    Examples:
        >>> import tangents as tg
        >>> from tangents.testing import check_rule
        >>> check_rule(tg.logdet, tg.Diagonal([1, 2]))
    """
    leaves, rebuild = split(args, is_inexact)
    point = [jnp.asarray(x, jax.typeof(x).dtype) for x in leaves]

    def function(x: Leaves) -> Leaves:
        return [jnp.asarray(y) for y in floats(f(*rebuild(x)))]

    with errors_as_failures():
        keys = iter(jax.random.split(jax.random.key(seed), len(args) + 3))
        out = f(*rebuild(point))
        epsilon = max(coarsest_epsilon(point), coarsest_epsilon(out))
        if not np.isfinite(flat(out)).all():
            raise AssertionError(f"The value is not finite at these arguments: {out}.")
        directions = {}
        for i, arg in enumerate(args):
            if floats(arg):
                values = np.nan_to_num(flat(arg), posinf=0, neginf=0)
                size = norm(values) / max(values.size, 1) ** 0.5 or 1.0
                tangent = [t * size for t in floats(random_tangent(next(keys), arg))]
                parts = [
                    tangent if j == i else list(map(jnp.zeros_like, floats(x)))
                    for j, x in enumerate(args)
                ]
                directions[f"argument {i}"] = [t for part in parts for t in part]
        probe = _Probe(point, directions, epsilon, rtol or (1e-6 if epsilon < 1e-10 else 1e-2))
        ct, other = (floats(random_tangent(next(keys), out)) for _ in range(2))

        _check_linearity(function, probe, ct, other)
        _check_transformations(function, probe, ct)
        has_forward = _check_derivatives("derivative", function, probe, ct, forward_mode)
        if order > 1:
            outer = floats(random_tangent(next(keys), args))
            gradient = _pullback(function)
            mode = None if has_forward else False
            _check_derivatives("second derivative", lambda x: gradient(x, ct), probe, outer, mode)
