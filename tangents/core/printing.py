"""How matrices and distributions print: with their values if they are small, and known."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from tangents.core.trees import is_array, is_traced

MOST_SHOWN = 64


class _Values:
    def __init__(self, x: Any):
        self.text = np.array2string(np.asarray(x), precision=6, separator=", ")

    def __repr__(self) -> str:
        return self.text


def formatted(module: eqx.Module) -> str:
    arrays = [x for x in jax.tree.leaves(module) if is_array(x)]
    if (
        is_traced(arrays)
        or sum(x.size for x in arrays) > MOST_SHOWN
        or not all(map(_is_here, arrays))
    ):
        return eqx.tree_pformat(module)
    return eqx.tree_pformat(jax.tree.map(lambda x: _Values(x) if is_array(x) else x, module))


def _is_here(x: Any) -> bool:
    if not isinstance(x, jax.Array):
        return True
    is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return not (is_key or x.is_deleted()) and x.is_fully_addressable
