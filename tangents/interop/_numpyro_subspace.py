"""The subspace of a restricted Gaussian as a NumPyro constraint, with its transform."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array
from numpyro.distributions import constraints, transforms

from tangents.core.batching import MATRIX, vectorize
from tangents.distributions.normal import MvNormal
from tangents.kernels.arrays import diagonal, epsilon, matmul, plus
from tangents.kernels.linalg.triangular import solve_triangular
from tangents.kernels.units import sum_of_logs, unit_of_deviation
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.implicit.restricted import Restricted
from tangents.matrices.improper.subspace import row_basis


class OnSubspace(constraints.Constraint):
    """The x with `rows` x = `values`."""

    event_dim = 1

    def __init__(self, rows: Array, values: Array):
        self.rows, self.values = rows, values

    def __call__(self, x: Array) -> Array:
        x = jnp.asarray(x, self.rows.dtype)[..., None]
        miss = plus(matmul(self.rows, x)[..., 0], -self.values)
        sizes = matmul(jnp.abs(self.rows), jnp.abs(x))[..., 0]
        return jnp.all(jnp.abs(miss) <= epsilon(x) ** 0.5 * sizes, axis=-1)

    def feasible_like(self, prototype: Array) -> Array:
        transform = ToSubspace(self)
        return transform(jnp.zeros(transform.inverse_shape(jnp.shape(prototype))))

    def eq(self, other: object, static: bool = False) -> bool:
        return (
            isinstance(other, OnSubspace)
            and self.rows is other.rows
            and self.values is other.values
        )

    def tree_flatten(self) -> Any:
        return (self.rows, self.values), (("rows", "values"), {})


class _Rotation(NamedTuple):
    """Householder's reflections, which turn the r rows into the first r coordinates.

    They work in units that bring the rows' entries near 1, so that each term rounds as itself.
    """

    units: Array
    reflections: Array
    triangle: Array

    @classmethod
    def of(cls, rows: Array) -> "_Rotation":
        largest = jnp.max(jnp.abs(rows), axis=0)
        units = power_of_two(-jnp.where(largest > 0, unit_of_deviation(largest), 0), rows.dtype)
        places = jnp.arange(rows.shape[1])

        def reflect(rows: Array, j: Array) -> tuple[Array, Array]:
            x = jnp.where(places >= j, rows[j], 0)
            norm = jnp.linalg.norm(x)
            v = x + jnp.where(places == j, jnp.where(x[j] < 0, -norm, norm), 0)
            v *= 2**0.5 / jnp.linalg.norm(v)
            return rows - matmul(matmul(rows, v[:, None]), v[None]), v

        turned, reflections = lax.scan(reflect, rows * units[None], places[: len(rows)])
        return cls(units, reflections, jnp.tril(turned[:, : len(rows)]))

    def applied(self, x: Array, reverse: bool) -> Array:
        return lax.scan(
            lambda x, v: (x - jnp.sum(v * x) * v, None), x, self.reflections, reverse=reverse
        )[0]


class ToSubspace(transforms.Transform):
    domain = constraints.real_vector

    def __init__(self, constraint: OnSubspace):
        self.constraint = constraint

    @property
    def codomain(self) -> OnSubspace:
        return self.constraint

    def __call__(self, x: Array) -> Array:
        def one(rows: Array, values: Array, x: Array) -> Array:
            found = _Rotation.of(rows)
            fixed = solve_triangular(found.triangle, values[:, None])[:, 0]
            return found.units * found.applied(
                jnp.concatenate([fixed, x.astype(fixed.dtype)]), True
            )

        return vectorize(one, 2, 1, 1)(self.constraint.rows, self.constraint.values, jnp.asarray(x))

    def _inverse(self, y: Array) -> Array:
        def one(rows: Array, y: Array) -> Array:
            found = _Rotation.of(rows)
            return found.applied(y.astype(rows.dtype) / found.units, False)[len(rows) :]

        return vectorize(one, 2, 1)(self.constraint.rows, jnp.asarray(y))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        """The density is for each unit of volume in the subspace, which only the units change."""

        def one(rows: Array, _: Array) -> Array:
            found = _Rotation.of(rows)
            return (
                sum_of_logs(found.units)
                + row_basis(rows)[1]
                - sum_of_logs(diagonal(found.triangle))
            )

        return vectorize(one, 2, 1)(self.constraint.rows, jnp.asarray(x))

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.constraint.rows.shape[-1])

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] - self.constraint.rows.shape[-2])

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, ToSubspace) and self.constraint.eq(other.constraint)

    def tree_flatten(self) -> Any:
        return (self.constraint,), (("constraint",), {})


transforms.biject_to.register(OnSubspace, ToSubspace)


def support_of(p: MvNormal) -> constraints.Constraint:
    if not holds_improper(p.cov, Restricted):
        return constraints.real_vector

    def rows_of(cov: Any) -> Array:
        return factorise(cov, "improper", p.mean.dtype).all_directions(p.mean.dtype).rows

    rows = vectorize(rows_of, MATRIX)(p.cov)
    if not rows.shape[-2]:
        return constraints.real_vector
    return OnSubspace(rows, matmul(rows, p.mean[..., None])[..., 0])
