"""A Kronecker product plus noise: the covariance of a Gaussian process on a grid.

This file uses public names alone, so it is also the model of a first-class type.

Whitening by the second term's factor L leaves Σ = L M Lᴴ, with the core M = K₁ ⊗ … ⊗ K_d + c I. If
Kᵢ = Vᵢ diag(λᵢ) Vᵢᴴ, then M has eigenvectors V₁ ⊗ … ⊗ V_d and eigenvalues λ₁ ⊗ … ⊗ λ_d + c.
That gives every value cheaply. But kernels have repeated and zero eigenvalues, at which the basis
has no derivative. So the basis is never differentiated:

- A solve is differentiated implicitly, and a square root as a sum of solves.
- The log-determinant and the inverse's diagonal have derivatives in closed form. Those are in turn
  differentiated through a slower formula that is made of solves.
"""

from collections.abc import Callable
from functools import partial, reduce
from math import isqrt, pi, prod
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

import tangents as tg
from tangents.protocol import (
    Balanced,
    Plan,
    align_batches,
    as_matrix,
    is_formable,
    lasting_jvp,
    nan_unless,
    plan_trace,
    whole_batch,
)

Factors = list[Array]

# Two eigenvalues count as near if their gap changes M⁻¹ by less than 2 ** -NEAR_BITS of itself.
NEAR_BITS = 4
# The rules below come after the library's for diagonal, thin, banded and sparse operands.
PRIORITY = -65
DENSE_PRIORITY = -69  # from here down, a rule is asked only if a dense result will do


@final
class SumOfKroneckers(tg.AbstractPDMatrix):
    """`first` + `second`: a Kronecker product, plus noise or another such product.

    Solves, `logdet`, sampling and variances cost the cubes of the factors' sizes, plus n times
    those sizes. Only `cholesky` is dense. The root for whitening and sampling is L M^(1/2), where L
    is the Cholesky factor of a Kronecker `second`, or else I, and M = L⁻¹ Σ L⁻ᴴ.

    Args:
        first: A `Kronecker`, possibly nested. Its factors are read as Hermitian, and may be
            singular.
        second: A `ScaledIdentity`, or a positive definite `Kronecker` with factors of those sizes.

    Examples:
        >>> import tangents as tg
        >>> kernel = tg.Kronecker([[1, 1], [1, 1]], [[2, 1], [1, 2]])
        >>> cov = tg.SumOfKroneckers(kernel, tg.ScaledIdentity(1, 4))
        >>> round(float(tg.logdet(cov)), 4)  # log 21
        3.0445
    """

    first: tg.Kronecker
    second: tg.ScaledIdentity | tg.Kronecker

    leaf_ranks = {"first": 2, "second": 2}
    covariance_fields = ("first", "second")
    method_costs = {"*": tg.Cost.FACTORS}
    conjugates_by_field = has_direct_solve = True

    def __init__(self, first: tg.Kronecker, second: tg.ScaledIdentity | tg.Kronecker):
        kinds = tg.ScaledIdentity | tg.Kronecker
        if not (isinstance(first, tg.Kronecker) and isinstance(second, kinds)):
            raise tg.TangentError(
                "SumOfKroneckers takes a Kronecker, and then a ScaledIdentity or another "
                f"Kronecker, but got a {type(first).__name__} and a {type(second).__name__}. "
                "Write noise of variance s as ScaledIdentity(s, n)."
            )
        ours, theirs = _shapes(first), _shapes(second)
        fits = ours == theirs or theirs == [first.matrix_shape]
        if not fits or any(rows != columns for rows, columns in ours):
            raise tg.TangentError(
                f"SumOfKroneckers needs square factors of the same sizes in both terms, but got "
                f"{ours} and {theirs}. A ScaledIdentity has the size of the whole grid."
            )
        self.first, self.second = align_batches([first, second], [2, 2])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.first.matrix_shape

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(self.first.dtype, self.second.dtype)

    def _terms(self) -> list[Any]:
        """Both terms as they are read: real noise, and Hermitian arrays for factors."""

        def read(A: Any) -> Any:
            if isinstance(A, tg.Kronecker):
                return tg.Kronecker(read(A.a), read(A.b))
            return _hermitian(as_matrix(A).checked_dense().astype(self.dtype))

        if isinstance(self.second, tg.Kronecker):
            return [read(self.first), read(self.second)]
        noise = self.second.scale.real.astype(self.dtype)
        return [read(self.first), tg.ScaledIdentity(noise, self.second.n)]

    def _whitened(self) -> tuple["_Core", Factors, Factors]:
        """M, and the factors of L and of L⁻¹, of which there are none if L = I."""
        first, second = self._terms()
        if isinstance(second, tg.ScaledIdentity):
            return _Core(_factors(first), second.scale.real), [], []
        roots = [tg.cholesky(factor) for factor in _factors(second)]
        inverses = [tg.to_dense(tg.inv(root)) for root in roots]
        core = _Core(_congruent(inverses, _factors(first)), jnp.ones_like(inverses[0][0, 0].real))
        return core, list(map(tg.to_dense, roots)), inverses

    def to_dense(self) -> Array:
        return reduce(jnp.add, (term.to_dense() for term in self._terms()))

    def matmul_columns(self, x: Array) -> Array:
        return reduce(jnp.add, (term.matmul_columns(x) for term in self._terms()))

    def diagonal(self) -> Array:
        return reduce(jnp.add, (term.diagonal() for term in self._terms()))

    def entries(self, rows: Array, columns: Array) -> Array:
        return reduce(jnp.add, (term.entries(rows, columns) for term in self._terms()))

    def solve_columns(self, x: Array) -> Array:
        core, _, inverses = self._whitened()
        return _apply(_adjoints(inverses), _solve(core, _spectrum(core), _apply(inverses, x)))

    def logdet(self) -> Array:
        core, roots, _ = self._whitened()
        n = self.matrix_shape[0]
        return _logdet(core) + sum(2 * n // len(L) * tg.logdet(tg.Triangular(L)) for L in roots)

    def inverse_diagonal(self) -> Array:
        matrix, r, _ = self._in_units()
        core, _, inverses = matrix._whitened()
        frames = _adjoints(inverses) or _identities(core)
        return r * _inverse_diagonal(core, frames, frames) * r

    def root(self) -> tg.AbstractMatrix:
        return _Root(self, adjoint=False)

    @whole_batch()
    def conjugate_form(self) -> "SumOfKroneckers":
        return _map_terms(self, lambda term: term.conjugate_form())

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> "SumOfKroneckers":
        return _map_terms(self, lambda term: term.positive_multiple(factor, root))

    def _in_units(self) -> tuple["SumOfKroneckers", Array, Array]:
        """r² Σ, whose largest variance is near 1, then r, which is 2 ** −unit, and that unit.

        Derivatives hold squares of the inverse, which could overflow in the user's own units. Only
        a unit that all coordinates share keeps the noise a multiple of the identity.
        """
        largest = lax.stop_gradient(jnp.max(self.diagonal().real))
        balanced = tg.Diagonal(largest[None]).balanced_form()
        r, unit = balanced.divided(jnp.ones_like(largest[None]))[0], balanced.unit[0]
        return self.positive_multiple(r * r, r), r.astype(self.dtype), unit

    def balanced_form(self) -> Balanced:
        matrix, _, unit = self._in_units()
        return Balanced.of(matrix, jnp.full(self.matrix_shape[0], unit))

    def marginal_form(self, indices: range | Array) -> tg.AbstractMatrix | None:
        """A slice of whole rows of the grid cuts the first factor alone."""
        width = self.matrix_shape[0] // _shapes(self.first)[0][0]
        if not isinstance(indices, range) or indices.start % width or indices.stop % width:
            return None
        rows = slice(indices.start // width, indices.stop // width)

        def cut(A: Any) -> Any:
            if isinstance(A, tg.ScaledIdentity):
                return tg.ScaledIdentity(A.scale, len(indices))
            return tg.Kronecker(cut(A.a), A.b) if isinstance(A, tg.Kronecker) else A[rows, rows]

        return SumOfKroneckers(*map(cut, self._terms()))


@final
class _Root(tg.AbstractMatrix):
    """L M^(1/2), or its conjugate transpose."""

    square: SumOfKroneckers
    adjoint: bool = eqx.field(static=True)

    leaf_ranks = {"square": 2}
    method_costs = {"*": tg.Cost.FACTORS}
    conjugates_by_field = has_direct_solve = True

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.square.matrix_shape

    def to_dense(self) -> Array:
        return self.matmul_columns(jnp.eye(self.matrix_shape[0], dtype=self.dtype))

    def matmul_columns(self, x: Array) -> Array:
        matrix, r, _ = self.square._in_units()
        core, roots, _ = matrix._whitened()
        x = _multiply(core, _inverse_root(core, _apply(_adjoints(roots), x) if self.adjoint else x))
        return (x if self.adjoint else _apply(roots, x)) / r

    def solve_columns(self, x: Array) -> Array:
        matrix, r, _ = self.square._in_units()
        (core, _, inverses), x = matrix._whitened(), r * x
        if self.adjoint:
            return _apply(_adjoints(inverses), _inverse_root(core, x))
        return _inverse_root(core, _apply(inverses, x))

    def logdet(self) -> Array:
        return self.square.logdet() / 2

    def transpose(self) -> tg.AbstractMatrix:
        return _Root(self.square.conjugate_form(), not self.adjoint)

    @whole_batch()
    def conjugate_form(self) -> tg.AbstractMatrix:
        return _Root(self.square.conjugate_form(), self.adjoint)


def _map_terms(A: SumOfKroneckers, function: Callable[[Any], Any]) -> SumOfKroneckers:
    return SumOfKroneckers(function(A.first), function(A.second))


def _factors(A: PyTree) -> list[PyTree]:
    return _factors(A.a) + _factors(A.b) if isinstance(A, tg.Kronecker) else [A]


def _kronecker(factors: list[PyTree]) -> PyTree:
    return reduce(tg.Kronecker, factors)


def _shapes(A: PyTree) -> list[tuple[int, int]]:
    return [as_matrix(factor).matrix_shape for factor in _factors(A)]


# Its gradient, and its rules with other matrices


def _symmetrise_arrays(g: Any) -> Any:
    """Factors of a matrix type clear their own unread storage, but plain arrays cannot."""
    return jax.tree.map(
        lambda x: x if isinstance(x, eqx.Module) else _hermitian(x),
        g,
        is_leaf=lambda x: not isinstance(x, SumOfKroneckers | tg.Kronecker),
    )


tg.register(SumOfKroneckers, mask=_symmetrise_arrays)


@tg.register_pair("add", SumOfKroneckers, tg.ScaledIdentity, priority=PRIORITY, batched=True)
def _add_noise(A: SumOfKroneckers, B: tg.ScaledIdentity) -> Any:
    if not (isinstance(A.second, tg.ScaledIdentity) and B.matrix_traits.hermitian):
        return NotImplemented
    return SumOfKroneckers(A.first, A.second + B)


@tg.register_pair("add", tg.Kronecker, tg.Kronecker | tg.ScaledIdentity, priority=DENSE_PRIORITY)
def _suggest_this_type(A: tg.Kronecker, B: tg.AbstractMatrix) -> Any:
    if is_formable(A.matrix_shape):
        return NotImplemented
    raise tg.TangentError(
        f"The sum of a Kronecker and a {type(B).__name__} is a dense matrix, and shape "
        f"{A.matrix_shape} is over the limit of 2**30 entries. For a covariance, keep the terms "
        "apart in SumOfKroneckers(first, second). Call `to_dense` first to insist."
    )


@tg.register_pair(
    "add_noise",
    tg.Kronecker | SumOfKroneckers,
    tg.ScaledIdentity | tg.Kronecker,
    priority=PRIORITY,
    batched=True,
)
def _observe(cov: Any, noise: Any) -> Any:
    """S = Σ + R, and the diagonal of S⁻¹ Σ, which as 1 − diag(S⁻¹ R) would cancel."""
    kernel, own = (cov, None) if isinstance(cov, tg.Kronecker) else (cov.first, cov.second)
    if isinstance(noise, tg.Kronecker):
        fits = own is None and _shapes(noise) == _shapes(kernel)
        return (SumOfKroneckers(kernel, noise), None) if fits else NotImplemented
    if isinstance(own, tg.Kronecker):
        return NotImplemented
    total = SumOfKroneckers(kernel, noise if own is None else own + noise)

    def shares() -> Array:
        core = total._in_units()[0]._whitened()[0]
        found = _inverse_diagonal(core, core.factors, _identities(core))
        return found if own is None else found + own.scale * total.inverse_diagonal()

    return total, shares


@tg.register_pair("congruence", SumOfKroneckers, tg.Kronecker, priority=PRIORITY)
def _map_each_axis(A: SumOfKroneckers, B: tg.Kronecker) -> Any:
    columns = [(n, n) for m, n in _shapes(B) if m <= n]  # a tall factor makes `second` singular
    if columns != _shapes(A.first):
        return NotImplemented
    dtype, (first, second) = np.result_type(A.dtype, B.dtype), A._terms()
    maps = [as_matrix(factor).checked_dense().astype(dtype) for factor in _factors(B)]
    if isinstance(second, tg.ScaledIdentity):
        noise = [jnp.eye(n, dtype=A.dtype) for n, _ in columns]
        second = _kronecker([second.scale * noise[0], *noise[1:]])
    images = (_congruent(maps, [x.astype(dtype) for x in _factors(t)]) for t in (first, second))
    return SumOfKroneckers(*map(_kronecker, images))


@tg.register_pair("trace_product", SumOfKroneckers, tg.AbstractMatrix, priority=PRIORITY)
def _term_by_term(A: SumOfKroneckers, B: tg.AbstractMatrix) -> Any:
    first, second = (plan_trace(term, B) for term in A._terms())
    if any(plan.cost is None or plan.cost > tg.Cost.FACTORS for plan in (first, second)):
        return NotImplemented
    ours, theirs = first.run_in_units, second.run_in_units
    in_units = (lambda unit: ours(unit) + theirs(unit)) if ours and theirs else None
    return Plan("both terms", tg.Cost.FACTORS, lambda: first.run() + second.run(), in_units)


@tg.register_pair(
    "trace_product", tg.Inverse.of_class(SumOfKroneckers), tg.Kronecker, priority=PRIORITY
)
def _in_the_eigenbasis(A: tg.Inverse, B: tg.Kronecker) -> Any:
    """tr(Σ⁻¹ B) = tr(L⁻¹ B L⁻ᴴ M⁻¹), in which L⁻¹ B L⁻ᴴ is still a Kronecker product."""
    if _shapes(B) != _shapes(A.operand.first) or np.result_type(A.dtype, B.dtype) != A.dtype:
        return NotImplemented

    def run() -> Array:
        matrix, r, _ = A.operand._in_units()
        core, _, inverses = matrix._whitened()
        frames = [as_matrix(factor).checked_dense().astype(A.dtype) for factor in _factors(B)]
        frames[0] = r * frames[0] * r
        frames = _congruent(inverses, frames) if inverses else frames
        return jnp.sum(_inverse_diagonal(core, frames, _identities(core)))

    return Plan("the factors' eigenvectors", tg.Cost.FACTORS, run)


@tg.register_pair("kl", SumOfKroneckers, SumOfKroneckers, priority=PRIORITY)
def _without_subtracting_n(P: Any, Q: Any, p_mean: Array, q_mean: Array) -> Any:
    """The textbook formula, with tr(Q⁻¹ Q) for n. Their rounding errors cancel as P nears Q."""
    if _shapes(P.first) != _shapes(Q.first):
        return NotImplemented

    def run() -> Array:
        q, r, _ = Q._in_units()
        p = P.positive_multiple(r * r, r)
        of_p, of_q = (plan_trace(tg.Inverse(q), A).run() for A in (p, q))
        log_ratio = tg.logdet(q) - tg.logdet(p)
        squares = tg.invquad(q, r * (p_mean - q_mean))
        value = (of_p - lax.stop_gradient(of_q) + log_ratio + squares) / 2
        return nan_unless(jnp.isfinite(log_ratio), value)

    return Plan("the factors' eigenvectors", tg.Cost.FACTORS, run)


# The core, on plain arrays

_dot = partial(jnp.matmul, precision="highest")


class _Core(NamedTuple):
    factors: Factors
    shift: Array  # c, which is real


class _Spectrum(NamedTuple):
    values: Factors
    vectors: Factors
    products: Array  # λ₁ ⊗ … ⊗ λ_d as a grid: all NaN, unless M is positive definite


def _hermitian(a: Array) -> Array:
    return a / 2 + a.mT.conj() / 2


def _adjoints(factors: Factors) -> Factors:
    return [a.T.conj() for a in factors]


def _identities(core: _Core) -> Factors:
    return [jnp.eye(len(a), dtype=a.dtype) for a in core.factors]


def _congruent(maps: Factors, factors: Factors) -> Factors:
    return [_dot(_dot(w, a), w.T.conj()) for w, a in zip(maps, factors, strict=True)]


def _grid(vectors: Factors) -> Array:
    """The outer product of the vectors, with one axis for each."""
    return reduce(
        lambda grid, v: grid[..., None] * lax.broadcast_to_rank(v, grid.ndim + 1), vectors
    )


def _apply(factors: Factors, x: Array) -> Array:
    """The Kronecker product of the factors, times columns. With no factors, that is `x`."""
    grid = x.reshape(*(a.shape[1] for a in factors), -1)
    for axis, a in enumerate(factors):
        grid = jnp.moveaxis(jnp.tensordot(a, grid, (1, axis), precision="highest"), 0, axis)
    return grid.reshape(x.shape)


def _multiply(core: _Core, x: Array) -> Array:
    return _apply(core.factors, x) + core.shift.astype(x.dtype) * x


def _spectrum(core: _Core) -> _Spectrum:
    factors, shift = lax.stop_gradient(core)
    values, vectors = map(list, zip(*map(tg.eigh, factors), strict=True))
    products = _grid(values)
    # With no noise, an eigenvalue that is made of rounding means that M is singular.
    rounding = jnp.where(shift > 0, 0, 4 * jnp.finfo(shift.dtype).eps * jnp.max(products))
    valid = jnp.all(jnp.isfinite(products + shift) & (products + shift > rounding))
    return _Spectrum(values, vectors, nan_unless(valid, products))


def _power(core: _Core, spectrum: _Spectrum, exponent: float, x: Array) -> Array:
    """The value of M ** exponent times `x`."""
    weights = (spectrum.products.reshape(-1, 1) + core.shift) ** exponent
    rotated = _apply(_adjoints(spectrum.vectors), x)
    return _apply(spectrum.vectors, weights.astype(x.dtype) * rotated)


def _solve(core: _Core, spectrum: _Spectrum, x: Array) -> Array:
    return lax.custom_linear_solve(
        partial(_multiply, core),
        x * jnp.ones_like(spectrum.products, x.dtype, shape=()),  # varies as M does in `shard_map`
        solve=lambda _, b: _power(core, spectrum, -1, b),
        transpose_solve=lambda _, b: _power(core, spectrum, -1, b.conj()).conj(),
    )


def _linear_map(fast: Callable[[Any], Any], exact: Callable[[Any], Any], x: PyTree) -> PyTree:
    """`fast(x)`, differentiated as `exact(x)`, for two ways to compute one linear map.

    A `custom_jvp` would be lost when JAX transposes the map, but a linear solve is not. So this
    solves the system (u, y − exact(u)) = (x, 0) for y. Only derivatives ever run `exact`.
    """
    example = x, jax.tree.map(jnp.zeros_like, jax.eval_shape(fast, x))
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*jax.tree.leaves(example))

    # JAX 0.10 can transpose the derivative of a solve only if it has a single array of unknowns.
    def join(tree: PyTree) -> Array:
        return jnp.concatenate([leaf.ravel().astype(dtype) for leaf in jax.tree.leaves(tree)])

    def split(vector: Array) -> PyTree:
        pieces = iter(lax.split(vector, [leaf.size for leaf in jax.tree.leaves(example)]))

        def like(leaf: Array) -> Array:
            piece = next(pieces).reshape(leaf.shape)
            return piece if jnp.iscomplexobj(leaf) else piece.real

        return jax.tree.map(like, example)

    def sheared(function: Callable[[Any], Any], sign: int, vector: Array) -> Array:
        u, y = split(vector)
        return join((u, jax.tree.map(lambda y, image: y + sign * image, y, function(u))))

    solve = partial(sheared, fast, 1)
    solution = lax.custom_linear_solve(
        partial(sheared, exact, -1),
        join(example),
        solve=lambda _, b: solve(b),
        transpose_solve=lambda _, b: jax.linear_transpose(solve, b)(b)[0],
    )
    return split(solution)[1]


def _inverse_root(core: _Core, x: Array) -> Array:
    """M^(-1/2) x. With m the least eigenvalue, that is (2√m / π) ∫ (M + m sinh² t)⁻¹ x cosh t dt.

    The integral runs over t > 0, and the midpoint rule converges geometrically. Its far end hardly
    depends on M, so for derivatives it can stop soon after m sinh² t passes the largest eigenvalue.
    """
    spectrum, digits = _spectrum(core), jnp.finfo(x.dtype).nmant
    eigenvalues = spectrum.products + lax.stop_gradient(core.shift)
    least, count = jnp.min(eigenvalues), digits + 12
    spacing = (jnp.log(4 * jnp.max(eigenvalues) / least) / 2 + digits / 4) / count

    def by_solves(x: Array) -> Array:
        @jax.checkpoint
        def add_node(total: Array, t: Array) -> tuple[Array, None]:
            shifted = core._replace(shift=core.shift + least * jnp.sinh(t) ** 2)
            weight = 2 * jnp.sqrt(least) / pi * spacing * jnp.cosh(t)
            return total + weight.astype(x.dtype) * _solve(shifted, spectrum, x), None

        return lax.scan(add_node, 0 * x, (jnp.arange(count, dtype=least.dtype) + 0.5) * spacing)[0]

    x = x * jnp.ones_like(least, x.dtype)
    return _linear_map(partial(_power, core, spectrum, -0.5), by_solves, x)


def _with_derivatives(
    value: Callable[..., Any], tangent: Callable[[Any, Any], Any], exact: Callable[..., Any]
) -> Callable[..., Any]:
    """`value`, whose derivative is `tangent`, and whose higher ones are those of `exact`."""
    function = lasting_jvp(value)

    @function.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
        slowly = lambda tangents: jax.jvp(exact, primals, tangents)[1]  # noqa: E731
        return function(*primals), _linear_map(partial(tangent, primals), slowly, tangents)

    return function


def _diagonal_value(core: _Core, left: Factors, right: Factors) -> Array:
    """The diagonal of F M⁻¹ Gᴴ, where F and G are the Kronecker products of `left` and `right`."""
    spectrum = _spectrum(core)
    reciprocals = 1 / (spectrum.products.reshape(-1, 1) + core.shift)
    return _apply(_overlaps(spectrum, left, right), reciprocals.astype(left[0].dtype))[:, 0]


def _overlaps(spectrum: _Spectrum, left: Factors, right: Factors) -> Factors:
    pairs = zip(left, right, spectrum.vectors, strict=True)
    return [_dot(f, v) * _dot(g, v).conj() for f, g, v in pairs]


def _diagonal_tangent(primals: Any, tangents: Any) -> Array:
    """M⁻¹ moves by −M⁻¹ dM M⁻¹, and dM has one term for each factor."""
    (core, left, right), (d_core, d_left, d_right) = primals, tangents
    spectrum = _spectrum(core)
    total = jax.jvp(
        lambda shift, *frames: _diagonal_value(core._replace(shift=shift), *frames),
        (core.shift, left, right),
        (d_core.shift, d_left, d_right),
    )[1]
    for axis, v in enumerate(spectrum.vectors):
        others = _grid([w for i, w in enumerate(spectrum.values) if i != axis])
        reciprocals = jnp.moveaxis(1 / (spectrum.products + core.shift), axis, 0)
        moved = _across_pairs(
            _dot(_dot(v.T.conj(), d_core.factors[axis]), v),
            (_dot(left[axis], v), _dot(right[axis], v).conj()),
            spectrum.values[axis],
            others.ravel(),
            reciprocals.reshape(len(v), -1),
        )
        maps = _overlaps(spectrum, left, right)
        maps[axis] = _identities(core)[axis]
        moved = jnp.moveaxis(moved.reshape(reciprocals.shape), 0, axis)
        total -= _apply(maps, moved.reshape(-1, 1))[:, 0]
    return total


def _across_pairs(
    change: Array, frames: tuple[Array, Array], values: Array, others: Array, s: Array
) -> Array:
    """Σᵢₖ F[p, i] change[i, k] G[p, k] μⱼ sᵢⱼ sₖⱼ, where sᵢⱼ = 1 / (λᵢ μⱼ + c), by matrix products.

    `values` are the λ of one axis, and `others` the μ of the rest. For a distant pair, μ sᵢ sₖ is
    (sᵢ − sₖ) / (λₖ − λᵢ). For a near one that cancels, so sₖ is expanded as a series around λᵢ.
    """
    (f, g), dtype = frames, change.dtype
    rates = s * others[None]
    fastest = jnp.max(jnp.abs(rates), axis=1, keepdims=True)
    gaps = values[:, None] - values[None]
    near = jnp.abs(gaps) * fastest < 2.0**-NEAR_BITS
    quotients = change * jnp.where(near, 0, 1 / jnp.where(near, 1, gaps)).astype(dtype)
    total = _dot(_dot(f, quotients) * g - f * _dot(g, quotients.T), s.astype(dtype))
    row_part, column_part = near.astype(s.dtype), rates
    ratios = jnp.where(near, gaps * fastest, 0), rates / jnp.where(fastest > 0, fastest, 1)
    for _ in range(jnp.finfo(dtype).nmant // NEAR_BITS + 1):
        term = f * _dot(g, (change * row_part.astype(dtype)).T)
        total += _dot(term, (column_part * s).astype(dtype))
        row_part, column_part = row_part * ratios[0], column_part * ratios[1]
    return total


def _diagonal_by_solves(core: _Core, left: Factors, right: Factors) -> Array:
    spectrum, n = _spectrum(core), prod(map(len, left))

    @jax.checkpoint
    def entry(index: Array) -> Array:
        column = (jnp.arange(n)[:, None] == index).astype(left[0].dtype)
        solved = _solve(core, spectrum, _apply(_adjoints(right), column))
        return jnp.sum(column * _apply(left, solved))

    return lax.map(entry, jnp.arange(n), batch_size=max(1, min(isqrt(n), 2**22 // n)))


_inverse_diagonal = _with_derivatives(_diagonal_value, _diagonal_tangent, _diagonal_by_solves)


def _logdet_slope(diagonal: Callable[..., Array], core: _Core, change: _Core) -> Array:
    """tr(M⁻¹ dM), through a `diagonal` that works as `_diagonal_value` does."""
    identities = _identities(core)
    slope = change.shift * jnp.sum(diagonal(core, identities, identities)).real
    for axis, moved in enumerate(change.factors):
        frames = [*core.factors[:axis], moved, *core.factors[axis + 1 :]]
        slope += jnp.sum(diagonal(core, frames, identities)).real
    return slope


def _gradient_value(core: _Core) -> _Core:
    """The gradient of log det M. For each factor it is a partial trace of M⁻¹."""
    spectrum = _spectrum(core)
    in_values = jax.grad(lambda values: jnp.sum(jnp.log(_grid(values) + core.shift)))
    in_shift = jnp.sum(1 / (spectrum.products + core.shift))
    valid = nan_unless(~jnp.isnan(in_shift), jnp.ones_like(in_shift))
    pairs = zip(spectrum.vectors, in_values(spectrum.values), strict=True)
    return _Core(
        [_dot(v.conj() * (valid * w).astype(v.dtype)[None], v.T) for v, w in pairs], in_shift
    )


def _gradient_tangent(primals: tuple[_Core], tangents: tuple[_Core]) -> _Core:
    to_first_order = lasting_jvp(_diagonal_value)
    to_first_order.defjvp(lambda x, dx: (_diagonal_value(*x), _diagonal_tangent(x, dx)))

    def curvature(change: _Core) -> Array:
        slope = partial(_logdet_slope, to_first_order, change=change)
        return jax.jvp(slope, primals, tangents)[1]

    return jax.grad(curvature)(*primals)  # it is linear in `change`, so any point will do


def _gradient_by_solves(core: _Core) -> _Core:
    return jax.grad(partial(_logdet_slope, _diagonal_by_solves, core))(core)


_logdet_gradient = _with_derivatives(_gradient_value, _gradient_tangent, _gradient_by_solves)


@lasting_jvp
def _logdet(core: _Core) -> Array:
    return jnp.sum(jnp.log(_spectrum(core).products + core.shift))


@_logdet.defjvp
def _(primals: tuple[_Core], tangents: tuple[_Core]) -> tuple[Array, Array]:
    pairs = zip(*map(jax.tree.leaves, (_logdet_gradient(*primals), *tangents)), strict=True)
    return _logdet(*primals), reduce(jnp.add, (jnp.sum(g * t).real for g, t in pairs))
