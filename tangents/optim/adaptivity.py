"""Which parameters an optimiser steps adaptively, read from its traced update.

Plain descent multiplies a sum of gradients by a number that all their entries share. Momentum,
schedules and clipping keep to that. An adaptive optimiser gives each entry a gain of its own, from
that entry's gradients: it divides by their size, or takes their sign.

Tracing computes nothing, and sees every branch. So it is not misled by a warm-up, by steps that are
held back, or by an optimiser that is adaptive only at some scales.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import equinox as eqx
import jax
import optax
from jaxtyping import PyTree

from tangents.core.trees import is_inexact, split
from tangents.kernels.xla.internals import Literal, ad, jaxprs_in_params


class Use(IntEnum):
    """How a value depends on the source, which is one leaf of the gradients or the parameters."""

    NONE = 0  # not at all, or through a single number
    PLAIN = 1
    ADAPTIVE = 2


_CLIPS = ("max", "min", "clamp", "stop_gradient")


def _use_of_step(step: Any, uses: list[Use]) -> list[Use]:
    name, bodies = step.primitive.name, list(jaxprs_in_params(step.params))
    most = max(uses, default=Use.NONE)
    if most is Use.NONE:
        return [most] * len(step.outvars)
    if bodies and name not in ("scan", "while") and len(bodies[0].invars) >= len(uses) - 1:
        branches = (_uses_in(body, uses[len(uses) - len(body.invars) :]) for body in bodies)
        return [max(alike) for alike in zip(*branches, strict=True)]
    if bodies:  # a loop or a scatter, in which any value may come to depend on any other
        most = max(most, *(x for body in bodies for x in _uses_in(body, [most] * len(body.invars))))
    elif name == "select_n" and uses[0]:  # a guard, such as a clip, which leaves small steps alone
        most = min(filter(None, uses[1:]), default=Use.ADAPTIVE)
    elif (
        (step.primitive not in ad.primitive_transposes and name not in _CLIPS)
        or (name in ("mul", "dot_general") and all(uses))
        or (name == "div" and uses[1])
    ):
        most = Use.ADAPTIVE
    return [most] * len(step.outvars)


def _uses_in(jaxpr: Any, of_inputs: list[Use]) -> list[Use]:
    found = dict(zip(jaxpr.invars, of_inputs, strict=True))

    def read(values: list[Any]) -> list[Use]:
        return [Use.NONE if isinstance(x, Literal) else found.get(x, Use.NONE) for x in values]

    for step in jaxpr.eqns:
        uses = zip(step.outvars, _use_of_step(step, read(step.invars)), strict=True)
        found |= {x: use for x, use in uses if getattr(x.aval, "shape", ())}
    return read(jaxpr.outvars)


class Behaviour(NamedTuple):
    is_adaptive: bool
    holds_parameter: bool  # whether the state has a copy or an average of its values


def behaviours(
    optimizer: optax.GradientTransformationExtraArgs,
    gradients: PyTree,
    state: PyTree,
    params: PyTree,
    extra: dict[str, Any],
    asked: list[Any],
) -> dict[Any, Behaviour]:
    """That for each leaf whose path is `asked`, unless it is frozen and so has no gradient."""
    (g, as_gradients), (s, as_state) = split(gradients, is_inexact), split(state, is_inexact)
    x, as_params = split(params, is_inexact)

    def update(g: list[Any], x: list[Any], s: list[Any]) -> tuple[list[Any], ...]:
        found = optimizer.update(as_gradients(g), as_state(s), as_params(x), **extra)
        return tuple(split(part, is_inexact)[0] for part in found)

    step = jax.make_jaxpr(update)(g, x, s).jaxpr
    start = jax.make_jaxpr(lambda x: optimizer.init(eqx.filter(as_params(x), eqx.is_array)))(
        x
    ).jaxpr

    def only(index: int, count: int) -> list[Use]:
        return [Use.PLAIN if i == index else Use.NONE for i in range(count)]

    def in_the_long_run(source: int) -> tuple[list[Use], list[Use]]:
        held = [Use.NONE] * len(s)
        while True:
            found = _uses_in(step, only(source, len(g) + len(x)) + held)
            steps, now = (
                found[: len(found) - len(s)],
                list(map(max, held, found[len(found) - len(s) :])),
            )
            if now == held:
                return steps, held
            held = now

    in_g, in_x = (
        [path for path, y in jax.tree.leaves_with_path(tree) if is_inexact(y)]
        for tree in (gradients, params)
    )

    def behaviour(path: Any) -> Behaviour:
        steps, sums = in_the_long_run(in_g.index(path))
        _, values = in_the_long_run(len(g) + in_x.index(path))
        is_averaged = any(a and not b for a, b in zip(values, sums, strict=True))
        is_copied = any(_uses_in(start, only(in_x.index(path), len(x))))
        return Behaviour(Use.ADAPTIVE in steps, is_averaged or is_copied)

    return {path: behaviour(path) for path in asked if path in in_g}
