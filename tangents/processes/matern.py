"""Matérn processes of half-integer order.

With x = √(2ν) gap / length, the state is the process and its first derivatives in x. It obeys
s′ = A s + noise, where A + I is nilpotent. So F = e⁻ˣ times a polynomial, and Q is the integral of
e⁻²ˣ times a polynomial: a sum of incomplete gamma functions, which subtracts nothing at short gaps.
"""

from functools import cache, reduce
from math import comb, factorial, sqrt
from operator import add
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from tangents.core.errors import TangentError
from tangents.core.exporting import register_for_export
from tangents.kernels.arrays import matmul, stack
from tangents.kernels.units import quotient
from tangents.matrices.reading.inputs import ArrayInput
from tangents.processes.kernel import AbstractKernel, checked_variance, set_parameters

# Beyond this many lengths, e⁻ˣ is zero in any precision.
FARTHEST = 800.0


@cache
def _coefficients(d: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of e⁻ˣ xᵏ in F, and of the regularised γ(k + 1, 2x) in Q, for a variance of 1."""
    nilpotent = np.eye(d) + np.eye(d, k=1)
    nilpotent[-1] -= [comb(d, k) for k in range(d)]
    of_move = np.stack([np.linalg.matrix_power(nilpotent, k) / factorial(k) for k in range(d)])
    of_noise = np.zeros((2 * d - 1, d, d))
    for i, j in np.ndindex(d, d):
        of_noise[i + j] += (
            np.outer(of_move[i, :, -1], of_move[j, :, -1]) * factorial(i + j) / 2 ** (i + j)
        )
    return of_move, of_noise / of_noise[:, 0, 0].sum()


def _incomplete_gammas(z: Array, count: int) -> list[Array]:
    """The chance that a Poisson count of mean z exceeds k, for each k below `count`."""
    masses = [jnp.exp(-z)]
    for k in range(1, count + 1):
        masses.append(masses[-1] * (z / k))
    small, series = jnp.minimum(z, 2), jnp.ones_like(z)
    for k in range(count + (20 if z.dtype.itemsize > 4 else 12), count, -1):
        series = 1 + series * small * (1 / k)
    tails = [jnp.where(z < 2, masses[count] * series, 1 - sum(masses[:count]))]
    for mass in masses[count - 1 : 0 : -1]:
        tails.append(tails[-1] + mass)
    return tails[::-1]


def _combined(weights: list[Array], matrices: Any) -> Array:
    """As one product over all the gaps, its gradient needs no copy of each matrix for each gap."""
    flat = jnp.reshape(matrices, (len(matrices), -1))
    return matmul(stack(weights)[None], flat).reshape(matrices.shape[1:])


@final
class Matern(AbstractKernel):
    """The Matérn kernel of `order` ν = 0.5, 1.5 or 2.5, as scikit-learn's times `variance`.

    Called on two points, it is the kernel at their Euclidean distance, in any dimension.

    Examples:
        >>> import tangents as tg
        >>> from tangents.processes import Matern
        >>> round(float(tg.to_dense(Matern(0.5, 1, 2).covariance([0, 2]))[0, 1]), 4)  # 1 / e
        0.3679
    """

    order: float = eqx.field(static=True)
    variance: Array
    length: Array

    leaf_ranks = {"variance": 0, "length": 0}
    positive_fields = ("variance", "length")

    def __init__(self, order: float, variance: ArrayInput, length: ArrayInput):
        if not isinstance(order, float | np.floating) or order not in (0.5, 1.5, 2.5):
            raise TangentError(
                f"Matern's order comes first, and is 0.5, 1.5 or 2.5, but got {order!r}."
            )
        self.order = float(order)
        set_parameters(self, variance=variance, length=length)

    def stationary_covariance(self) -> Array:
        whole = _coefficients(len(self.readout()))[1].sum(axis=0).round(15)
        return checked_variance(self) * whole.astype(self.variance.dtype)

    def readout(self) -> Array:
        return jnp.eye(1, int(self.order + 0.5), dtype=self.variance.dtype)[0]

    def at_offset(self, offset: Array) -> Array:
        """A distance has no derivative at zero, so there a series in its square serves."""
        squares, rate = reduce(add, (x * x for x in offset)), sqrt(2 * self.order) / self.length
        x = rate * jnp.sqrt(jnp.where(squares == 0, 1, squares))
        x, near = jnp.minimum(x, FARTHEST), rate * squares * rate
        by_order: dict[float, tuple[ArrayLike, ArrayLike]] = {
            0.5: (1, 1),
            1.5: (1 + x, 1 - near / 2),
            2.5: (1 + x + x * x / 3, 1 - near / 6 + near * near / 24),
        }
        polynomial, series = by_order[self.order]
        return checked_variance(self) * jnp.where(squares == 0, series, polynomial * jnp.exp(-x))

    def step(self, gap: Array) -> tuple[Array, Array]:
        of_move, of_noise = (c.astype(gap.dtype) for c in _coefficients(len(self.readout())))
        x = jnp.minimum(sqrt(2 * self.order) * quotient(gap, self.length), FARTHEST)
        tails, term = _incomplete_gammas(2 * x, len(of_noise)), jnp.exp(-x)
        powers = [term * x**k for k in range(len(of_move))]
        return _combined(powers, of_move), _combined(tails, checked_variance(self) * of_noise)


register_for_export("tangents.processes", [Matern])
