"""A matrix as a grid of tiles, in which zero and mirrored tiles cost nothing.

On the CPU, XLA's matrix product is much faster per flop than the LAPACK routines that jaxlib
offers, and there is no routine for triangular or symmetric products. A grid gives both. With
one tile the same code is plain dense algebra. With scalars as tiles it is unrolled, so that
`vmap` turns it into elementwise work along the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, diagonal_matrix, matmul
from tangents.kernels.dense.division import divide
from tangents.kernels.xla.cpu import stored, tile_product

# Where each row of tiles lies: a slice, or an integer if the tiles are scalars.
Layout = tuple[Any, ...]
Tiles = dict[tuple[int, int], Array]
T = TypeVar("T")

# In a smaller matrix, storing an array takes longer than computing it again.
STORED_FROM = 33


def shared(layout: Layout, arrays: T) -> T:
    """Arrays that many tiles use. They are `stored`, unless the matrix is small."""
    return arrays if isinstance(layout[0], int) or layout[-1].stop < STORED_FROM else stored(arrays)


def cut(a: Array, rows: Any, columns: Any) -> Array:
    """One tile of a matrix.

    XLA compiles equal kernels only once. Hiding where a tile lies makes those of all tiles equal.
    """
    if isinstance(rows, int) or rows == slice(0, len(a)):
        return a[rows, columns]
    starts = stored(lax.optimization_barrier([jnp.int32(x.start) for x in (rows, columns)]))
    sizes = [x.stop - x.start for x in (rows, columns)]
    return lax.dynamic_slice(a, starts, sizes, allow_negative_indices=False)


def _transpose(tile: Array) -> Array:
    return tile if tile.ndim == 0 else tile.mT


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
    tiles: Tiles

    @classmethod
    def lower_tiles(cls, layout: Layout, tile: Callable[[Any, Any], Array]) -> "Grid":
        """The tiles on and below the diagonal, each from `tile(rows, columns)`."""
        places = [(i, j) for i in range(len(layout)) for j in range(i + 1)]
        return cls(layout, {(i, j): tile(layout[i], layout[j]) for i, j in places})

    @property
    def T(self) -> "Grid":
        return Grid(self.layout, {(j, i): _transpose(tile) for (i, j), tile in self.tiles.items()})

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
        tiles: Tiles = {}
        for (i, k), left in self.tiles.items():
            for j in range(i + 1 if lower else len(self.layout)):
                if (k, j) in other.tiles:
                    term = _multiply(left, other.tiles[k, j])
                    tiles[i, j] = tiles[i, j] + term if (i, j) in tiles else term
        # Each length of sum would otherwise be compiled again with each step that follows it.
        return Grid(self.layout, stored(tiles) if len(self.layout) > 2 and left.ndim else tiles)

    def divided_by(self, factor: "Grid", inverse: "Grid", *, transposed: bool = False) -> "Grid":
        """The lower tiles of A L⁻¹ or A L⁻ᵀ, by substitution with L⁻¹'s diagonal tiles."""
        return _substitute(self.tiles, factor, inverse.tiles, {}, transposed)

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

    def with_diagonal_tiles_halved(self) -> "Grid":
        """For the lower tiles of a symmetric A, this is the lower N with N + Nᵀ = A."""
        return Grid(
            self.layout, {(i, j): t / 2 if i == j else t for (i, j), t in self.tiles.items()}
        )

    def mirrored(self) -> "Grid":
        """The symmetric matrix that has these lower tiles."""
        return Grid(self.layout, self.T.tiles | self.tiles)

    def diagonal(self) -> list[Array]:
        return [_diagonal(self.tiles[i, i]) for i in range(len(self.layout))]

    def with_diagonal(self, values: list[Array]) -> "Grid":
        """These lower tiles as a lower triangular matrix, with `values` on its diagonal."""
        changed = {
            (i, i): d if d.ndim == 0 else jnp.tril(self.tiles[i, i], -1) + diagonal_matrix(d)
            for i, d in enumerate(values)
        }
        return Grid(self.layout, self.tiles | changed)

    def row_squares(self) -> list[Array]:
        """The squared norm of each row, cut as the layout is."""
        squares = {at: jnp.sum(t * t, axis=-1) if t.ndim else t * t for at, t in self.tiles.items()}
        rows = range(len(self.layout))
        return [reduce(add, (x for (row, _), x in squares.items() if row == i)) for i in rows]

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
            return jnp.zeros_like(_transpose(self.tiles[j, i]))

        count = range(len(self.layout))
        if self.tiles[0, 0].ndim == 0:
            # Scalars are joined in one step. Joined row by row, XLA would compute each one again.
            return jnp.stack([tile(i, j) for i in count for j in count]).reshape(len(count), -1)
        return jnp.block([[tile(i, j) for j in count] for i in count])


def _substitute(
    right: Tiles, factor: Grid, inverse: Tiles, known: Tiles, transposed: bool = False
) -> Grid:
    """The lower tiles of the X with X L = `right`, or X Lᵀ = `right`, given some that are `known`.

    Each row of X is found one tile at a time. The tiles found so far are taken out of `right`, and
    the rest is divided by a diagonal tile of L, whose inverse is in `inverse`.
    """
    triangle, tiles = factor.T if transposed else factor, dict(known)
    for i in range(len(factor.layout)):
        order = range(i + 1) if transposed else range(i, -1, -1)
        for done, j in enumerate(order):
            if (i, j) in known:
                continue
            rest, block = right.get((i, j)), inverse[j, j]
            for k in order[:done]:
                term = _multiply(tiles[i, k], triangle.tiles[k, j])
                rest = -term if rest is None else rest - term
            assert rest is not None
            # `_divide` refines its result, because later tiles of the row amplify its error. The
            # row's last tile has none after it, but an inverse is used for further divisions.
            if done < i or known:
                tiles[i, j] = _divide(rest, factor.tiles[j, j], block, transposed=transposed)
            else:
                tiles[i, j] = _multiply(rest, _transpose(block) if transposed else block)
    return Grid(factor.layout, tiles)


def complete_inverse(factor: Grid, diagonal_tiles: Tiles) -> Grid:
    """L⁻¹, given its diagonal tiles. It solves X L = I, whose other lower tiles are zero."""
    return _substitute({}, factor, diagonal_tiles, known=diagonal_tiles)


def block_cholesky(
    matrix: Grid, factorise_tile: Callable[[Array], tuple[Array, Array]]
) -> tuple[Grid, Grid]:
    """The Cholesky factor and its inverse, from the lower tiles of a symmetric matrix.

    `factorise_tile` does the same for one tile on the diagonal.
    """
    count = len(matrix.layout)
    factor: Tiles = {}
    inverse: Tiles = {}
    for j in range(count):
        for i in range(j, count):
            rest = matrix.tiles[i, j]
            for k in range(j):
                rest = rest - _multiply(factor[i, k], _transpose(factor[j, k]))
            if i == j:
                factor[j, j], inverse[j, j] = factorise_tile(rest)
            else:
                factor[i, j] = _divide(rest, factor[j, j], inverse[j, j], transposed=True)
    grid = Grid(matrix.layout, factor)
    return grid, complete_inverse(grid, inverse)
