"""Float32 results against float64 dense autodiff on the same rounded inputs, in units of u κ.

Errors are normwise, and κ is the condition number after the diagonal is scaled to 1. The error of
a logarithmic value is relative to n + |value|, and a gradient's to the size of its terms. Between
like types, KL and its gradient are instead relative to themselves, and so must be 0 at p = q.
"""

from functools import cache
from itertools import count, islice
from typing import NamedTuple
from zlib import crc32

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import tangents as tg
from tests.adversarial.operations import OPERATIONS, N, inv, logdet
from tests.adversarial.structures import GRID, SIZE, TYPES, Draw, Ones, are_alike
from tests.zoo import twin

BOUND = 20
U = np.finfo("float32").eps
LARGEST = np.finfo("float32").max / 16
WORST_CONDITION = 1e5  # beyond this the bound says nothing
norm = np.linalg.norm


REFUSED = None  # the errors of a draw that got no number, where that is allowed
MOST_REFUSED = 1 / 3


class Worst(NamedTuple):
    value: float
    gradient: float
    refused: float = 0  # the share of the draws

    @property
    def passes(self):
        return max(self.value, self.gradient) <= BOUND and self.refused <= MOST_REFUSED


def worst_of(rows):
    rows = list(rows)
    given = [(0, 0), *(row for row in rows if row is not REFUSED)]
    worst = np.max(np.nan_to_num(given, nan=np.inf, posinf=np.inf), axis=0)
    return Worst(*worst, 1 - (len(given) - 1) / len(rows))


def ratio(error, size):
    return 0.0 if error == 0 else error / size if size else np.inf


def in_dtype(dtype, tree):
    return jax.tree.map(lambda x: np.asarray(x, dtype), tree)


def flat(tree):
    return np.concatenate([np.ravel(x) for x in in_dtype(float, jax.tree.leaves(tree))])


@jax.jit
def _dense_and_jacobian(A):
    fields, unravel = ravel_pytree(A)
    return twin(A), jax.jacfwd(lambda fields: twin(unravel(fields)))(fields)


def embedded(A):
    """The float64 matrix of these fields, and its derivative in each of them."""
    return in_dtype(float, _dense_and_jacobian(in_dtype(float, A)))


def condition_number(a, A=None):
    """Of the array `a`, which is the matrix `A` if that is given."""
    A = A.operand if isinstance(A, tg.Inverse) else A
    if isinstance(A, tg.SumOfKroneckers):  # it goes through eigenvectors, which mix coordinates
        return max(np.linalg.cond(a), np.linalg.cond(embedded(A.second)[0]))
    if isinstance(A, tg.Sum):  # it is solved through the terms that are not of low rank
        return max(condition_number(a), condition_number(embedded(A.terms[0])[0]))
    deviations = np.sqrt(np.abs(np.diag(a)))
    return np.linalg.cond(a / np.outer(deviations, deviations)) if np.isfinite(a).all() else np.inf


def draw_matrix(rng, name):
    while True:
        A = in_dtype("float32", TYPES[name](Draw(rng), np.ones(SIZE)))
        if condition_number(embedded(A)[0]) < WORST_CONDITION:
            return A


def field_units(name, units):
    return jax.tree.map(lambda x: np.where(x == 0, 1, x), TYPES[name](Ones(), units))


def rescaled(A, fields):
    return jax.tree.map(lambda x, unit: x * unit, A, fields)


@cache
def _takes_mixed_units(name):
    units, A = np.kron([1.0, 2], [1, 4, 8]), draw_matrix(np.random.default_rng(0), name)
    mixed = embedded(rescaled(A, field_units(name, units)))[0]
    return np.allclose(mixed, embedded(A)[0] * np.outer(units, units))


def draw_units(rng, *names):
    """Variances as far as 1e±21, mixed if the types can hold that.

    Their squares are beyond float32, but a vague or vanishing one and its gradient are not.
    """
    reach = rng.choice([0, 5, 18])
    rows, columns = (rng.integers(-reach, reach + 1, size) for size in GRID)
    exponents = np.add.outer(rows, columns).ravel()
    if rng.random() < 0.3 or not all(map(_takes_mixed_units, names)):
        exponents = np.full(SIZE, 2 * reach * rng.choice([-1, 1]))
    return 2.0**exponents


def generators(*names):
    return (np.random.default_rng([crc32(repr(names).encode()), i]) for i in count())


@cache
def _oracle(operation):
    def answer(a, x, logs):
        return OPERATIONS[operation].dense(a, x, logs)

    return jax.jit(lambda *args: (answer(*args), jax.jacfwd(lambda *xs: answer(*xs).terms)(*args)))


def _vanishing_entries(A):
    """A mask over the fields, of the low-rank diagonal entries at which the root is not smooth."""

    def is_low_rank(part):
        return isinstance(part, tg.LowRankPlusDiagonal)

    def mask(part):
        return [0 * part.factor, part.diag < 1e-2] if is_low_rank(part) else 0 * part

    return flat(jax.tree.map(mask, A, is_leaf=is_low_rank)) > 0


def operation_errors(name, operation, draws):
    ours = OPERATIONS[operation].ours

    @jax.jit
    def run(A, fields, x, units, cotangent):
        value, pullback = jax.vjp(lambda A: ours(rescaled(A, fields), x, units), A)
        return value, pullback(cotangent)[0]

    def errors(rng):
        A, units = draw_matrix(rng, name), draw_units(rng, name)
        units = units if OPERATIONS[operation].any_units else np.ones(SIZE)
        (a, jacobian), x = embedded(A), rng.normal(size=SIZE).astype("float32")
        answer, natural = in_dtype(
            float, _oracle(operation)(a, x.astype(float), np.log(units).sum())
        )
        expected = answer.terms.sum(axis=0)
        direction = rng.normal(size=expected.shape)
        cotangent = (direction / norm(direction) / answer.scale).astype("float32")
        value, gradient = run(
            A, *in_dtype("float32", (field_units(name, units), x, units)), cotangent
        )
        by_term = np.tensordot(natural, jacobian)
        exact = np.tensordot(cotangent.astype(float), by_term.sum(axis=0), expected.ndim)
        size = norm(by_term / np.asarray(answer.scale)[..., None])
        kappa = value_kappa = condition_number(a, A)
        if answer.result is not None:  # a square-root form loses only the root of the result's κ
            value_kappa = max(kappa, condition_number(answer.result) ** 0.5)
            kappa = max(kappa, condition_number(answer.result))
            # A mean is a root times a shift, each of which moves with a variance's relative change.
            # A field may hide a small variance, as a low-rank one does, and so move it fast.
            speed = np.max(np.abs(np.einsum("iik->ik", jacobian)) / np.diag(a)[:, None])
            size += norm(expected / answer.scale) * (max(speed, 1) if expected.ndim == 1 else 1)
        if OPERATIONS[operation].may_refuse and condition_number(answer.result) > WORST_CONDITION:
            if np.isnan(value).all():
                return REFUSED
            # A number was given, so it must be roughly right, however ill-conditioned the draw.
            value_kappa, kappa = (min(k, WORST_CONDITION) for k in (value_kappa, kappa))
        error = norm((np.asarray(value, float) - expected) / answer.scale)
        in_value = ratio(error, norm(expected / answer.scale) + answer.floor) / value_kappa
        exempt = False if OPERATIONS[operation].smooth_at_zero else _vanishing_entries(A)
        in_gradient = ratio(norm(np.where(exempt, 0, flat(gradient) - exact)), size) / kappa
        return in_value / U, in_gradient / U

    return worst_of(map(errors, islice(generators(name, operation), draws)))


@jax.jit
def _dense_kl(offset, p, q):
    """The value from eigenvalues, which do not cancel, and the gradients of the textbook terms."""

    def terms(offset, p, q):
        return jnp.stack([jnp.sum(inv(q) * p), offset @ inv(q) @ offset, logdet(q), -logdet(p)]) / 2

    whitener = inv(jnp.linalg.cholesky(q))
    excess = jnp.linalg.eigvalsh(whitener @ (p - q) @ whitener.T)
    near = jnp.sum(excess - jnp.log1p(excess)) / 2 + terms(offset, p, q)[1]
    value = jnp.where(jnp.max(jnp.abs(excess)) < 0.5, near, jnp.sum(terms(offset, p, q)) - SIZE / 2)
    return value, jax.jacfwd(terms, (0, 1, 2))(offset, p, q)


def _nudged(rng, A, distance):
    """A with each field moved by a relative `distance`, unless that leaves it indefinite."""
    for _ in range(20):
        moved = jax.tree.map(lambda x: x * (1 + distance * rng.uniform(-1, 1, x.shape)), A)
        a = embedded(moved := in_dtype("float32", moved))[0]
        if np.linalg.eigvalsh(a)[0] > 0 and condition_number(a) < WORST_CONDITION:
            return moved
    return A


def kl_errors(first, second, draws):
    @jax.jit
    @jax.value_and_grad
    def run(arguments, p_fields, q_fields, units):
        offset, P, Q = arguments
        return tg.kl_divergence(N(rescaled(P, p_fields), offset * units), N(rescaled(Q, q_fields)))

    def errors(rng):
        P, Q = draw_matrix(rng, first), draw_matrix(rng, second)
        units, distance = draw_units(rng, first, second), 1
        vagueness = rng.choice([1, 1, 2.0**-10, 2.0**10])  # of p, beside q
        if first == second and rng.random() < 0.6:
            distance, vagueness = rng.choice([0, 1e-5, 1e-3, 0.03]), 1
            P = _nudged(rng, Q, distance)
        offset = (distance * rng.choice([0, 1]) * rng.normal(size=SIZE)).astype("float32")
        (p, p_jacobian), (q, q_jacobian) = embedded(P), embedded(Q)
        expected, naturals = in_dtype(float, _dense_kl(offset.astype(float), p * vagueness**2, q))
        in_p, in_q = (
            np.tensordot(naturals[1] * vagueness**2, p_jacobian),
            np.tensordot(naturals[2], q_jacobian),
        )
        by_term = [naturals[0], in_p, in_q]
        exact = [part.sum(axis=0) for part in by_term]
        if np.max(np.abs(exact[1]) / flat(field_units(first, units * vagueness))) > LARGEST:
            units = np.ones(SIZE)  # in the drawn ones, float32 could not hold the gradient
        fields = field_units(first, units * vagueness), field_units(second, units), units
        value, gradient = run((offset, P, Q), *in_dtype("float32", fields))
        if are_alike(first, second) and np.array_equal(p * vagueness**2, q) and not offset.any():
            return ratio(abs(value), 0), ratio(norm(flat(gradient)), 0)
        # The gradients in p and in q are judged apart, so that the larger cannot hide the other.
        found = [norm(flat(g) - e) for g, e in zip(gradient, exact, strict=True)]
        sizes, floor = list(map(norm, by_term)), SIZE
        if are_alike(first, second):
            sizes, floor = np.minimum(sizes, norm(np.concatenate(exact))), 0
        in_value = ratio(abs(value - expected), abs(expected) + floor)
        in_gradient = np.max(list(map(ratio, found, sizes)))
        kappa = max(condition_number(p, P), condition_number(q, Q))
        return in_value / kappa / U, in_gradient / kappa / U

    return worst_of(map(errors, islice(generators(first, second), draws)))
