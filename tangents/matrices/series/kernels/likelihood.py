"""The log-likelihood of a series, and its gradient.

The compiled method has a reverse pass of its own. The portable one, and with it every higher
derivative, is autodiff of `kalman.py`.
"""

from functools import reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import diagonal
from tangents.kernels.units import sum_of_logs
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.series.kernels import kalman, regression
from tangents.matrices.series.kernels.kalman import CHAIN_AXES, SERIES_AXES, Chain, Series
from tangents.matrices.series.kernels.loops import prepended


class Evidence(NamedTuple):
    value: Array  # without the constants of the normal densities
    faults: Array  # 1 if an observation's variance is rounding, and then those of the fit of z


def evidence_of(found: regression.Fit, variances: Array, is_clear: Array) -> Evidence:
    faults = prepended(~is_clear, found.faults)
    return Evidence(found.log_integral - sum_of_logs(variances) / 2, faults.astype(variances.dtype))


def _by_gains(chain: Chain, series: Series, precisions: Array) -> Evidence:
    gains = kalman.gains(chain)
    means, innovations = gains.innovations(*series.as_columns())
    rounding = regression.squared_rounding(chain.steps, means[..., 1:], gains.variances())
    found = regression.fit(innovations, precisions, rounding)
    is_clear = kalman.has_clear_variances(chain, diagonal(gains.predicted), gains.variances())
    return evidence_of(found, gains.variances(), is_clear)


def _portable(*arrays: Array) -> Evidence:
    return _by_gains(Chain.of_leaves(*arrays[:6]), Series(*arrays[6:9]), arrays[9])


# The places of the operands that have derivatives: all but the mask and the precisions.
_MOVING = 0, 1, 2, 3, 4, 6, 7, 8


def _portable_with_gradients(*arrays: Array) -> tuple[Array, ...]:
    (value, faults), gradients = jax.value_and_grad(_portable, _MOVING, has_aux=True)(*arrays)
    return value, faults, *gradients


_OPERANDS = f"{CHAIN_AXES},{SERIES_AXES},z"
_value = Kernel("series_likelihood", f"{_OPERANDS}->,3", _portable)
_with_gradients = Kernel(
    "series_likelihood",
    f"{_OPERANDS}->,3,dd,Fdd,Qdd,Hmd,Rm,{SERIES_AXES}",
    _portable_with_gradients,
)


@lasting_jvp
def log_likelihood(chain: Chain, series: Series, precisions: Array) -> Evidence:
    """`precisions` are those of z in `regression.py`, and have no derivative."""
    return Evidence(*_value(*jax.tree.leaves((chain, series)), precisions))


@log_likelihood.defjvp
def _(primals: Any, tangents: Any) -> tuple[Evidence, Evidence]:
    value, faults, *gradients = _with_gradients(*jax.tree.leaves(primals))
    changes = jax.tree.leaves(tangents)
    terms = (jnp.sum(g * changes[i]) for i, g in zip(_MOVING, gradients, strict=True))
    return Evidence(value, faults), Evidence(reduce(add, terms), jnp.zeros_like(faults))
