"""Examples of every type, and oracles that share no code with the library."""

import math
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.spatial
from jax.extend.core import jaxprs_in_params

import tangents as tg

S = np.array([[2.0, 1], [1, 2]])
M = np.array([[1.0, 4, 7], [2, 5, 8], [3, 6, 9]])


class Toeplitz(tg.AbstractPDMatrix):
    """A user's type that writes only `to_dense`."""

    column: jax.Array

    def to_dense(self):
        index = jnp.arange(self.column.shape[-1])
        return self.column[jnp.abs(index[:, None] - index[None])]


class BatchedToeplitz(Toeplitz):
    leaf_ranks = {"column": 1}


class Factored(tg.AbstractPDMatrix):
    """A user's type that supplies its factor."""

    lower: jax.Array

    def to_dense(self):
        return jnp.tril(self.lower) @ jnp.tril(self.lower).T

    def cholesky(self):
        return tg.Triangular(self.lower * jnp.sign(jnp.diag(self.lower))[None])


class Maker:
    """Random, well-conditioned matrices of any type, with junk wherever storage is not read."""

    def __init__(self, seed=0, dtype=np.float64, batch=()):
        self.rng, self.dtype, self.batch = np.random.default_rng(seed), np.dtype(dtype), batch

    def within(self, *batch):
        return Maker(self.rng.integers(2**31), self.dtype, batch)

    def normal(self, *shape):
        x = self.rng.normal(size=(2, *self.batch, *shape))
        return (x[0] + 1j * x[1] if self.dtype.kind == "c" else x[0]).astype(self.dtype)

    def positive(self, *shape):
        return np.asarray(self.rng.uniform(1, 2, (*self.batch, *shape)), np.finfo(self.dtype).dtype)

    def array(self, n):
        return self.normal(n, n) / (3 * n**0.5) + 1.5 * np.eye(n, dtype=self.dtype)

    def spd(self, n):
        x = self.array(n)
        return x @ x.conj().mT

    def dense(self, n):
        return tg.PDMat(self.spd(n))

    def cholesky(self, n):
        return tg.Cholesky(self.array(n) * np.resize([1, -1, 1], n).astype(self.dtype))

    def diagonal(self, n):
        return tg.Diagonal(self.positive(n))

    def scaled(self, n):
        return tg.ScaledIdentity(self.positive(), n)

    def low_rank(self, n, k=2):
        return tg.LowRankPlusDiagonal(self.normal(n, k) / 2, self.positive(n))

    def factor_only(self, n, k=2):
        return tg.LowRank(self.normal(n, k))

    def wide_factor(self, n):
        return tg.LowRank(np.concatenate([self.array(n), self.normal(n, 1)], axis=-1))

    def singular(self, n):
        return tg.Semidefinite(tg.to_dense(self.factor_only(n, n - 2)))

    def semidefinite(self, n):
        return tg.Semidefinite(self.spd(n))

    def kronecker(self, n):
        m = max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
        return tg.Kronecker(self.dense(m), self.cholesky(n // m))

    def noisy_grid(self, n):
        """A kernel with a zero and a repeated eigenvalue, plus noise."""
        m = max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
        u = self.normal(n // m, 1)
        return tg.SumOfKroneckers(tg.Kronecker(self.dense(m), u @ u.conj().mT), self.scaled(n))

    def two_grids(self, n):
        return tg.SumOfKroneckers(self.kronecker(n), self.kronecker(n))

    def seen_in_part(self, n):
        return tg.Conditioned(self.low_rank(n), self.normal(2, n), self.diagonal(2))

    def seen_whole(self, n):
        return tg.Conditioned(self.noisy_grid(n), None, self.scaled(n))

    def blocks(self, n, m=2):
        return tg.BlockDiagonal(self.within(*self.batch, n // m).dense(m))

    def ragged(self, n):
        return tg.BlockDiagonal([self.dense(1), self.low_rank(n - 2, 1), self.dense(1)])

    def banded(self, n, p=2):
        bands = self.normal(p + 1, n).real / (4 * p)
        bands[..., 0, :] = 1 + self.positive(n)
        return tg.SymmetricBanded(bands)

    def chain(self, n, d=2):
        blocks = self.within(*self.batch, n // d).array(d) + np.eye(d, dtype=self.dtype)
        return tg.BlockTridiagonal(blocks, self.normal(n // d - 1, d, d) / (4 * d))

    def sparse_matrix(self, m, n, density=0.4):
        """An irregular pattern, in no order."""
        rows, columns = np.nonzero(self.rng.random((m, n)) < density)
        order = self.rng.permutation(len(rows))
        pattern = tg.SparsePattern(rows[order], columns[order], (m, n))
        return tg.SparseMatrix(self.normal(len(rows)), pattern)

    def sparse(self, n, density=0.4):
        """Positive definite, because its diagonal dominates."""
        kept = np.tril(self.rng.random((n, n)) < density) | np.eye(n, dtype=bool)
        rows, columns = self.rng.permutation(np.argwhere(kept)).T
        most = np.max(kept.sum(0) + kept.sum(1))
        values = np.tanh(self.normal(len(rows)).real) / np.array(most / 2, self.positive().dtype)
        values[..., rows == columns] = 1 + self.positive(n)
        return tg.SparseSymmetric(values, tg.SparsePattern(rows, columns, (n, n)))

    def quasiseparable(self, n, d=2):
        roots = self.normal(n, d, d).real
        sources, readout = roots @ roots.mT, self.normal(n, d).real
        moves = np.tanh(self.normal(n - 1, d, d).real) / 2
        return tg.Quasiseparable(
            sources[..., 0, :, :], moves, sources[..., 1:, :, :], readout, self.positive(n)
        )

    def toeplitz(self, n):
        column = self.positive(n) * (0.3 ** np.arange(n)).astype(self.positive().dtype)
        column[..., 0] += 1
        return (BatchedToeplitz if self.batch else Toeplitz)(jnp.asarray(column))

    def stationary(self, n):
        return tg.Toeplitz(self.toeplitz(n).column)

    def sparse_factor(self, n, density=0.5):
        """Triangular in an order that every maker shares, and with pivots of any sign."""
        order = np.random.default_rng(n).permutation(n)
        kept = np.tril(self.rng.random((n, n)) < density) | np.eye(n, dtype=bool)
        rows, columns = order[self.rng.permutation(np.argwhere(kept)).T]
        values = self.normal(len(rows)).real / np.array(2 * n**0.5, self.positive().dtype)
        values[..., rows == columns] = self.positive(n) * np.resize([1, -1, 1], n)
        return tg.SparseCholesky(values, tg.SparsePattern(rows, columns, (n, n)))

    def thin_sum(self, n):
        return tg.Sum(self.banded(n, 1), tg.LowRank(self.normal(n, 2).real))

    def plain_sum(self, n):
        return tg.Sum(self.stationary(n), self.diagonal(n))

    def estimated(self, n):
        return tg.Estimated(self.plain_sum(n), error=1)

    def with_effects(self, n):
        return tg.WithEffects(self.spd(2), self.normal(n - 2, 2) / 2, self.banded(n - 2, 1), 1)

    def __call__(self, name, n):
        if name.startswith("inverse_"):
            return tg.Inverse(self(name.removeprefix("inverse_"), n))
        return getattr(self, name)(n)

    def gaussian(self, name, n):
        return tg.MvNormal(self.normal(n), self(name, n), validate=False)


def graph(name, n, dtype=float):
    """A definite `SparseSymmetric` on about n nodes, with random weights on its edges."""
    rng, nodes = np.random.default_rng(0), np.arange(n)
    if name == "grid":
        n = math.isqrt(n) ** 2
        at = np.arange(n).reshape(math.isqrt(n), -1)
        edges = np.append(at[1:], at[:, 1:]), np.append(at[:-1], at[:, :-1])
    elif name == "mesh":
        triangles = scipy.spatial.Delaunay(rng.random((n, 2))).simplices
        edges = triangles.ravel(), np.roll(triangles, 1, axis=1).ravel()
    elif name == "crossed":  # each of most nodes meets three of the few others
        edges = np.repeat(nodes[n // 8 :], 3), rng.integers(n // 8, size=3 * (n - n // 8))
    elif name == "pieces":  # a chain, some pairs, and isolated nodes
        starts = np.append(nodes[: n // 2], nodes[n // 2 + 1 : -10 : 2])
        edges = starts, starts + 1
    else:
        hubs = {"chain": nodes[:-1], "star": 0 * nodes[1:], "hub_last": 0 * nodes[1:] + n - 1}
        edges = nodes[:-1] if name == "hub_last" else nodes[1:], hubs[name]
    links = scipy.sparse.coo_array((rng.normal(size=len(edges[0])), edges), (n, n))
    whole = links + links.T + scipy.sparse.diags_array(abs(links + links.T).sum(0) + 0.5)
    return tg.SparseSymmetric.from_matrix(whole.astype(dtype))


STRUCTURES = [
    "dense",
    "cholesky",
    "diagonal",
    "scaled",
    "low_rank",
    "kronecker",
    "blocks",
    "banded",
]
COVARIANCES = STRUCTURES + [f"inverse_{name}" for name in STRUCTURES]


def twin(A):
    """One matrix as a dense array, straight from the definitions."""
    match A:
        case tg.PDMat() | tg.Hermitian() | tg.Semidefinite():
            return (A.matrix + A.matrix.conj().T) / 2
        case tg.Symmetric():
            return (A.matrix + A.matrix.T) / 2
        case tg.Cholesky():
            return jnp.tril(A.factor) @ jnp.tril(A.factor).conj().T
        case tg.Diagonal():
            return jnp.diag(A.diag)
        case tg.ScaledIdentity():
            return A.scale * jnp.eye(A.n, dtype=A.scale.dtype)
        case tg.Triangular():
            part = (jnp.tril if A.lower else jnp.triu)(A.matrix)
            return jnp.where(jnp.eye(len(part), dtype=bool), 1, part) if A.unit_diagonal else part
        case tg.Inverse():
            return jnp.linalg.inv(twin(A.operand))
        case tg.LowRankPlusDiagonal():
            return A.factor @ A.factor.conj().T + jnp.diag(A.diag.real).astype(A.factor.dtype)
        case tg.LowRank():
            return A.factor @ A.factor.conj().T
        case tg.Kronecker():
            return jnp.kron(*_alike(twin(A.a), twin(A.b)))
        case tg.SumOfKroneckers():
            return jnp.add(*_alike(_hermitian_twin(A.first), _hermitian_twin(A.second)))
        case tg.Conditioned():
            prior, noise = twin(A.prior), twin(A.noise)
            H = jnp.eye(len(prior), dtype=prior.dtype) if A.design is None else twin(A.design)
            return prior - prior @ H.T @ jnp.linalg.solve(H @ prior @ H.T + noise, H @ prior)
        case tg.Restricted():
            cov = jnp.linalg.inv(jnp.linalg.inv(twin(A.cov)) - A.released.T @ A.released)
            return cov - cov @ A.rows.T @ jnp.linalg.solve(A.rows @ cov @ A.rows.T, A.rows @ cov)
        case tg.Quasiseparable():
            sources = jax.scipy.linalg.block_diag(A.start, *A.noise)
            read = jnp.einsum("td,tds->ts", A.readout, state_map(A.transition))
            return read @ (sources + sources.T) @ read.T / 2 + jnp.diag(A.diag)
        case tg.BlockDiagonal():
            blocks = A.blocks
            if not isinstance(blocks, list):  # a leaf of length 1 is shared by all the blocks
                count = max(map(len, jax.tree.leaves(blocks)))
                blocks = [jax.tree.map(lambda x, i=i: x[i % len(x)], blocks) for i in range(count)]
            return jax.scipy.linalg.block_diag(*_alike(*map(twin, blocks)))
        case tg.SymmetricBanded() | tg.TriangularBanded():
            n = A.bands.shape[1]
            lower = sum(jnp.diag(band[: n - k], -k) for k, band in enumerate(A.bands))
            if isinstance(A, tg.SymmetricBanded):
                return lower + jnp.tril(lower, -1).T
            return lower if A.lower else lower.T
        case tg.BlockTridiagonal():
            d = A.blocks.shape[-1]
            lower = jax.scipy.linalg.block_diag(*A.blocks) / 2
            if len(A.below):
                lower += jnp.pad(jax.scipy.linalg.block_diag(*A.below), [(d, 0), (0, d)])
            return lower + lower.conj().T
        case tg.SparseMatrix() | tg.SparseSymmetric():
            stored = jnp.zeros(A.pattern.shape, A.values.dtype)
            stored = stored.at[A.pattern.rows, A.pattern.columns].set(A.values)
            return stored if isinstance(A, tg.SparseMatrix) else stored + jnp.tril(stored, -1).T
        case Factored():
            return jnp.tril(A.lower) @ jnp.tril(A.lower).T
        case Toeplitz() | tg.Toeplitz():
            return jax.scipy.linalg.toeplitz(A.column, A.column)
        case tg.SparseCholesky():
            factor = twin(tg.SparseMatrix(A.values, A.pattern))
            return factor @ factor.T
        case tg.Sum():
            return sum(_alike(*map(twin, A.terms)))
        case tg.Estimated():
            return twin(A.operand)
        case tg.WithEffects():
            (n, k), dtype = A.gain.shape, A.gain.dtype
            mixing = jnp.eye(n + k, dtype=dtype).at[k:, :k].set(A.gain)
            mixing = mixing[np.r_[: A.start, k : k + n, A.start : k]]
            return mixing @ jax.scipy.linalg.block_diag(twin(A.effects), twin(A.rest)) @ mixing.T
    return jnp.asarray(A)


def state_map(transitions):
    """Each state of a chain, `(T, d, T d)`, from the start and from the noise of every step."""
    T, d = len(transitions) + 1, transitions.shape[-1]
    own = jnp.eye(T * d, dtype=transitions.dtype).reshape(T, d, T * d)
    later = jax.lax.scan(
        lambda x, step: (step[0] @ x + step[1],) * 2, own[0], (transitions, own[1:])
    )
    return jnp.concatenate([own[:1], later[1]])


def _hermitian_twin(A):
    if isinstance(A, tg.Kronecker):
        return jnp.kron(*_alike(_hermitian_twin(A.a), _hermitian_twin(A.b)))
    return (twin(A) + twin(A).conj().T) / 2


def _alike(*arrays):
    return [x.astype(np.result_type(*(x.dtype for x in arrays))) for x in arrays]


def dense_kl(p, q):
    P, Q, offset = twin(p.cov), twin(q.cov), p.mean - q.mean
    precision = jnp.linalg.inv(Q)
    log_ratio = jnp.linalg.slogdet(Q)[1] - jnp.linalg.slogdet(P)[1]
    return (jnp.sum(precision * P) + offset @ precision @ offset - len(P) + log_ratio) / 2


def assert_close(actual, expected, tol=1e-10, floor=None):
    """Leaf by leaf, relative to the largest entry expected, however small that is.

    A leaf that should be zero has no size of its own, and is compared with `floor`, or else with 1.
    So is one that is the mere rounding of the others. `floor` also serves terms that cancel.
    """
    actual, expected = (
        [x]
        if isinstance(expected, list) and np.isscalar(jax.tree.leaves(expected)[0])
        else jax.tree.leaves(x)
        for x in (actual, expected)
    )
    sizes = [np.max(np.abs(b), initial=0) for b in expected]
    for a, b, size in zip(actual, expected, sizes, strict=True):
        assert np.shape(a) == np.shape(b)
        is_zero = size <= 1e-13 * max(sizes)
        scale = max(size, floor) if floor else 1 if is_zero else size
        np.testing.assert_allclose(a, b, rtol=0, atol=tol * scale, equal_nan=False)


def or_none(function, *args, error=tg.TangentError, match=None):
    """The value, or `None` if the call is refused. A refusal must be NaN under `jit`."""
    try:
        return function(*args)
    except error as refusal:
        assert match is None or re.search(match, str(refusal)), refusal
        assert all(
            np.isnan(x).any()
            for x in jax.tree.leaves(eqx.filter_jit(function)(*jax.tree.map(jnp.asarray, args)))
        )


def equations(function, *args):
    """Every equation in the traced program, at any depth."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(function)(*args).jaxpr))


def largest_array(function, *args):
    return max(getattr(v.aval, "size", 0) for e in equations(function, *args) for v in e.outvars)


def band_of(a, width=1):
    return tg.SymmetricBanded(
        jnp.stack([jnp.pad(jnp.diag(a, -k), (0, k)) for k in range(width + 1)])
    )
