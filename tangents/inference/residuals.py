"""Fewer stored arrays in the reverse pass of a filter's step.

JAX stores every array that a derivative reads, even a transpose of one that it stores already. In
a `scan`, each costs a kernel to write it and one to read it, which for a small state is more than
the work of finding it again.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from tangents.core.trees import Packed
from tangents.matrices.abstract.base import AbstractMatrix

_CHEAP = {
    *(lax.transpose_p, lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p, lax.rev_p),
    *(lax.concatenate_p, lax.slice_p, lax.pad_p, lax.iota_p),
    *(lax.select_n_p, lax.convert_element_type_p, lax.bitcast_convert_type_p),
    *(lax.add_p, lax.sub_p, lax.mul_p, lax.neg_p, lax.abs_p, lax.sign_p),
    *(lax.eq_p, lax.ne_p, lax.ge_p, lax.gt_p, lax.le_p, lax.lt_p, lax.and_p, lax.not_p),
}


def as_step(function: Callable[..., Any], state: AbstractMatrix) -> Callable[..., Any]:
    """The same function. For a dense, definite `state`, its reverse pass repeats the cheap steps.

    The work on other states has branches, which the reverse pass would repeat too.
    """
    if not (state.matrix_traits.stores_dense and state.matrix_traits.definite):
        return function
    lean = jax.checkpoint(
        lambda args: Packed.of(function(*args.unpack())),
        prevent_cse=False,
        policy=lambda primitive, *_, **__: primitive not in _CHEAP,
    )
    return lambda *args: lean(Packed.of(args)).unpack()
