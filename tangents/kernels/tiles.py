"""A matrix as a grid of tiles, in which zero and mirrored tiles cost nothing.

On the CPU, XLA's matrix product is much faster per flop than the LAPACK routines that jaxlib
offers, and there is no routine for triangular or symmetric products. A grid gives both. With
one tile the same code is plain dense algebra. With scalars as tiles it is unrolled, so that
`vmap` turns it into elementwise work along the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from operator import add, mul
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from tangents.kernels import triangular
from tangents.kernels.arrays import diagonal, diagonal_matrix, matmul
from tangents.kernels.cpu import tile_product
from tangents.kernels.division import divide
from tangents.kernels.inverse_factor import LIBRARY_UP_TO, factor_and_inverse
from tangents.kernels.triangular_methods import BY_ROWS_FROM_BATCH, BY_ROWS_UP_TO

UNROLLED_UP_TO = 4
TILE = 256
MOST_TILES = 4  # on a side; more take too long to compile

# Where each row of tiles lies: a slice, or an integer if the tiles are scalars.
Layout = tuple[Any, ...]


def _even_slices(n: int, count: int) -> Layout:
    return tuple(slice(*ends) for ends in pairwise(n * i // count for i in range(count + 1)))


@custom_vmap
def _in_large_batch(*matrices: Array) -> Array:
    """A constant, so XLA compiles only the branch that it selects."""
    return jnp.array(False)


@_in_large_batch.def_vmap
def _(members: int, _: Any, *matrices: Array) -> tuple[Array, bool]:
    return _in_large_batch(*matrices) | (members >= BY_ROWS_FROM_BATCH), False


def with_layout(function: Callable[..., Any], vector: Array, *matrices: Array) -> Any:
    """`function(layout, vector, *matrices)`, in the layout for the size and the platform."""
    n = len(vector)
    if n <= UNROLLED_UP_TO:
        return function(tuple(range(n)), vector, *matrices)
    count = min(max(2, -(-n // TILE)), MOST_TILES)
    whole, tiled = (partial(function, _even_slices(n, k)) for k in (1, count))
    if n <= BY_ROWS_UP_TO:
        return whole(vector, *matrices)

    def on_cpu(vector: Array, *matrices: Array) -> Any:
        if n > LIBRARY_UP_TO:
            return tiled(vector, *matrices)
        # Tiles save flops but add steps, and at this size only a batch repays those.
        batched = _in_large_batch(*lax.stop_gradient(matrices))
        return lax.cond(batched, tiled, whole, vector, *matrices)

    return lax.platform_dependent(vector, *matrices, cpu=on_cpu, default=whole)


def _multiply(a: Array, b: Array) -> Array:
    return a * b if a.ndim == 0 else tile_product(a, b)


def _divide(b: Array, factor: Array, inverse: Array, *, transposed: bool = False) -> Array:
    return b * inverse if b.ndim == 0 else divide(b, factor, inverse, transposed=transposed)


def _multiply_vector(a: Array, x: Array) -> Array:
    return a * x if a.ndim == 0 else matmul(a, x[:, None])[:, 0]


def _diagonal(tile: Array) -> Array:
    return tile if tile.ndim == 0 else diagonal(tile)


@dataclass(frozen=True)
class Grid:
    """A real square matrix. Tiles that are absent are zero."""

    layout: Layout
    tiles: dict[tuple[int, int], Array]

    @classmethod
    def lower_tiles(cls, layout: Layout, tile: Callable[[Any, Any], Array]) -> "Grid":
        """The tiles on and below the diagonal, each from `tile(rows, columns)`."""
        places = [(i, j) for i in range(len(layout)) for j in range(i + 1)]
        return cls(layout, {(i, j): tile(layout[i], layout[j]) for i, j in places})

    @property
    def T(self) -> "Grid":
        return Grid(self.layout, {(j, i): tile.T for (i, j), tile in self.tiles.items()})

    def __add__(self, other: "Grid") -> "Grid":
        both = {at: tile + other.tiles[at] for at, tile in self.tiles.items() if at in other.tiles}
        return Grid(self.layout, self.tiles | other.tiles | both)

    def __mul__(self, scalar: Array | float) -> "Grid":
        return Grid(self.layout, {at: tile * scalar for at, tile in self.tiles.items()})

    def __truediv__(self, scalar: Array) -> "Grid":
        return Grid(self.layout, {at: tile / scalar for at, tile in self.tiles.items()})

    def scaled(self, rows: list[Array] | None = None, columns: list[Array] | None = None) -> "Grid":
        """diag(rows) A diag(columns), for vectors that are cut as the layout is."""

        def scale(i: int, j: int, tile: Array) -> Array:
            factors = [] if rows is None else [rows[i][:, None] if tile.ndim else rows[i]]
            factors += [] if columns is None else [columns[j][None] if tile.ndim else columns[j]]
            return tile * reduce(mul, factors)

        return Grid(self.layout, {at: scale(*at, tile) for at, tile in self.tiles.items()})

    def product(self, other: "Grid", *, lower: bool = False) -> "Grid":
        """The matrix product, or only its tiles on and below the diagonal."""
        tiles: dict[tuple[int, int], Array] = {}
        for (i, k), left in self.tiles.items():
            for j in range(i + 1 if lower else len(self.layout)):
                if (k, j) in other.tiles:
                    term = _multiply(left, other.tiles[k, j])
                    tiles[i, j] = tiles[i, j] + term if (i, j) in tiles else term
        return Grid(self.layout, tiles)

    def over(self, factor: "Grid", inverse: "Grid", *, transposed: bool = False) -> "Grid":
        """The lower tiles of A L⁻¹ or A L⁻ᵀ, by substitution with L⁻¹'s diagonal tiles."""
        triangle = factor.T if transposed else factor
        tiles: dict[tuple[int, int], Array] = {}
        for i in range(len(self.layout)):
            order = range(i + 1) if transposed else range(i, -1, -1)
            for done, j in enumerate(order):
                rest, block = self.tiles[i, j], inverse.tiles[j, j]
                for k in order[:done]:
                    rest = rest - _multiply(tiles[i, k], triangle.tiles[k, j])
                if done < i:
                    tiles[i, j] = _divide(rest, factor.tiles[j, j], block, transposed=transposed)
                else:  # no later tile can amplify this one's error
                    tiles[i, j] = _multiply(rest, block.T if transposed else block)
        return Grid(self.layout, tiles)

    def apply(self, x: list[Array]) -> list[Array]:
        """The product with a vector that is cut as the layout is."""
        return [
            reduce(add, (_multiply_vector(t, x[j]) for (r, j), t in self.tiles.items() if r == i))
            for i in range(len(x))
        ]

    def plus_transpose(self) -> "Grid":
        """The lower tiles of A + Aᵀ."""
        return Grid(
            self.layout, {(i, j): t for (i, j), t in (self + self.T).tiles.items() if i >= j}
        )

    def halved(self) -> "Grid":
        """For the lower tiles of a symmetric A, the N with N + Nᵀ = A that has no upper tiles."""
        return Grid(
            self.layout, {(i, j): t / 2 if i == j else t for (i, j), t in self.tiles.items()}
        )

    def mirrored(self) -> "Grid":
        """The symmetric matrix that has these lower tiles."""
        return Grid(self.layout, self.T.tiles | self.tiles)

    def diagonal(self) -> list[Array]:
        return [_diagonal(self.tiles[i, i]) for i in range(len(self.layout))]

    def with_diagonal(self, values: list[Array]) -> "Grid":
        """The strict lower triangle of these lower tiles, under the given diagonal."""
        changed = {
            (i, i): d if d.ndim == 0 else jnp.tril(self.tiles[i, i], -1) + diagonal_matrix(d)
            for i, d in enumerate(values)
        }
        return Grid(self.layout, self.tiles | changed)

    def squares_below_diagonal(self) -> Array:
        below = [
            tile if i > j else jnp.tril(tile, -1)
            for (i, j), tile in self.tiles.items()
            if i > j or tile.ndim
        ]
        return sum((jnp.sum(tile * tile) for tile in below), jnp.zeros((), self.tiles[0, 0].dtype))

    def dense(self) -> Array:
        def tile(i: int, j: int) -> Array:
            if (i, j) in self.tiles:
                return self.tiles[i, j]
            return jnp.zeros_like(self.tiles[j, i].T)

        count = range(len(self.layout))
        if self.tiles[0, 0].ndim == 0:  # nested, XLA would recompute each entry inside the joins
            return jnp.stack([tile(i, j) for i in count for j in count]).reshape(len(count), -1)
        return jnp.block([[tile(i, j) for j in count] for i in count])


def _factor_tile(tile: Array) -> tuple[Array, Array]:
    if tile.ndim == 0:
        root = jnp.sqrt(tile)
        return root, 1 / root
    return factor_and_inverse(tile)


def factorise(matrix: Grid) -> tuple[Grid, Grid]:
    """The Cholesky factor and its inverse, from the lower tiles of a symmetric matrix."""
    count = len(matrix.layout)
    factor: dict[tuple[int, int], Array] = {}
    inverses = []
    for j in range(count):
        for i in range(j, count):
            rest = matrix.tiles[i, j]
            for k in range(j):
                rest = rest - _multiply(factor[i, k], factor[j, k].T)
            if i == j:
                factor[j, j], inverse = _factor_tile(rest)
                inverses.append(inverse)
            else:
                factor[i, j] = _divide(rest, factor[j, j], inverses[j], transposed=True)
    grid = Grid(matrix.layout, factor)
    return grid, _complete_inverse(grid, inverses)


def invert(factor: Grid) -> Grid:
    """The inverse of a lower triangular matrix."""
    blocks = [factor.tiles[i, i] for i in range(len(factor.layout))]
    # By rows, so that it is W L − I that is small: W is applied on the left of differences of L.
    inverses = [
        triangular.invert_triangular(b.T, lower=False).T if b.ndim else 1 / b for b in blocks
    ]
    return _complete_inverse(factor, inverses)


def _complete_inverse(factor: Grid, diagonal_inverses: list[Array]) -> Grid:
    inverse: dict[tuple[int, int], Array] = {}
    for i, block in enumerate(diagonal_inverses):
        inverse[i, i] = block
        for j in reversed(range(i)):
            terms = (_multiply(inverse[i, k], factor.tiles[k, j]) for k in range(j + 1, i + 1))
            inverse[i, j] = _divide(-reduce(add, terms), factor.tiles[j, j], diagonal_inverses[j])
    return Grid(factor.layout, inverse)
