"""The operations that the sweep covers, each beside its dense oracle.

Ours works in the drawn units, and converts its result back. The units are powers of two, so that
rounds nothing, and the oracle can do without them.
"""

from collections.abc import Callable
from math import log, pi
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

import tangents as tg
from tests.adversarial.structures import SIZE

inv = jnp.linalg.inv


class Answer(NamedTuple):
    terms: object  # the result is their sum over the first axis
    scale: object = 1.0  # of each entry, in the units in which the matrix has a unit diagonal
    floor: float = 0.0  # added to the size of the value
    result: object = None  # a second matrix, whose condition number counts too


class Operation(NamedTuple):
    ours: Callable  # of the matrix, a vector in units near 1, and the units
    dense: Callable  # of the dense matrix, that vector, and the sum of the units' logarithms
    smooth_at_zero: bool = True  # whether it has derivatives in a variance that vanishes
    any_units: bool = True  # false if it adds up entries of different coordinates
    may_refuse: bool = False  # true if it gives NaN where the answer's `result` is nearly singular


def N(cov, mean=0.0):
    return tg.MvNormal(mean, cov, validate=False)


def deviations(a):
    return jnp.sqrt(jnp.diag(lax.stop_gradient(a)))


def logdet(a):
    return jnp.linalg.slogdet(a)[1]


def scalar(*terms, floor=SIZE):
    return Answer(jnp.stack(terms), floor=floor)


def covariance(a):
    return Answer(a[None], jnp.outer(deviations(a), deviations(a)))


def without(units, matrix):
    return tg.to_dense(matrix) / units[:, None] / units[None]


def root_squared(A, units):
    root = tg.unwhiten(A, jnp.eye(SIZE, dtype=units.dtype)).T / units[:, None]
    return root @ root.T


def bures(a, x, _):
    root = jnp.sqrt(1 + x**2)
    shared = jnp.sum(jnp.sqrt(jnp.linalg.eigvalsh(a * jnp.outer(root, root))))
    return scalar(jnp.trace(a), jnp.sum(root**2), -2 * shared)


def mixing(x, rows):
    """A fixed map with zeros and repeated rows, as designs have."""
    design = [[1, 0, 0, 0, 0, 0], [1, 1, 0, 0, -1, 0], [1, 1, 0, 0, -1, 0], [0, 0, 0, 1, 0, 0]]
    design += [[0, 2, 1, 0, 0, 1], [0, 0, 1, 0, 0, -1], [0, 1, 0, 1, 1, 0]]
    return jnp.array(design[:rows], x.dtype) * (1 + x[None] / 8)


def conditioning(rows, part):
    """The posterior's mean or covariance. The noise is up to 1e-8 of the prior."""

    def model(x):
        H = mixing(x, rows) if rows else jnp.diag(x * (jnp.arange(SIZE) % 3 > 0).astype(x.dtype))
        noise = jnp.where(x[0] > 0, 2.0**-26, jnp.where(x[1] > 0, 2.0**-13, 1.0)).astype(x.dtype)
        return H, H @ x[::-1] + jnp.sqrt(noise) * jnp.resize(x, len(H)), noise

    def ours(A, x, units):
        H, y, noise = model(x.astype("float64"))
        H, y, noise = (z.astype(x.dtype) for z in (H, y, noise))
        H = H / units[None] if rows else tg.Diagonal(jnp.diag(H) / units)
        p = N(A).condition(H, y, tg.ScaledIdentity(noise, len(y)))
        return p.mean / units if part == "mean" else without(units, p.cov)

    def dense(a, x, _):
        H, y, noise = (z.astype("float32").astype(x.dtype) for z in model(x))
        posterior = inv(inv(a) + H.T @ H / noise)
        if part == "covariance":
            return covariance(posterior)._replace(result=posterior)
        mean = posterior @ (H.T @ y / noise)
        return Answer(mean[None], deviations(posterior), floor=1.0, result=posterior)

    return Operation(ours, dense)


PART, REST = np.array([4, 0, 3]), np.array([1, 2, 5])
SEEN = np.isin(np.arange(SIZE), PART)


def log_normal(x, a, logs=0.0):
    return scalar(-x @ inv(a) @ x / 2, -logdet(a) / 2, -logs - len(x) * log(2 * pi) / 2)


def hidden(y):
    return jnp.where(SEEN, y, jnp.nan)


def gain_and_rest(a, H, noise):
    gain = a @ H.T @ inv(H @ a @ H.T + noise)
    return gain, a - gain @ H @ a


def regression(a, H, noise, part):
    """A posterior that is not small beside its prior is judged in the prior's units."""
    gain, rest = gain_and_rest(a, H, noise)
    predicted = H @ a @ H.T + noise
    if part == "gain":
        scale = jnp.outer(deviations(a), 1 / deviations(predicted))
        return Answer(gain[None], scale, result=predicted)
    return Answer(jnp.stack([a, rest - a]), covariance(a).scale, floor=1.0, result=predicted)


def design(x):
    return mixing(x, 5)[np.array([0, 1, 3, 4])]


def noise_of(x, units=1.0):
    return tg.Diagonal((1 + x**2) * units**2)


def renyi(alpha):
    """Against a multiple of the matrix plus a diagonal, which is wider, so that it is finite."""

    def ours(A, x, s):
        wider = tg.add(tg.scale(A, 2), tg.Diagonal(tg.diag(A) / 2)) if alpha > 1 else noise_of(x, s)
        return tg.renyi_divergence(N(A, x * s), N(wider), jnp.asarray(alpha, x.dtype))

    def dense(a, x, _):
        wider = 2 * a + jnp.diag(jnp.diag(a)) / 2 if alpha > 1 else jnp.diag(1 + x**2)
        t = 1 - float(np.float32(alpha))
        M = (1 - t) * wider + t * a
        return scalar(
            alpha * x @ inv(M) @ x / 2,
            (logdet(M) - logdet(wider)) / t / 2,
            logdet(wider) / 2,
            -logdet(a) / 2,
        )

    return Operation(ours, dense)


ALGEBRA = {
    **{f"renyi, of order {alpha}": renyi(alpha) for alpha in (0.5, 0.999, 2)},
    "expected": Operation(
        lambda A, x, s: N(A, x * s).expected(mixing(x, 4) / s, lambda eta: eta**4),
        lambda a, x, _: Answer(
            jnp.stack(
                [
                    (m := mixing(x, 4) @ x) ** 4,
                    6 * m * m * (v := jnp.diag(mixing(x, 4) @ a @ mixing(x, 4).T)),
                    3 * v * v,
                ]
            ),
            (abs(mixing(x, 4)) @ (deviations(a) + abs(x))) ** 4,
            floor=1.0,
        ),
    ),
    "affine, with noise": Operation(
        lambda A, x, s: tg.to_dense(N(A).affine(mixing(x, 4) / s, noise=noise_of(x[:4])).cov),
        lambda a, x, _: covariance(mixing(x, 4) @ a @ mixing(x, 4).T + jnp.diag(1 + x[:4] ** 2)),
    ),
    "update: evidence": Operation(
        lambda A, x, s: N(A).update(mixing(x, 4) / s, x[:4], noise_of(x[:4]))[1],
        lambda a, x, _: log_normal(
            x[:4], mixing(x, 4) @ a @ mixing(x, 4).T + jnp.diag(1 + x[:4] ** 2)
        ),
    ),
    "update, implicit: evidence": Operation(
        lambda A, x, s: N(A).update(design(x) / s, x[:4], noise_of(x[:4]), dense=False)[1],
        lambda a, x, _: log_normal(x[:4], design(x) @ a @ design(x).T + jnp.diag(1 + x[:4] ** 2)),
    ),
    "update, implicit: covariance": Operation(
        lambda A, x, s: without(
            s, N(A).condition(design(x) / s, x[:4], noise_of(x[:4]), dense=False).cov
        ),
        lambda a, x, _: regression(a, design(x), jnp.diag(1 + x[:4] ** 2), "rest"),
    ),
    "update, masked: covariance": Operation(
        lambda A, x, s: without(
            s, N(A).update(None, hidden(x * s), noise_of(x, s), observed=SEEN)[0].cov
        ),
        lambda a, x, _: regression(a, jnp.eye(SIZE)[PART], jnp.diag(1 + x[PART] ** 2), "rest"),
    ),
    "update, exact: covariance": Operation(
        lambda A, x, s: without(s, N(A).condition(design(x) / s, x[:4], None).cov),
        lambda a, x, _: regression(a, design(x), 0, "rest"),
        may_refuse=True,
    ),
    "update, exact: evidence": Operation(
        lambda A, x, s: N(A).update(design(x) / s, x[:4], None)[1],
        lambda a, x, _: log_normal(x[:4], design(x) @ a @ design(x).T)._replace(
            result=design(x) @ a @ design(x).T
        ),
        may_refuse=True,
    ),
    "reverse: gain": Operation(
        lambda A, x, s: N(A).reverse(design(x) / s, noise=noise_of(x[:4]))[0] / s[:, None],
        lambda a, x, _: regression(a, design(x), jnp.diag(1 + x[:4] ** 2), "gain"),
    ),
    "given: mean": Operation(
        lambda A, x, s: N(A).given(PART, (x * s)[PART]).mean / s[REST],
        lambda a, x, _: Answer(
            (gain_and_rest(a, jnp.eye(SIZE)[PART], 0)[0] @ x[PART])[None, REST],
            deviations(a)[REST],
            floor=1.0,
            result=a,
        ),
    ),
    "given: covariance": Operation(
        lambda A, x, s: without(s[REST], N(A).given(PART, (x * s)[PART]).cov),
        lambda a, x, _: covariance(inv(inv(a)[np.ix_(REST, REST)]))._replace(result=a),
    ),
    "log_prob, masked": Operation(
        lambda A, x, s: N(A).log_prob(hidden(x), observed=SEEN),
        lambda a, x, _: log_normal(x[PART], a[np.ix_(PART, PART)]),
        any_units=False,
    ),
    "variance of a map": Operation(
        lambda A, x, s: N(A).variance(mixing(x, 4) / s),
        lambda a, x, _: Answer(
            jnp.diag(mixing(x, 4) @ a @ mixing(x, 4).T)[None],
            (abs(mixing(x, 4)) @ deviations(a)) ** 2,
        ),
    ),
    "product: log_z": Operation(
        lambda A, x, s: tg.product(N(A), N(noise_of(x, s), x * s))[1],
        lambda a, x, logs: log_normal(x, a + jnp.diag(1 + x**2), logs),
    ),
    "natural: information": Operation(
        lambda A, x, s: N(A, x * s).natural()[0] * s,
        lambda a, x, _: Answer((inv(a) @ x)[None], 1 / deviations(a)),
    ),
}

OPERATIONS = (
    {
        "to_dense": Operation(lambda A, x, s: without(s, A), lambda a, x, _: covariance(a)),
        "product": Operation(
            lambda A, x, s: A @ (x / s) / s, lambda a, x, _: Answer((a @ x)[None], deviations(a))
        ),
        "solve": Operation(
            lambda A, x, s: tg.solve(A, x * s) * s,
            lambda a, x, _: Answer((inv(a) @ x)[None], 1 / deviations(a)),
        ),
        "quad": Operation(
            lambda A, x, s: tg.quad(A, x / s), lambda a, x, _: scalar(x @ a @ x, floor=0)
        ),
        "invquad": Operation(
            lambda A, x, s: tg.invquad(A, x * s), lambda a, x, _: scalar(x @ inv(a) @ x, floor=0)
        ),
        "logdet": Operation(
            lambda A, x, s: tg.logdet(A), lambda a, x, logs: scalar(logdet(a), 2 * logs)
        ),
        "cholesky": Operation(
            lambda A, x, s: tg.to_dense(tg.cholesky(A)) / s[:, None],
            lambda a, x, _: Answer(jnp.linalg.cholesky(a)[None], deviations(a)[:, None]),
        ),
        "unwhiten": Operation(
            lambda A, x, s: root_squared(A, s), lambda a, x, _: covariance(a), smooth_at_zero=False
        ),
        "whiten": Operation(
            lambda A, x, s: jnp.sum(tg.whiten(A, x * s) ** 2),
            lambda a, x, _: scalar(x @ inv(a) @ x, floor=0),
            smooth_at_zero=False,
        ),
        "log_prob": Operation(
            lambda A, x, s: N(A).log_prob(x * s),
            lambda a, x, logs: scalar(
                -x @ inv(a) @ x / 2, -logdet(a) / 2, -logs - SIZE * log(2 * pi) / 2
            ),
        ),
        "entropy": Operation(
            lambda A, x, s: N(A).entropy(),
            lambda a, x, logs: scalar(logdet(a) / 2, logs + SIZE * (1 + log(2 * pi)) / 2),
        ),
        "variance": Operation(
            lambda A, x, s: N(A).variance() / s / s,
            lambda a, x, _: Answer(jnp.diag(a)[None], deviations(a) ** 2),
        ),
        "inv": Operation(
            lambda A, x, s: without(1 / s, tg.inv(A)), lambda a, x, _: covariance(inv(a))
        ),
        "scale": Operation(
            lambda A, x, s: without(s, tg.scale(A, x[0] ** 2)),
            lambda a, x, _: covariance(x[0] ** 2 * a),
        ),
        "trace": Operation(
            lambda A, x, s: tg.trace(A),
            lambda a, x, _: scalar(jnp.trace(a), floor=0),
            any_units=False,
        ),
        "wasserstein2": Operation(
            lambda A, x, s: tg.wasserstein2(N(A), N(tg.Diagonal(1 + x**2))), bures, any_units=False
        ),
        "add": Operation(
            lambda A, x, s: without(s, tg.add(A, tg.Diagonal((x * s) ** 2))),
            lambda a, x, _: covariance(a + jnp.diag(x**2)),
        ),
        "marginal": Operation(
            lambda A, x, s: without(s[PART], N(A).marginal(PART).cov),
            lambda a, x, _: covariance(a[np.ix_(PART, PART)]),
        ),
        "affine": Operation(
            lambda A, x, s: tg.to_dense(N(A).affine(mixing(x, 2) / s[None]).cov),
            lambda a, x, _: covariance(mixing(x, 2) @ a @ mixing(x, 2).T),
        ),
        "affine, by a diagonal": Operation(
            lambda A, x, s: tg.to_dense(N(A).affine(tg.Diagonal(x / s)).cov),
            lambda a, x, _: covariance(a * jnp.outer(x, x)),
        ),
    }
    | ALGEBRA
    | {
        f"condition on {name}: {part}": conditioning(rows, part)
        for name, rows in {"few rows": 4, "many rows": 7, "coordinates": 0}.items()
        for part in ("mean", "covariance")
    }
)
