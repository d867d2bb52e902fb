"""Primitives whose method is chosen at lowering.

The best method depends on the platform, and on the size of the whole batch. While a function is
traced, it knows neither: `vmap` may yet add axes. A primitive's lowering rule knows both.
"""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tangents.kernels.xla import native


class Target(NamedTuple):
    cpu: bool = False
    partitioned: bool = False  # whether XLA will split the program over devices
    tpu: bool = False
    exported: bool = False  # for another process, which may lack the compiled kernels

    def has_native(self, dtype: Any) -> bool:
        """Whether a step takes its compiled method. This is the one place where that is chosen.

        XLA cannot split a call that it does not know, and would gather its operands instead.
        """
        if not self.cpu or self.partitioned or self.exported or dtype not in ("float32", "float64"):
            return False
        if not native.has_native_kernels():
            native.warn_of_absence()
        return native.has_native_kernels()


def varying_axes(x: Any) -> frozenset[Any]:
    """Those of `shard_map` along which it differs between devices."""
    return (x.aval if ad.is_undefined_primal(x) else jax.typeof(x)).manual_axis_type.varying


def _devices_left_to_xla(axes: Any) -> int:
    """Inside `shard_map`, a device sees only its own shard, except along automatic axes."""
    if not hasattr(axes, "manual_axes"):
        return getattr(axes, "num_devices", 1)
    return prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)


def _plain(avals: Any) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in avals]


def define(
    name: str,
    implementation: Callable[..., Any],
    results: int = 1,
    *,
    plain_types: Callable[..., bool] | None = None,
) -> Primitive:
    """A primitive for `implementation(target, *arrays)`. Each result has its last array's type.

    Where `plain_types(avals, **params)` holds, the implementation sees shapes and dtypes alone, and
    XLA places its work. It then need not say how each loop's state is sharded, or differs between
    devices.
    """
    primitive = Primitive(name)
    primitive.multiple_results = results > 1

    def abstract(*avals: Any, **params: Any) -> Any:
        result = avals[-1].update(weak_type=False)
        return [result] * results if results > 1 else result

    def lowering(platform: str | None, context: Any, *args: Any, **params: Any) -> Any:
        devices = _devices_left_to_xla(context.module_context.axis_context)
        exported = context.module_context.lowering_parameters.for_export
        target = Target(platform == "cpu", devices > 1, platform == "tpu", exported)
        method = mlir.lower_fun(partial(implementation, target), primitive.multiple_results)
        # The user's `jax.enable_x64` may have ended by now, so the arrays say whether it held.
        is_wide = any(
            x.dtype.name.endswith(("t64", "x128")) for x in (*context.avals_in, *context.avals_out)
        )
        lower = jax.enable_x64(is_wide or jax.enable_x64.value)(method)
        if not (plain_types and plain_types(context.avals_in, **params)):
            return lower(context, *args, **params)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            plain = {name: _plain(getattr(context, name)) for name in ("avals_in", "avals_out")}
            return lower(context.replace(**plain), *args, **params)

    # An eager call is compiled too, so that it is lowered for the platform that holds its arrays.
    @cache
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(partial(primitive.bind, **params))

    def eagerly(*arrays: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*arrays)

    primitive.def_impl(eagerly)
    primitive.def_abstract_eval(abstract)
    for platform in (None, "cpu", "tpu"):
        mlir.register_lowering(primitive, partial(lowering, platform), platform=platform)
    return primitive


def define_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Set `rule(arrays, axes, **params)` for `vmap`. It may assume that some array is mapped."""

    def batcher(_axis: Any, arrays: Any, axes: Any, **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return rule(arrays, axes, **params)
        result = primitive.bind(*arrays, **params)
        return result, [None] * len(result) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batcher
