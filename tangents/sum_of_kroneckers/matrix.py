"""A Kronecker product plus noise, and its rules with other matrices.

Whitening by the second term's factor L leaves Σ = L M Lᴴ, with the core M = K₁ ⊗ … ⊗ K_d + c I.
`eigenbasis.py` solves with M, and `derivatives.py` holds its other functions.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, final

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
    nan_unless,
    plan_trace,
    whole_batch,
)

from .derivatives import (
    inverse_diagonal_of_core,
    inverse_root_of_core,
    logdet_of_core,
)
from .eigenbasis import (
    Core,
    Factors,
    adjoints,
    apply_factors,
    congruent_factors,
    hermitian_factor,
    identities,
    multiply_by_core,
    solve_with_core,
    spectrum_of,
)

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
            return hermitian_factor(as_matrix(A).checked_dense().astype(self.dtype))

        if isinstance(self.second, tg.Kronecker):
            return [read(self.first), read(self.second)]
        noise = self.second.scale.real.astype(self.dtype)
        return [read(self.first), tg.ScaledIdentity(noise, self.second.n)]

    def summands(self) -> list[tg.AbstractMatrix]:
        return list(map(_with_typed_factors, self._terms()))

    def _whitened(self) -> tuple["Core", Factors, Factors]:
        """M, and the factors of L and of L⁻¹, of which there are none if L = I."""
        first, second = self._terms()
        if isinstance(second, tg.ScaledIdentity):
            return Core(_factors(first), second.scale.real), [], []
        roots = [tg.cholesky(factor) for factor in _factors(second)]
        inverses = [tg.to_dense(tg.inv(root)) for root in roots]
        core = Core(
            congruent_factors(inverses, _factors(first)), jnp.ones_like(inverses[0][0, 0].real)
        )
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
        return apply_factors(
            adjoints(inverses), solve_with_core(core, spectrum_of(core), apply_factors(inverses, x))
        )

    def logdet(self) -> Array:
        core, roots, _ = self._whitened()
        n = self.matrix_shape[0]
        return logdet_of_core(core) + sum(
            2 * n // len(L) * tg.logdet(tg.Triangular(L)) for L in roots
        )

    def inverse_diagonal(self) -> Array:
        matrix, r, _ = self._in_units()
        core, _, inverses = matrix._whitened()
        frames = adjoints(inverses) or identities(core)
        return r * inverse_diagonal_of_core(core, frames, frames) * r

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
        x = multiply_by_core(
            core,
            inverse_root_of_core(core, apply_factors(adjoints(roots), x) if self.adjoint else x),
        )
        return (x if self.adjoint else apply_factors(roots, x)) / r

    def solve_columns(self, x: Array) -> Array:
        matrix, r, _ = self.square._in_units()
        (core, _, inverses), x = matrix._whitened(), r * x
        if self.adjoint:
            return apply_factors(adjoints(inverses), inverse_root_of_core(core, x))
        return inverse_root_of_core(core, apply_factors(inverses, x))

    def logdet(self) -> Array:
        return self.square.logdet() / 2

    def transpose(self) -> tg.AbstractMatrix:
        return _Root(self.square.conjugate_form(), not self.adjoint)

    @whole_batch()
    def conjugate_form(self) -> tg.AbstractMatrix:
        return _Root(self.square.conjugate_form(), self.adjoint)


def _with_typed_factors(A: Any) -> Any:
    """A term with each array as the `PDMat` that a covariance would read it as."""
    if isinstance(A, tg.Kronecker):
        return tg.Kronecker(_with_typed_factors(A.a), _with_typed_factors(A.b))
    return A if isinstance(A, tg.ScaledIdentity) else tg.PDMat(A)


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
        lambda x: x if isinstance(x, eqx.Module) else hermitian_factor(x),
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
        f"{A.matrix_shape} is over the limit of 2**30 entries. For a covariance, pass "
        "dense=False, which gives a SumOfKroneckers. Call `to_dense` first to insist."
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
        found = inverse_diagonal_of_core(core, core.factors, identities(core))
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
    images = (
        congruent_factors(maps, [x.astype(dtype) for x in _factors(t)]) for t in (first, second)
    )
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
        frames = congruent_factors(inverses, frames) if inverses else frames
        return jnp.sum(inverse_diagonal_of_core(core, frames, identities(core)))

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
