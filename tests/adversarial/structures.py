"""The types that the sweep covers, drawn where optimisers go.

A type joins with one entry in `TYPES`: a function of a `Draw` and of the unit of each coordinate,
in which every field is something drawn times those units. `tests.zoo.twin` must know the type.
"""

import numpy as np

import tangents as tg
from tests.zoo import Factored, Toeplitz

SIZE, GRID = 6, (2, 3)
EDGES = np.array([[3, 5, 0, 1, 2, 3, 4, 5, 4, 5, 2], [0, 1, 0, 1, 2, 3, 4, 5, 3, 0, 1]])


class Draw:
    """Fields in units near 1. Each draw picks one of its own edges at random."""

    def __init__(self, rng, hardest=1e3):
        self.rng, self.hardest = rng, hardest

    def _spectrum(self, n):
        least = 1 / self.rng.choice([2, self.hardest**0.5, self.hardest])
        if self.rng.random() < 0.3:  # repeated eigenvalues
            return self.rng.choice([least, 1], n)
        return np.geomspace(least, 1, n)[::-1]

    def variances(self, *shape):
        return self.rng.uniform(0.5, 2, shape)

    def definite(self, n):
        basis = np.linalg.qr(self.rng.normal(size=(n, n)))[0]
        matrix = basis * self._spectrum(n) @ basis.T
        deviations = np.sqrt(np.diag(matrix) / self.variances(n))
        return (matrix + matrix.T) / 2 / np.outer(deviations, deviations)

    def factor(self, n):
        return np.linalg.cholesky(self.definite(n)) * self.rng.choice([-1, 1], n)

    def wide_factor(self, n):
        return self.factor(n) @ np.linalg.qr(self.rng.normal(size=(n + 1, n)))[0].T

    def low_rank(self, n, rank):
        """A factor beside its diagonal, with vanishing variances and dependent columns."""
        factor, diag = self.rng.normal(size=(n, rank)) / rank**0.5, self.variances(n)
        diag *= self.rng.choice([1, self.hardest**-0.5, 3 / self.hardest])
        independent = rank
        if rank > 1 and self.rng.random() < 0.3:
            factor[:, -1], independent = self.rng.choice([0, 1, -2]) * factor[:, 0], rank - 1
        rows = self.rng.permutation(n)[: self.rng.integers(independent + 1)]
        diag[rows] = self.rng.choice([0, 0, 1e-8, 1e-6, 1e-4, 1e-2], len(rows))
        return np.column_stack([factor, diag])

    def bands(self, n, width):
        bands = self.rng.normal(size=(width + 1, n))
        if self.rng.random() < 0.3:  # a random walk's precision
            bands[:] = np.array([2, -1, *[0] * (width - 1)])[:, None]
        lower = sum(np.diag(band[: n - k], -k) for k, band in enumerate(bands[1:], 1))
        least = np.linalg.eigvalsh(lower + lower.T)[0]
        bands[0] = -least * (1 + self._spectrum(2).min())
        return bands / bands[0, 0]

    def graph(self, n):
        """The values on `EDGES` of a matrix with a small eigenvalue, as a spatial prior has."""
        (rows, columns), lower = EDGES, np.zeros((n, n))
        weights = self.rng.normal(size=len(rows)) if self.rng.random() < 0.7 else -1
        lower[rows, columns] = np.where(rows > columns, weights, 0)
        shift = -np.linalg.eigvalsh(lower + lower.T)[0] * (1 + self._spectrum(2).min())
        return (lower / shift + np.eye(n))[rows, columns]

    def chain(self):
        """Three diagonal blocks of size 2, then the two below them."""
        places = np.arange(3).repeat(2)
        a = self.rng.normal(size=(6, 6)) * (np.abs(places[:, None] - places) < 2) * (1 - np.eye(6))
        a = (a + a.T) / (-np.linalg.eigvalsh(a + a.T)[0] * (1 + self._spectrum(2).min())) + np.eye(
            6
        )
        return a.reshape(3, 2, 3, 2)[[0, 1, 2, 1, 2], :, [0, 1, 2, 0, 1]]

    def moves(self, n):
        """Transitions of a state of size 2, some of which stand still, as at tied times."""
        turns = np.linalg.qr(self.rng.normal(size=(n, 2, 2)))[0] * self.rng.choice([0.3, 0.9, 1])
        return np.where(self.rng.random((n, 1, 1)) < 0.2, np.eye(2), turns)

    def shocks(self, n):
        roots = self.rng.normal(size=(n, 2, 2)) * self.rng.choice([0, 0.1, 1], (n, 1, 2))
        return roots @ roots.mT

    def kernel(self, n):
        basis = np.linalg.qr(self.rng.normal(size=(n, n)))[0]
        matrix = basis * self.rng.choice([0, 1, 1, self.rng.random()], n) @ basis.T
        return (matrix + matrix.T) / 2

    def design(self, m, n):
        return self.rng.normal(size=(m, n)) / n**0.5

    def noise(self):
        return self._spectrum(2).min()

    def noise_factor(self, n):
        return (self.definite(n) + np.eye(n)) * self.noise() ** 0.5

    def autocovariance(self, n):
        return (1 - self._spectrum(2).min() ** 0.5 / 1.1) ** np.arange(n)

    def reflected(self, n):
        """The column with random partial autocorrelations, some of which are near ±1."""
        column, predictor, variance = np.ones(1), np.zeros(0), 1.0
        for k in self.rng.uniform(-1, 1, n - 1) * self.rng.choice([0.3, 0.9, 1]):
            column = np.append(column, k * variance + predictor @ column[:0:-1])
            predictor, variance = (
                np.append(predictor - k * predictor[::-1], k),
                variance * (1 - k * k),
            )
        return column if self.rng.random() < 0.7 else self.autocovariance(n)

    def factor_on_edges(self):
        values = self.rng.normal(size=EDGES.shape[1]) * self.rng.choice([0.3, 1])
        return np.where(EDGES[0] == EDGES[1], self.variances(len(values)) * np.sign(values), values)


class Ones:
    """Stands in for a `Draw`, so that an entry gives the unit of each of its fields."""

    def __getattr__(self, name):
        return lambda *args: np.ones_like(getattr(Draw(np.random.default_rng(0)), name)(*args))


def dense(draw, units):
    return tg.PDMat(draw.definite(len(units)) * np.outer(units, units))


def cholesky(draw, units):
    return tg.Cholesky(np.tril(draw.factor(len(units))) * units[:, None])


def diagonal(draw, units):
    return tg.Diagonal(draw.variances(len(units)) * units**2)


def low_rank(rank):
    def build(draw, units):
        fields = draw.low_rank(len(units), rank)
        return tg.LowRankPlusDiagonal(fields[:, :-1] * units[:, None], fields[:, -1] * units**2)

    return build


def banded(width):
    def build(draw, units):
        rows = np.stack([np.roll(units, -k) for k in range(width + 1)])
        return tg.SymmetricBanded(draw.bands(len(units), width) * rows * units)

    return build


def sparse(draw, units):
    pattern = tg.SparsePattern(*EDGES, (SIZE, SIZE))
    return tg.SparseSymmetric(draw.graph(SIZE) * units[EDGES].prod(axis=0), pattern)


def chain(draw, units):
    pairs = units.reshape(3, 2)
    blocks, below = np.split(draw.chain(), [3])
    ties = pairs[1:, :, None] * pairs[:-1, None]
    return tg.BlockTridiagonal(blocks * pairs[..., None] * pairs[:, None], below * ties)


def kronecker(first, second):
    def build(draw, units):
        grid, easier = units.reshape(GRID), draw
        if isinstance(draw, Draw):  # the factors' condition numbers multiply
            easier = Draw(draw.rng, draw.hardest**0.5)
        return tg.Kronecker(first(easier, grid[:, 0]), second(easier, grid[0] / grid[0, 0]))

    return build


def stacked(draw, units):
    return tg.BlockDiagonal(tg.PDMat([dense(draw, part).matrix for part in units.reshape(GRID)]))


def ragged(draw, units):
    return tg.BlockDiagonal([cholesky(draw, units[:2]), low_rank(1)(draw, units[2:])])


def noisy_grid(draw, units):
    """Kernels with zero and repeated eigenvalues, under noise that may be small."""
    first, second = (draw.kernel(n) for n in GRID)
    noise = tg.ScaledIdentity(draw.noise() * units[0] ** 2, SIZE)
    return tg.SumOfKroneckers(tg.Kronecker(first * units[0] ** 2, second), noise)


def two_grids(draw, units):
    first = noisy_grid(draw, units).first
    second = tg.Kronecker(draw.noise_factor(GRID[0]) * units[0] ** 2, draw.noise_factor(GRID[1]))
    return tg.SumOfKroneckers(first, second)


def seen_in_part(draw, units):
    """Two observations, with noise as large as what they see."""
    return tg.Conditioned(
        cholesky(draw, units), draw.design(2, SIZE) / units, diagonal(draw, np.ones(2))
    )


def series(draw, units):
    fields = draw.definite(2), draw.moves(SIZE - 1), draw.shocks(SIZE - 1)
    diag = draw.variances(SIZE) * draw.noise() * units**2
    return tg.Quasiseparable(*fields, draw.design(SIZE, 2) * units[:, None], diag)


def sparse_factor(draw, units):
    rows, columns = np.array([2, 5, 0, 3, 1, 4])[EDGES]
    pattern = tg.SparsePattern(rows, columns, (SIZE, SIZE))
    return tg.SparseCholesky(draw.factor_on_edges() * units[rows], pattern)


def thin_sum(draw, units):
    return tg.Sum(banded(1)(draw, units), tg.LowRank(draw.design(SIZE, 2) * units[:, None]))


def estimated_grid(draw, units):
    grid = noisy_grid(draw, units).first
    noise = tg.Diagonal(draw.noise() * draw.variances(SIZE) * units[0] ** 2)
    return tg.Estimated(tg.Sum(grid, noise), error=1)


def with_effects(draw, units):
    gain = draw.design(4, 2) * units[2:, None] / units[:2]
    return tg.WithEffects(dense(draw, units[:2]), gain, diagonal(draw, units[2:]))


def inverse(build):
    return lambda draw, units: tg.Inverse(build(draw, 1 / units))


TYPES = {
    "dense": dense,
    "cholesky": cholesky,
    "diagonal": diagonal,
    "scaled": lambda draw, units: tg.ScaledIdentity(draw.variances() * units[0] ** 2, len(units)),
    "low_rank": low_rank(2),
    "kronecker": kronecker(dense, cholesky),
    "blocks": stacked,
    "banded": banded(2),
}
TYPES |= {f"inverse_{name}": inverse(build) for name, build in TYPES.items()}
TYPES |= {
    "symmetric": lambda draw, units: tg.Symmetric(dense(draw, units).matrix),
    "rank_above_n": low_rank(SIZE + 1),
    "ragged": ragged,
    "nested": kronecker(inverse(banded(1)), low_rank(1)),
    "semidefinite": lambda draw, units: tg.Semidefinite(dense(draw, units).matrix),
    "wide_factor": lambda draw, units: tg.LowRank(draw.wide_factor(SIZE) * units[:, None]),
    "noisy_grid": noisy_grid,
    "two_grids": two_grids,
    "inverse_noisy_grid": inverse(noisy_grid),
    "seen_in_part": seen_in_part,
    "series": series,
    "sparse": sparse,
    "inverse_sparse": inverse(sparse),
    "inverse_chain": inverse(chain),
    "stationary": lambda draw, units: tg.Toeplitz(draw.reflected(SIZE) * units[0] ** 2),
    "sparse_factor": sparse_factor,
    "inverse_sparse_factor": inverse(sparse_factor),
    "thin_sum": thin_sum,
    "estimated": lambda draw, units: tg.Estimated(dense(draw, units), error=1),
    "estimated_grid": estimated_grid,
    "with_effects": with_effects,
    "user": lambda draw, units: Toeplitz(draw.autocovariance(len(units)) * units[0] ** 2),
    "user_factor": lambda draw, units: Factored(cholesky(draw, units).factor),
}


def are_alike(first, second):
    """These few have no form of KL that avoids cancelling."""
    return (
        first == second
        and "grid" not in first
        and first
        not in ("wide_factor", "seen_in_part", "series", "thin_sum", "estimated", "with_effects")
    )
