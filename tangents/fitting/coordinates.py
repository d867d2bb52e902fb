"""A fit's parameters as one vector of free numbers, and its data in float64."""

from itertools import accumulate
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, PyTree

from tangents.core.errors import TangentError
from tangents.core.trees import is_array, is_inexact, is_number, is_traced, split
from tangents.distributions.free.parameters import constrained, log_jacobian, unconstrained
from tangents.matrices.reading.inputs import as_numpy_numbers

MOST_NUMBERS = 4096


def _is_module(x: Any) -> bool:
    return isinstance(x, eqx.Module)


def _is_labelled(x: Any) -> bool:
    return hasattr(x, "to_numpy")


def _is_numbers(x: Any) -> bool:
    """Whether it is a list of Python's numbers, or of such lists, which stands for an array."""
    return (
        isinstance(x, list)
        and bool(x)
        and all(isinstance(y, int | float) or _is_numbers(y) for y in x)
    )


def _widened(x: Any) -> Any:
    if is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact):
        return x.astype(np.promote_types(x.dtype, np.float64) if x.dtype.kind == "c" else float)
    return x.astype(float) if scipy.sparse.issparse(x) else x


class _Frame(np.ndarray):
    """A data frame of numbers, which may be meant as a design or as its columns. It serves both."""

    names: tuple[Any, ...] = ()

    def __getitem__(self, key: Any) -> Any:
        places = {name: i for i, name in enumerate(self.names)}
        if isinstance(key, str):
            key = (..., places[key])
        elif isinstance(key, list) and key and all(isinstance(name, str) for name in key):
            key = (..., [places[name] for name in key])
        return np.asarray(self)[key]


def _read(x: Any) -> Any:
    if not (_is_labelled(x) or _is_numbers(x)):
        return _widened(x)
    is_frame = hasattr(x, "columns")
    try:
        values = _widened(as_numpy_numbers(x))
    except (TypeError, ValueError):  # text, or rows of several lengths
        return {name: _read(x[name]) for name in x.columns} if is_frame else x
    if is_frame:
        values = values.view(_Frame)
        values.names = tuple(x.columns)
    return values


def as_data(data: PyTree) -> PyTree:
    """Arrays in float64. They stay known, so that times, masks and patterns can be read."""
    return jax.tree.map(_read, data, is_leaf=_is_numbers)


def _on_device(x: Any) -> Array:
    """NumPy converts it, since each of JAX's conversions would be compiled."""
    if np.iscomplexobj(x):
        raise TangentError("start is complex. Hold its real and imaginary parts as two arrays.")
    return jax.device_put(np.asarray(x, float))


def _as_start(x: Any) -> Any:
    """Integers become real, except in a module, where they are sizes or indices."""
    if _is_module(x):
        return jax.tree.map(lambda y: _on_device(y) if is_inexact(y) else y, x)
    x = as_data(x)
    is_real = is_number(x) and jax.typeof(x).dtype.kind in "iufc"
    return _on_device(x) if is_real else x


def unravelled(vector: Any, like: PyTree) -> PyTree:
    """The vector's entries in place of the tree's real numbers. NumPy's stay NumPy's."""
    leaves, rebuild = split(like, is_inexact)
    pairs = zip(leaves, accumulate(x.size for x in leaves), strict=True)
    return rebuild([vector[end - x.size : end].reshape(x.shape)[()] for x, end in pairs])


class Coordinates:
    """The map from a vector to a pytree like `start`. Every method needs float64 enabled.

    Attributes:
        origin: The vector that stands for `start`.
        field_names: A name for each stored number, in the order of `fields`.
    """

    def __init__(self, start: PyTree):
        if is_traced(start):
            raise TangentError(
                "fit runs SciPy's search, so it cannot be traced. Call it outside `jit`, `grad` "
                "and `vmap`. It compiles the objective itself."
            )
        labels = {
            path: list(map(str, x.index))
            for path, x in jax.tree.leaves_with_path(start)
            if _is_labelled(x) and np.ndim(x) == 1 and not is_number(x.index[0])
        }
        self._start = jax.tree.map(
            _as_start, start, is_leaf=lambda x: _is_module(x) or _is_numbers(x)
        )
        self.field_names = _names(self._start, labels)
        self._free = unconstrained(self._start)
        self.origin = np.concatenate(
            [np.zeros(0), *map(np.ravel, split(self._free, is_inexact)[0])]
        )
        if not 0 < len(self.origin) <= MOST_NUMBERS:
            raise TangentError(
                f"start holds {len(self.origin):,} free numbers, but fit takes 1 to "
                f"{MOST_NUMBERS:,}, since it forms their Hessian. Integrate latent values out with "
                "`update` or `laplace`, or train with optax."
            )

    def parameters(self, x: Any) -> PyTree:
        return constrained(unravelled(jnp.asarray(x), self._free))

    def log_jacobian(self, x: Array) -> Array:
        return log_jacobian(unravelled(x, self._free), of="fields")

    @staticmethod
    def fields(parameters: PyTree) -> Array:
        return jnp.concatenate([jnp.ravel(x) for x in split(parameters, is_inexact)[0]])

    def like_start(self, fields: np.ndarray) -> PyTree:
        """For the caller, whose precision may be float32.

        So plain numbers are NumPy's, which keep every digit. Modules hold JAX's arrays, as always.
        """

        def own(x: Any) -> Any:
            if _is_module(x):
                return jax.tree.map(lambda y: jax.device_put(y) if is_inexact(y) else y, x)
            return x

        with np.errstate(over="ignore"):  # a number that ran off may be past float32
            return jax.tree.map(own, unravelled(fields, self._start), is_leaf=_is_module)


def _names(tree: PyTree, labels: dict[Any, list[str]]) -> list[str]:
    names = []
    for path, x in jax.tree.leaves_with_path(tree):
        if is_inexact(x):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            name = name if name[:1].isidentifier() else f"start.{name}".rstrip(".")
            places = labels.get(path) or [", ".join(map(str, i)) for i in np.ndindex(x.shape)]
            names += [f"{name}[{place}]" if x.ndim else name for place in places]
    return names
