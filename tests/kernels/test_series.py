"""The compiled kernels for series, at seeded random sizes, against the joint Gaussian in NumPy."""

import jax
import numpy as np
import pytest
from scipy.linalg import block_diag

from tangents.matrices.series.kernels import (
    kalman,
    likelihood,
    posterior_chain,
    posterior_mean,
    recurrences,
    regression,
    square_root,
    start,
)
from tests.kernels.test_matrices import close, definite, draws

pytestmark = pytest.mark.clears_caches
STATES = (1, 1), (2, 2), (3, 4), (5, 8), (9, 20)


def model(rng, d):
    """The operands of the likelihood. Each array is constant or varies in time, at random."""
    T, m, k = rng.choice([1, 2, 5, 70 // d]), rng.integers(1, 4), rng.integers(3)

    def steps(count):
        return rng.choice([1, max(count, 1)])

    columns = rng.normal(size=(d, 1 + k)) * (np.arange(1 + k) != 1)  # one column is zero
    seen = rng.uniform(size=(T, m)) < 0.8
    return [
        definite(rng, float, d),
        rng.normal(size=(steps(T - 1), d, d)) / (2 * d**0.5),
        definite(rng, float, steps(T - 1), d),
        rng.normal(size=(steps(T), m, d)),
        rng.uniform(1, 2, (steps(T), m)),
        seen,
        columns,
        rng.normal(size=(steps(T - 1), d)),
        rng.normal(size=(T, m)) * seen,
        rng.uniform(1, 2, k),
    ]


def joint(P, F, Q, H, r, seen, columns, drift, y, _):
    """The means and covariance of all the states, then the readout, variances and innovations."""
    T, d = len(seen), len(P)

    def each(x, count):
        return np.broadcast_to(x, (max(count, 1), *x.shape[1:]))[:count]

    moves = np.eye(T * d, dtype=F.dtype)
    for t, step in enumerate(each(F, T - 1)):
        moves[(t + 1) * d : (t + 2) * d, t * d : (t + 1) * d] = -step
    reach, first = np.linalg.inv(moves), np.eye(1, columns.shape[1])
    means = reach @ np.vstack([columns, each(drift, T - 1).reshape(-1, 1) * first])
    cov = reach @ block_diag(P, *each(Q, T - 1)) @ reach.T
    readout = block_diag(*each(H, T))[seen.ravel()]
    spread = readout @ cov @ readout.T + np.diag(each(r, T)[seen])
    return means, cov, readout, spread, y[seen][:, None] * first - readout @ means


def evidence(*arrays):
    *_, spread, surprises = joint(*arrays)
    v, X, precisions = surprises[:, 0], surprises[:, 1:], arrays[-1]
    spread = spread + X / precisions @ X.T
    return -(v @ np.linalg.solve(spread, v) + np.log(np.linalg.det(spread) * precisions.prod())) / 2


def cast(arrays, dtype):
    return [x if x.dtype == bool else x.astype(dtype) for x in arrays]


def test_likelihood():
    for rng, dtype, d in draws(*STATES, *STATES):
        arrays = model(rng, d)
        value, faults, *gradients = likelihood._with_gradients(*cast(arrays, dtype))
        close(value - 1, evidence(*arrays) - 1)
        assert value == likelihood._value(*cast(arrays, dtype))[0] and not np.any(faults)
        for i, gradient in zip(likelihood._MOVING, gradients, strict=True):
            direction = rng.normal(size=arrays[i].shape)
            direction = direction + direction.mT if i in (0, 2) else direction
            moved = [x if x.dtype == bool else x + 0j for x in arrays]
            moved[i] += 1e-30j * direction
            terms = np.asarray(gradient) * direction
            error = terms.sum() - evidence(*moved).imag * 1e30  # the complex step cancels nothing
            assert abs(error) < 1000 * np.finfo(dtype).eps * (np.abs(terms).sum() + 1), i


@pytest.mark.parametrize("smooths", [False, True])
def test_states(smooths):
    for rng, dtype, d in draws(*STATES, *STATES):
        arrays = model(rng, d)
        (means, cov, readout, spread, surprises), seen = joint(*arrays), arrays[5]
        roots = [np.linalg.cholesky(arrays[i]).mT for i in (0, 2)]
        kernel = square_root._smoothed if smooths else square_root._filtered
        is_clear, *found = kernel(
            *cast([*arrays[:6], *roots, *arrays[6:9]], dtype), smooths=smooths
        )
        found, factor = square_root.States(*map(np.asarray, found)), np.linalg.cholesky(spread)
        whitened, gains = np.linalg.solve(factor, surprises), np.linalg.solve(factor, readout @ cov)
        (predicted,) = kalman._predictions(*cast(arrays[:6], dtype))
        assert is_clear
        close(found.innovations[seen], whitened)
        close(found.variances[seen], np.diag(factor) ** 2)
        for t in range(len(seen)):
            own = slice(t * d, (t + 1) * d)
            known = gains if smooths else gains[: seen[: t + 1].sum()]
            given, before = cov - known.T @ known, gains[: seen[:t].sum(), own]
            close(np.asarray(predicted)[t], cov[own, own] - before.T @ before)
            close(found.means[t] + 1, (means + known.T @ whitened[: len(known)])[own] + 1)
            close(found.covs[t], given[own, own])
            if smooths:
                h = arrays[3][min(t, len(arrays[3]) - 1)]
                close(found.signals[t], np.diag(h @ given[own, own] @ h.T))
                if t:
                    close(found.crossed[t] + 1, given[own, (t - 1) * d : t * d] + 1)


@pytest.mark.parametrize("entry", [np.nan, np.inf, -50])
def test_an_invalid_series_is_flagged_alone(entry):
    arrays = model(np.random.default_rng(3), 3)
    arrays[5] = np.ones_like(arrays[5])
    starts = np.stack([arrays[0], arrays[0] + np.diag([entry] * 3)])
    faults = jax.vmap(lambda P: likelihood._with_gradients(P, *arrays[1:]))(starts)[1]
    assert np.any(faults, axis=1).tolist() == [False, True]


def test_recurrences():
    for rng, dtype, d in draws(*STATES):
        T, k = rng.integers(1, 30), rng.integers(9)
        G, b = rng.normal(size=(T, d, d)) / (2 * d**0.5), rng.normal(size=(T + 1, d, k))
        W, Q = definite(rng, float, 2, T + 1, d)
        x, X, largest = [b[0]], [Q[-1]], [W[0, 0]]
        for t in range(T):
            x.append(G[t] @ x[-1] + b[t + 1])
            X.append(G[-1 - t] @ X[-1] @ G[-1 - t].T + Q[-2 - t])
            largest.append(np.maximum(largest[-1] / 2, W[t + 1, 0]))
        G, b, W, Q = cast([G, b, W, Q], dtype)
        close(recurrences.vectors(G, b), np.array(x))
        close(recurrences.congruences(G, Q, reverse=True), np.array(X[::-1]))
        close(kalman._largest(0 * W[:, 0] + 0.5, W[:, 0])[0], np.array(largest))


def seen_once(rng, d):
    """A chain's transitions, sources, readout and variances, and the first three as matrices."""
    T = rng.choice([1, 2, 60 // d])
    F, Q = rng.normal(size=(T - 1, d, d)) / (2 * d**0.5), definite(rng, float, T, d)
    h, R = rng.normal(size=(T, d)), rng.uniform(1, 2, T)
    return [F, Q, h, R], moves_of(F, d), block_diag(*Q), block_diag(*h)


def moves_of(F, d):
    moves = np.eye((len(F) + 1) * d)
    for t, step in enumerate(F):
        moves[(t + 1) * d : (t + 2) * d, t * d : (t + 1) * d] = -step
    return moves


def test_posterior_chain():
    for rng, dtype, d in draws(*STATES, *STATES):
        (F, Q, h, R), moves, sources, H = seen_once(rng, d)
        weights = np.where(rng.uniform(size=len(R)) < 0.3, -0.001 / d, 1 / R)
        prior = moves.T @ np.linalg.solve(sources, moves)
        precision = prior + H.T * weights @ H
        start, F, Q, volume = posterior_chain.conditioned(*cast([F, Q, h, weights], dtype))
        reach = np.linalg.inv(moves_of(F, d))
        close((reach @ block_diag(start, *Q) @ reach.T).astype(dtype), np.linalg.inv(precision))
        close(volume - 1, -np.linalg.slogdet(np.linalg.solve(prior, precision))[1] / 2 - 1)


def test_posterior_means():
    for rng, dtype, d in draws(*STATES, *STATES):
        chain, moves, sources, H = seen_once(rng, d)
        (T, n), k = H.shape, rng.integers(4)
        zeros, sides = np.zeros((n, T)), rng.normal(size=(T, 2 * d + 1, k))
        system = np.block(
            [[0 * moves, moves.T, H.T], [moves, -sources, zeros], [H, zeros.T, -np.diag(chain[3])]]
        )

        def stacked(x, d=d, k=k):
            return np.vstack(
                [a.reshape(len(a) * a.shape[1], k) for a in np.split(x, [d, 2 * d], 1)]
            )

        (found,) = posterior_mean._solve(*cast([*chain, sides], dtype))
        close(stacked(np.asarray(found)), np.linalg.solve(system, stacked(sides)))


def test_sharpness_is_that_of_the_portable_method():
    for rng, dtype, d in draws(*STATES[::2]):
        steps = cast(model(rng, d)[1:6], dtype)
        close(start._sharpness(*steps)[0], jax.jit(start._portable_sharpness)(*steps)[0])


def test_running_triangles():
    for rng, dtype, k in draws((0, 0), (1, 1), (2, 9)):
        rows = rng.normal(size=(rng.integers(1, 20), rng.integers(1, 4), k + 1))
        first = np.pad(np.diag(rng.uniform(1, 2, k)), [(0, 0), (1, 0)])
        given = cast([first, rows, np.zeros((len(rows), k))], dtype)
        triangles, changes = map(np.asarray, regression._triangles(*given))
        stacked = np.roll(np.vstack([first, *rows]), -1, axis=1)
        upper = np.linalg.qr(stacked, "r")
        upper *= np.sign(np.diag(upper))[:, None]
        close(triangles[-1], np.roll(upper[:k], 1, axis=1))
        logs = np.log(np.diag(upper)[:k] / np.diag(first[:, 1:])).sum()
        close(changes.sum(), -logs - upper[k, k] ** 2 / 2)
