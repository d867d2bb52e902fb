"""Long bands in float32 against dense float64, at a size that takes many rounds of reduction.

They are powers of 1 − a z, as smooth priors and autoregressions have. Their solutions grow before
they decay, which is what defeats a product of transfer matrices.
"""

from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np

import tangents as tg
from tests.adversarial.measure import (
    WORST_CONDITION,
    U,
    condition_number,
    flat,
    generators,
    in_dtype,
    norm,
    worst_of,
)

SIZE, WIDTH = 300, 4
inv = jnp.linalg.inv

# The last of each is the dense twin of the first. Both are given a vector too.
OPERATIONS = {
    "triangular solve": (tg.solve, jnp.linalg.solve),
    "transposed solve": (lambda A, x: tg.solve(A.mT, x), lambda a, x: jnp.linalg.solve(a.T, x)),
    "definite solve": (
        lambda A, x: tg.inv(tg.MvNormal(0, A).cov) @ x,
        lambda a, x: jnp.linalg.solve(a, x),
    ),
    "plain solve": (tg.solve, jnp.linalg.solve),
    "plain inverse's diagonal": (lambda A, x: tg.diag(tg.inv(A)), lambda a, x: jnp.diag(inv(a))),
    "whiten": (tg.whiten, lambda a, x: jnp.linalg.solve(jnp.linalg.cholesky(a), x)),
    "variance": (
        lambda A, x: tg.MvNormal.from_precision(0, A).variance(),
        lambda a, x: jnp.diag(inv(a)),
    ),
    "log_prob": (
        lambda A, x: tg.MvNormal(0, A).log_prob(x)[None],
        lambda a, x: -(x @ inv(a) @ x + jnp.linalg.slogdet(2 * np.pi * a)[1])[None] / 2,
    ),
}


def errors(operation, draws):
    is_triangular = operation in ("triangular solve", "transposed solve")
    ours, dense = OPERATIONS[operation]

    def twin(bands):
        lower = sum(jnp.diag(band[: SIZE - k], -k) for k, band in enumerate(bands))
        return lower if is_triangular else lower + jnp.tril(lower, -1).T

    def with_gradient(function, build):
        def run(bands, x, cotangent):
            value, pullback = jax.vjp(lambda bands: function(build(bands), x), bands)
            return value, pullback(cotangent[: len(value)])[0]

        return jax.jit(run)

    run = with_gradient(ours, tg.TriangularBanded if is_triangular else tg.SymmetricBanded)
    oracle = with_gradient(dense, twin)

    def one(rng):
        degree = rng.integers(1, WIDTH + 1)
        row = np.pad(np.poly([rng.uniform(0.5, 0.95)] * degree), (0, WIDTH - degree))
        if not is_triangular:
            row = np.correlate(row, row, "full")[WIDTH:]
            row[0] *= 1 + 10.0 ** rng.integers(-4, -1)
        x = np.cos(np.arange(SIZE) / 20) + rng.choice([0, 1]) * rng.normal(size=SIZE)
        arrays = in_dtype("float32", (np.outer(row, np.ones(SIZE)), x, rng.normal(size=SIZE)))
        kappa = condition_number(np.asarray(twin(arrays[0]), float))
        if kappa > WORST_CONDITION:
            return one(rng)
        pairs = zip(run(*arrays), oracle(*in_dtype(float, arrays)), strict=True)
        return [norm(flat(a) - flat(b)) / norm(flat(b)) / kappa / U for a, b in pairs]

    return worst_of(map(one, islice(generators(operation), draws)))


ROWS = {f"band of {SIZE} rows: {name}": partial(errors, name) for name in OPERATIONS}
