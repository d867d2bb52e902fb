"""Each call of the algebra, for each covariance type, against dense formulas and their autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tests.zoo import COVARIANCES, Maker, assert_close, largest_array, twin

inv = jnp.linalg.inv
SEEN = np.array([True, False, True, False, False, False])
FIXED, REST = np.array([4, 1]), np.array([0, 2, 3, 5])


def N(mean, cov):
    return tg.MvNormal(mean, cov, validate=False)


def moments(p):
    return p.mean, twin(p.cov)


def log_normal(offset, cov):
    return -(offset @ inv(cov) @ offset + jnp.linalg.slogdet(2 * np.pi * cov)[1]) / 2


def bayes(mean, cov, H, y, noise):
    predicted = H @ cov @ H.T + noise
    gain = cov @ H.T @ inv(predicted)
    posterior = mean + gain @ (y - H @ mean), cov - gain @ H @ cov
    return posterior, log_normal(y - H @ mean, predicted)


def updated(result):
    return moments(result[0]), result[1]


def gaps(y):
    return jnp.where(SEEN[: len(y)], y, jnp.nan)


def reversed_densely(mean, cov, A, b, noise):
    gain = cov @ A.T @ inv(A @ cov @ A.T + noise)
    return gain, mean - gain @ (A @ mean + b), cov - gain @ A @ cov


def given_densely(mean, cov, fixed, rest, values):
    (mean, cov), _ = bayes(mean, cov, jnp.eye(6)[fixed], values, 0)
    return mean[rest], cov[np.ix_(rest, rest)]


# Each has ours, of (p, H, y, R, D), and the dense one, of (mean, cov, H, y, R, D) as arrays.
# H is 4 × 6, R is dense noise for it, D is diagonal noise of size 6, and y has length 6.
CALLS = {
    "affine": (
        lambda p, H, y, R, D: moments(p.affine(H, y[:4], noise=R)),
        lambda m, S, H, y, R, D: (H @ m + y[:4], H @ S @ H.T + R),
    ),
    "affine by a diagonal": (
        lambda p, H, y, R, D: moments(p.affine(tg.Diagonal(y.at[0].set(0)), noise=D)),
        lambda m, S, H, y, R, D: (
            y.at[0].set(0) * m,
            S * jnp.outer(y.at[0].set(0), y.at[0].set(0)) + D,
        ),
    ),
    "update": (
        lambda p, H, y, R, D: updated(p.update(H, gaps(y[:4]), R, observed=SEEN[:4])),
        lambda m, S, H, y, R, D: bayes(m, S, H[::2], y[:4:2], R[::2, ::2]),
    ),
    "update directly": (
        lambda p, H, y, R, D: updated(p.update(None, gaps(y), D, observed=SEEN)),
        lambda m, S, H, y, R, D: bayes(m, S, jnp.eye(6)[SEEN], y[SEEN], D[np.ix_(SEEN, SEEN)]),
    ),
    "update exactly": (
        lambda p, H, y, R, D: updated(p.update(H, gaps(y[:4]), None, observed=SEEN[:4])),
        lambda m, S, H, y, R, D: bayes(m, S, H[::2], y[:4:2], 0),
    ),
    "reverse": (
        lambda p, H, y, R, D: [*map(twin, p.reverse(H, y[:4], noise=R))],
        lambda m, S, H, y, R, D: [*reversed_densely(m, S, H, y[:4], R)],
    ),
    "given": (
        lambda p, H, y, R, D: moments(p.given(FIXED, y[:2])),
        lambda m, S, H, y, R, D: given_densely(m, S, FIXED, REST, y[:2]),
    ),
    "given a slice": (
        lambda p, H, y, R, D: moments(p.given(slice(4, None), y[:2])),
        lambda m, S, H, y, R, D: given_densely(m, S, np.arange(4, 6), np.arange(4), y[:2]),
    ),
    "log_prob": (
        lambda p, H, y, R, D: p.log_prob(gaps(y), observed=SEEN),
        lambda m, S, H, y, R, D: log_normal((y - m)[SEEN], S[np.ix_(SEEN, SEEN)]),
    ),
    "variance": (
        lambda p, H, y, R, D: p.variance(H),
        lambda m, S, H, y, R, D: jnp.diag(H @ S @ H.T),
    ),
    "product": (
        lambda p, H, y, R, D: updated(tg.product(N(y, D), p)),
        lambda m, S, H, y, R, D: bayes(m, S, jnp.eye(6), y, D),
    ),
}
TYPES = [
    *COVARIANCES,
    "ragged",
    "toeplitz",
    "noisy_grid",
    "semidefinite",
    "singular",
    "factor_only",
]


def with_gradient(function, *args):
    """The results, and the gradient of a fixed combination of them."""

    def run(*args):
        results, pullback = jax.vjp(function, *args)
        weights = jax.tree.map(
            lambda x: jnp.cos(jnp.arange(x.size * 1.0)).reshape(x.shape), results
        )
        return results, pullback(weights)

    return jax.jit(run)(*args)


def assert_agrees(ours, dense, p, *others):
    actual = with_gradient(ours, p, *others)
    expected = with_gradient(lambda p, *xs: dense(*moments(p), *map(twin, xs)), p, *others)
    assert_close(actual, expected, 1e-9)


@pytest.mark.covering(
    *map("{}-{}".format, CALLS, TYPES[::2]),
    "affine-cholesky",
    "update-singular",
)
@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("call", CALLS)
def test_call_matches_dense_algebra(call, name):
    make = Maker()
    p = make.gaussian(name, 6)
    assert_agrees(
        *CALLS[call], p, make.normal(4, 6), make.normal(6), make.dense(4), make.diagonal(6)
    )


@pytest.mark.covering("blocks-blocks", "factor_only-singular")
@pytest.mark.parametrize("state", ["cholesky", "singular", "diagonal", "blocks", "inverse_banded"])
@pytest.mark.parametrize(
    "name", ["blocks", "inverse_banded", "low_rank", "toeplitz", "singular", "factor_only"]
)
def test_noise_of_any_type(name, state):
    make = Maker()
    p, noise, y = make.gaussian(state, 6), make(name, 6), make.normal(6)
    seen = np.array([True, True, False, True, True, True]) if "inverse" in name else SEEN

    def ours(p, noise, y):
        masked = p.update(None, y, noise, observed=seen)
        return moments(p.affine(tg.Diagonal(y), noise=noise)), updated(masked)

    def dense(m, S, R, y):
        masked = bayes(m, S, jnp.eye(6)[seen], y[seen], R[np.ix_(seen, seen)])
        return (y * m, S * jnp.outer(y, y) + R), masked

    assert_agrees(ours, dense, p, noise, y)


@pytest.mark.covering("inverse_banded-*")
@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("inverse_banded", "inverse_banded", "Inverse(SymmetricBanded)"),
        ("inverse_low_rank", "inverse_low_rank", "Inverse(LowRankPlusDiagonal)"),
        ("blocks", "inverse_blocks", "BlockDiagonal(Inverse(PDMat))"),
        ("scaled", "scaled", "ScaledIdentity"),
        ("cholesky", "singular", "Semidefinite"),
        ("kronecker", "dense", "Cholesky"),
    ],
)
def test_product_of_two_structures(first, second, result):
    p, q = Maker(0).gaussian(first, 6), Maker(1).gaussian(second, 6)
    assert classes(jax.eval_shape(tg.product, p, q)[0].cov) == result
    assert_agrees(
        lambda p, y, Q: updated(tg.product(p, N(y, Q))),
        lambda m, S, y, Q: bayes(m, S, jnp.eye(6), y, Q),
        *(p, q.mean, q.cov),
    )


def classes(A):
    parts = ", ".join(map(classes, A.stored_parts))
    return type(A).__name__ + (f"({parts})" if parts else "")


def test_variances_of_structured_maps():
    make = Maker()
    maps = [
        tg.TriangularBanded(make.normal(2, 6)),
        make.diagonal(6),
        tg.Kronecker(make.normal(3, 2), make.normal(1, 3)),
        tg.BlockDiagonal([make.normal(1, 4), make.normal(3, 2)]),
    ]
    assert_agrees(
        lambda p, *maps: [p.variance(A) for A in maps],
        lambda m, S, *maps: [jnp.diag(A @ S @ A.T) for A in maps],
        make.gaussian("kronecker", 6),
        *maps,
    )


def test_known_answers():
    p = tg.MvNormal(0, [[2, 0.6], [0.6, 1]])
    assert_close(moments(p.given([0], [1])), (np.array([0.3]), np.array([[0.82]])))
    noise = tg.ScaledIdentity(0.5, 2)
    posterior, evidence = p.update(np.eye(2), [1, np.nan], noise, observed=[True, False])
    assert_close((posterior.mean, evidence), (np.array([0.8, 0.24]), -1.5770839), 1e-7)


@pytest.mark.parametrize("name", ["cholesky", "diagonal", "inverse_banded"])
def test_natural_parameters_round_trip(name):
    p = Maker(batch=(2,)).gaussian(name, 4)
    information, precision = jax.jit(tg.MvNormal.natural)(p)
    dense = inv(jax.vmap(twin)(p.cov))
    assert_close((information, tg.to_dense(precision)), (jnp.matvec(dense, p.mean), dense))
    back = jax.jit(tg.MvNormal.from_natural)(information, precision)
    assert jax.tree.structure(back) == jax.tree.structure(p)
    assert_close(back, p)


def test_natural_parameters_from_lists():
    p = tg.MvNormal.from_natural([3, 3], [[2, 1], [1, 2]])
    assert_close((p.mean, p.natural()[1].matrix), (np.ones(2), np.array([[2, 1], [1, 2]])))
    with pytest.raises(tg.NotPositiveDefiniteError):
        tg.MvNormal.from_natural([3, 3], [[1, 2], [2, 1]])


def test_batches_broadcast_and_share_a_covariance():
    make = Maker()
    p, H, R = make.gaussian("cholesky", 3), make.normal(2, 3), make.diagonal(2)
    y, seen = make.normal(5, 1, 2), np.array([[True, False], [True, True], [False, False]])
    posterior, evidence = jax.jit(lambda y, seen: p.update(H, y, R, observed=seen))(y, seen)
    assert (evidence.shape, posterior.cov.factor.shape) == ((5, 3), (1, 3, 3, 3))
    expected = bayes(*moments(p), H[:1], y[4, 0, :1], twin(R)[:1, :1])
    assert_close((moments(posterior[4, 0]), evidence[4, 0]), expected)
    assert not np.any(evidence[:, 2])
    assert_close(moments(posterior[1, 2]), moments(p), 1e-15)
    assert p.given([0], y[..., :1]).cov.factor.shape == (1, 1, 2, 2)


@pytest.mark.parametrize(
    "index",
    [0, -1, (1, 2), (..., 1), (slice(None), None), [1, 1, 0], np.array([True, False]), ([0, 1], 2)],
    ids=str,
)
def test_indexing_is_numpys(index):
    blocks = Maker(batch=(1, 3)).blocks(4)
    p = N(Maker().normal(2, 1, 4), tg.Kronecker(blocks, tg.Diagonal([2.0])))
    at = (*(index if isinstance(index, tuple) else (index,)), slice(None))
    assert_close(p[index].variance(), np.asarray(p.variance())[at])
    assert_close(tg.broadcast(p[index]).mean, np.broadcast_to(p.mean, (2, 3, 4))[at])
    assert p[index].cov.b.diag.size == 1


def test_traced_index_and_broadcast():
    p = N(np.arange(6.0).reshape(3, 2), Maker().toeplitz(2))
    member = jax.jit(lambda i: p[i].mean)
    assert_close(member(-1), [4, 5])
    assert np.isnan(member(3)).all()
    assert_close(jax.lax.map(lambda q: q.log_prob([0, 1]), tg.broadcast(p)), p.log_prob([0, 1]))


def structured(name, n):
    shapes = {"diagonal": [(n,)], "banded": [(3, n)], "low_rank": [(n, 2), (n,)], "thin": [(n, 2)]}
    fields = [jnp.ones(shape) for shape in shapes[name.removeprefix("inverse_")]]
    kinds = {"diagonal": tg.Diagonal, "banded": tg.SymmetricBanded, "thin": tg.LowRank}
    A = kinds.get(name.removeprefix("inverse_"), tg.LowRankPlusDiagonal)(*fields)
    return N(jnp.zeros(n), tg.Inverse(A) if name.startswith("inverse_") else A)


@pytest.mark.covering("diagonal", "inverse_banded")
@pytest.mark.parametrize(
    "name", ["diagonal", "low_rank", "thin", "inverse_banded", "inverse_low_rank"]
)
def test_structure_is_kept_at_a_million_dimensions(name):
    n = 10**6
    p = jax.eval_shape(lambda: structured(name, n))

    def everything(p, y, seen):
        noise = tg.Diagonal(1 + y * y)
        posterior, evidence = p.update(None, y, noise, observed=seen)
        both, log_z = tg.product(N(y, noise), p)
        rest = p.given(jnp.array([7, 3]), y[:2])
        assert {classes(q.cov) for q in (posterior, both, rest)} == {classes(p.cov)}
        spread = p.variance(jnp.stack([y, y])).sum() + p.variance(noise).sum()
        means = sum(q.mean.sum() for q in (posterior, both, rest))
        return p.log_prob(y, observed=seen) + evidence + log_z + spread + means

    shapes = p, p.mean, jax.ShapeDtypeStruct((n,), bool)
    assert largest_array(jax.value_and_grad(everything), *shapes) <= 12 * n


p2 = tg.MvNormal(np.zeros((3, 2)), np.eye(2))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: p2.log_prob([1, 2], observed=[1, 0]), "observed must be a boolean"),
        (lambda: p2.log_prob([1, 2], observed=True), "observed must be a boolean"),
        (lambda: p2.update(None, [1, 2], None, observed=[True] * 3), r"observed.*\(\.\.\., 2\)"),
        (lambda: p2.update(None, [1, 2], None, observed=[[True] * 2] * 2), "Batch shapes"),
        (lambda: p2.update(None, [1, 2, 3], None), "y must have shape"),
        (lambda: p2.update(None, [1j, 2], None), "y is complex"),
        (lambda: p2.update(None, [1, 2], 0.1), "ScaledIdentity"),
        (lambda: p2.affine(np.eye(2), noise=np.eye(3)), "noise must be 2 × 2"),
        (lambda: p2.affine(np.eye(2), noise=tg.Diagonal([1, -1])), "The noise"),
        (lambda: p2.reverse(np.eye(2), noise=[[1, 0], [0, 0]]), "Semidefinite"),
        (lambda: tg.MvNormal(0, np.eye(3)).given([0, -3], [1, 1]), "distinct indices"),
        (lambda: p2.given([2], [1]), "indices below 2"),
        (lambda: p2.given([0.0], [1]), "as indices"),
        (lambda: p2.given([0, 1], [1, 1]), "none is left"),
        (lambda: p2.given([0], [1, 1]), "values must have shape"),
        (lambda: p2.variance(np.eye(3)), "A must be real"),
        (lambda: p2[3], "index 3"),
        (lambda: p2[0, 0], "marginal"),
        (lambda: p2[0.5], "index 0.5"),
        (lambda: tg.product(p2, tg.MvNormal(0, np.eye(3))), "size 2"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(tg.TangentError, match=words):
        call()


def test_traced_faults_give_nan():
    p = Maker().gaussian("diagonal", 4)
    assert np.isnan(jax.jit(lambda i: p.given(i, [1, 1]).mean)(jnp.array([2, 2]))).all()
    assert np.isnan(p.update(None, [1, np.nan, 1, 1], p.cov)[1])

    def results(d):
        bad = tg.Diagonal(d)
        seen = jnp.array([False, True, True, True])
        return [
            N(0, bad).log_prob(p.mean, observed=seen),
            N(0, bad).given([0], [1]).mean,
            N(0, bad).variance(jnp.ones((1, 4))),
            p.affine(tg.ScaledIdentity(9, 4), noise=bad).variance(),
            p.reverse(jnp.eye(4), noise=bad)[0],
            tg.product(p, N(0, bad))[1],
        ]

    assert all(np.isnan(x).all() for x in jax.jit(results)(jnp.array([-0.01, 1, 1, 1])))
