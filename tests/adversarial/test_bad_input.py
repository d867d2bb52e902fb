"""Whatever is refused when concrete is NaN under `jit`, `grad` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tangents.processes import Matern

pytestmark = pytest.mark.usefixtures("single_precision")
N, key = tg.MvNormal, jax.random.key(0)
K, LINE = np.array([[1, 0.9], [0.9, 1]]), np.array([[1.0, 1], [1, 1]])
L, ONES, INDEFINITE = np.linalg.cholesky(K), np.ones(2), np.array([[1.0, 2], [2, 1]])
STEPS = np.array([[1.0, -1], [-1, 1]])

USES = {
    "log_prob": lambda p: p.log_prob(ONES),
    "entropy": lambda p: p.entropy(),
    "kl from": lambda p: tg.kl_divergence(p, N(0, K)),
    "kl to": lambda p: tg.kl_divergence(N(0, K), p),
    "sample": lambda p: p.sample(key).sum(),
    "variance": lambda p: p.variance().sum(),
    "update": lambda p: p.update(None, ONES, tg.ScaledIdentity(9, 2))[1],
    "affine": lambda p: p.affine([[1, 0]]).log_prob([1]),
    "marginal": lambda p: p.marginal([0]).log_prob([1]),
}
# Each is a way to make a Gaussian, a good array for it, and a bad one.
COVARIANCES = {
    "an upper factor": (lambda a: N(0, tg.Cholesky(a)), L, L.T),
    "a factor for a covariance": (lambda a: N(0, a), K, L),
    "a factor for a PDMat": (lambda a: N(0, tg.PDMat(a)), K, L),
    "an indefinite Semidefinite": (lambda a: N(0, tg.Semidefinite(a)), K, INDEFINITE),
    "a factor for a precision": (lambda a: N.from_precision(0, a), K, L),
    "a factor inside a product": (lambda a: N(0, tg.Kronecker([[2]], a)), K, L),
    "an indefinite array": (lambda a: N(0, a), K, INDEFINITE),
    "a negative variance": (lambda a: N(0, tg.Diagonal(a)), ONES, np.array([1.0, -1])),
}
CALLS = {
    f"{use} of {name}": (lambda a, make=make, use=use: USES[use](make(a)), good, bad)
    for name, (make, good, bad) in COVARIANCES.items()
    for use in USES
} | {
    "a singular covariance": (lambda a: N(0, a).log_prob(ONES), K, LINE),
    "a singular Semidefinite": (lambda a: N(0, tg.Semidefinite(a)).entropy(), K, LINE),
    "a map that loses rank": (lambda a: N(0, K).affine(a).entropy(), K, LINE * [1, 0.3]),
    "a precision scaled by zero": (
        lambda a: N.from_precision(0, K).affine(tg.Diagonal(a)).entropy(),
        ONES,
        np.array([1.0, 0]),
    ),
    "a factor for noise": (lambda a: N(0, K).update(None, ONES, a)[1], K, L),
    "a factor for added noise": (lambda a: N(0, K).affine(K, noise=a).entropy(), K, L),
    "a factor for a state's noise": (
        lambda a: tg.StateSpace(N(0, K), K, a, K, K).log_prob(K),
        K,
        L,
    ),
    "a factor for a scale": (lambda a: tg.MvStudentT(3, 0, a).log_prob(ONES), K, L),
    "a factor for a Wishart": (lambda a: tg.Wishart(3, a).log_prob(K), K, L),
    "a negative multiple": (lambda s: tg.trace(tg.scale(tg.Diagonal(ONES), s)), 1.0, -1.0),
    "a negative term": (
        lambda s: tg.logdet(tg.add(tg.PDMat(K), tg.ScaledIdentity(s, 2))),
        1.0,
        -0.5,
    ),
    "redundant exact rows": (lambda a: N(0, K).update(a, ONES, None)[1], K, LINE),
    "redundant restrictions": (
        lambda a: N(0, np.eye(3)).restrict(jnp.pad(a, [(0, 0), (0, 1)])).entropy(),
        K,
        LINE,
    ),
    "a wrong null space": (
        lambda a: N.from_precision(0, tg.Intrinsic(STEPS, a)).log_prob(ONES),
        ONES,
        np.array([1.0, 2]),
    ),
    "a direction left flat": (lambda a: N(0, tg.Flat(2)).update(a, ONES, K)[1], K, LINE),
    "coupled terms": (
        lambda s: N(0, K).laplace(None, lambda eta: -((eta + s * eta[::-1]) ** 2))[1],
        0.0,
        0.5,
    ),
    "a negative order": (lambda s: tg.renyi_divergence(N(0, K), N(1, K), s), 0.5, -1.0),
    "too few degrees": (lambda s: tg.Wishart(s, K).log_prob(K), 3.0, 0.5),
    "unsorted times": (
        lambda t: N(0, Matern(0.5, 1, 1).covariance(t)).log_prob(ONES),
        np.array([0.0, 1]),
        np.array([1.0, 0]),
    ),
    "a negative length": (
        lambda s: N(0, Matern(0.5, 1, s).covariance([0, 1])).log_prob(ONES),
        1.0,
        -1.0,
    ),
    "an unstable transition": (lambda s: tg.trace(tg.stationary(s * K, K)), 0.3, 1.0),
}


@pytest.mark.covering("log_prob of *", "* of an upper factor", "a *", "[rcu]?[dus]*")
@pytest.mark.parametrize("name", CALLS)
def test_bad_input_is_refused_or_is_not_a_number(name):
    call, good, bad = CALLS[name]
    with pytest.raises(tg.TangentError):
        call(jnp.asarray(bad))
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(call)))(jnp.array([good, bad]))
    assert np.isfinite(values[0]) and np.isfinite(gradients[0]).all()
    assert np.isnan(values[1])
    assert np.isnan(gradients[1]).any()


def test_only_validate_turns_the_check_of_symmetry_off():
    found = jax.jit(lambda a: N(0, a, validate=False).log_prob(ONES))(L)
    assert found == pytest.approx(N(0, (L + L.T) / 2).log_prob(ONES))
