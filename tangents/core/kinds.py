"""The tangent kinds and their arithmetic.

What a matrix or a pytree means as a tangent depends on the primal, so arithmetic never
guesses: what cannot be combined now is kept as a `Sum` or a `Scaled` until a primal is known.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, Union

import equinox as eqx
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, PyTree

from tangents.core.errors import TangentError
from tangents.core.trees import describe, is_array, is_float0, is_number, to_jax, without_wrapping
from tangents.kernels.arrays import plus, times


class AbstractTangent(eqx.Module):
    """The base of the named kinds, which support `+`, `-` and scalar `*` and `/`."""

    # These make NumPy's arrays and pandas' frames defer to the operators below.
    __array_ufunc__ = None
    __pandas_priority__ = 5000

    def __add__(self, other: Any) -> Any:
        return add_tangents(self, other)

    def __radd__(self, other: Any) -> Any:
        return self if type(other) is int and other == 0 else add_tangents(other, self)  # `sum`

    def __neg__(self) -> Any:
        return self._scale(-1)

    def __sub__(self, other: Any) -> Any:
        return add_tangents(self, scale_tangent(-1, other))

    def __rsub__(self, other: Any) -> Any:
        return add_tangents(other, -self)

    def __mul__(self, weight: Any) -> Any:
        return self._scale(without_wrapping(weight)) if is_number(weight) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, weight: Any) -> Any:
        return self._scale(1 / weight) if is_number(weight) else NotImplemented

    def _scale(self, weight: Any) -> Any:
        return Scaled(weight, self)

    def _merge(self, other: Any) -> Any:
        """The sum with another value of the same kind."""
        return Sum((self, other))


# A tangent or cotangent as users may give it: a named kind, a matrix, or a pytree of those.
Tangent: TypeAlias = Union[AbstractTangent, PyTree]  # noqa: UP007 (PyTree has no `|`)


class ZeroTangent(AbstractTangent):
    """Zero, for any primal, at no cost. `None` means the same.

    Examples:
        >>> import tangents as tg
        >>> tg.project(tg.Diagonal([1, 2]), tg.ZeroTangent()).diag.tolist()
        [0.0, 0.0]
    """

    def _scale(self, weight: Any) -> Any:
        return self


class NoTangent(AbstractTangent):
    """Stands for a primal that has no derivative. A `float0` array means the same.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> tg.project(jnp.arange(2), tg.NoTangent()).dtype == jax.dtypes.float0
        True
    """

    def _scale(self, weight: Any) -> Any:
        return self


class NotImplementedTangent(AbstractTangent):
    """A derivative that the rule does not provide. It raises only if it is needed.

    Examples:
        >>> import jax, tangents as tg
        >>> f = tg.custom_vjp(lambda x, y: x * y)
        >>> missing = tg.NotImplementedTangent("y is always data")
        >>> f.defvjp(lambda x, y: (x * y, y), lambda y, ct: (ct * y, missing))
        >>> float(jax.grad(f)(2.0, 3.0))
        3.0
    """

    reason: str = eqx.field(static=True)

    def _scale(self, weight: Any) -> Any:
        return self


class Thunk(AbstractTangent):
    """`fn()`, of any kind, computed only if that derivative is needed.

    Examples:
        >>> import jax.numpy as jnp, tangents as tg
        >>> tg.project(jnp.ones(2), tg.Thunk(lambda: jnp.arange(2))).tolist()
        [0.0, 1.0]
    """

    fn: Callable[[], Tangent] = eqx.field(static=True)


class Natural(AbstractTangent):
    """Marks a matrix as natural, whatever its class. `to_dense` gives it as an array.

    A factor of shape `(...)` scales each matrix of a batch `(..., m, n)`.

    Examples:
        >>> import tangents as tg
        >>> A = tg.ScaledIdentity(1, 3)
        >>> float(tg.project(A, tg.Natural(A)).scale), float(tg.project(A, A).scale)
        (3.0, 1.0)
    """

    value: Any

    def __init__(self, value: Tangent):
        self.value = value.value if isinstance(value, Natural) else value

    def _scale(self, weight: Any) -> Any:
        return Natural(Scaled(weight, self.value))

    def _merge(self, other: Any) -> Any:
        return Natural(Sum((self.value, other.value)))


class Outer(AbstractTangent):
    """The natural u vᵀ, never formed, for vectors `(..., m)` and `(..., n)`. No conjugate is taken.

    A factor of shape `(...)` scales each matrix of a batch.

    Examples:
        >>> import tangents as tg
        >>> tg.project(tg.Diagonal([1, 1]), tg.Outer([1, 2], [3, 4])).diag.tolist()
        [3.0, 8.0]
    """

    left: Array
    right: Array

    def __init__(self, u: ArrayLike, v: ArrayLike):
        u, v = to_jax(u), to_jax(v)
        if 0 in (u.ndim, v.ndim):
            raise TangentError(f"Outer takes two vectors, but got shapes {u.shape} and {v.shape}.")
        self.left, self.right = u[..., None], v[..., None]

    @classmethod
    def from_factors(cls, U: ArrayLike, V: ArrayLike) -> "Outer":
        """The natural U Vᵀ, for factors `(..., m, k)` and `(..., n, k)`."""
        U, V = to_jax(U), to_jax(V)
        if min(U.ndim, V.ndim) < 2 or U.shape[-1] != V.shape[-1]:
            raise TangentError(
                f"Outer.from_factors takes shapes (..., m, k) and (..., n, k), but got {U.shape} "
                f"and {V.shape}. For two vectors, use Outer(u, v)."
            )
        return eqx.tree_at(lambda o: (o.left, o.right), cls(np.zeros(0), np.zeros(0)), (U, V))

    def _scale(self, weight: Any) -> Any:
        return Outer.from_factors(weigh_matrices(weight, self.left), self.right)


class Sum(AbstractTangent):
    """A sum that is pending until a primal says how to read each term."""

    terms: tuple[Any, ...]

    def _scale(self, weight: Any) -> Any:
        return Sum(tuple(scale_tangent(weight, term) for term in self.terms))


class Scaled(AbstractTangent):
    """A product that is pending until a primal says how to read the term."""

    weight: Any
    term: Any


def is_zero(x: Any) -> bool:
    return x is None or isinstance(x, ZeroTangent | NoTangent | SymbolicZero) or is_float0(x)


def weigh_matrices(weight: Any, x: Array) -> Array:
    """`x` times a scalar, or each of its matrices times its own."""
    return times(weight[..., None, None] if np.ndim(weight) else weight, x)


def require_scalar(weight: Any, target: Any) -> None:
    if np.ndim(weight):
        raise TangentError(
            f"Only a scalar can multiply {describe(target)} as a tangent, but the factor has shape "
            f"{np.shape(weight)}. Scale each field yourself, or write the rule for one member "
            "of the batch and use `jax.vmap`."
        )


def scale_tangent(weight: Any, x: Any) -> Any:
    if is_zero(x):
        return x
    if isinstance(x, AbstractTangent):
        return x._scale(weight)
    return times(weight, x) if is_array(x) and not np.ndim(weight) else Scaled(weight, x)


def add_tangents(a: Any, b: Any) -> Any:
    if is_zero(a) or is_zero(b):
        return a if is_zero(b) and a is not None else b
    if is_array(a) and is_array(b) and a.shape == b.shape:
        return plus(a, b)
    if isinstance(a, Sum) or isinstance(b, Sum):  # kept flat, so that a long sum is not deep
        return Sum(tuple(t for x in (a, b) for t in (x.terms if isinstance(x, Sum) else (x,))))
    if isinstance(a, AbstractTangent) and type(a) is type(b):
        return a._merge(b)
    return Sum((a, b))
