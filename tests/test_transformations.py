"""Searches under `shard_map` and explicit meshes, local float64, and exported programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import tangents as tg
from tangents.processes import Matern
from tests.zoo import assert_close, band_of

pytestmark = pytest.mark.usefixtures("single_precision")
N, SPLIT = tg.MvNormal, PartitionSpec("batch")
DATA = np.float32([[1, 0, 2], [3, 1, 0]])
CALLS = {
    "laplace": lambda y: N(0, jnp.eye(3)).laplace(None, lambda eta: -((y - eta) ** 2) / 2)[1],
    "counts": lambda y: N(0, jnp.eye(3)).laplace(None, lambda eta: y * eta - jnp.exp(eta))[1],
    "variational": lambda y: N(0, jnp.eye(3)).variational(None, lambda x: -((y - x) ** 2) / 2)[1],
    "expected": lambda y: N(0, jnp.eye(3)).expected(None, lambda eta: -((y - eta) ** 2) / 2).sum(),
}


@pytest.fixture
def mesh():
    with jax.set_mesh(
        jax.make_mesh((2,), ("batch",), (AxisType.Explicit,), devices=jax.devices()[:2])
    ):
        yield


def exact(name, y):
    """The value and its gradient."""
    y = y.astype(float)
    if name == "expected":
        return -np.sum(y**2 + 1, axis=-1) / 2, -y
    if name != "counts":
        return -np.sum(y**2 / 4 + np.log(2) / 2, axis=-1), -y / 2
    x = 0 * y
    for _ in range(30):
        x += (y - x - np.exp(x)) / (1 + np.exp(x))
    value = np.sum(y * x - np.exp(x) - x**2 / 2 - np.log1p(np.exp(x)) / 2, axis=-1)
    return value, x - np.exp(x) / (1 + np.exp(x)) ** 2 / 2


@pytest.mark.covering("counts", "expected")
@pytest.mark.parametrize("name", CALLS)
def test_each_device_sees_its_own_data(name, mesh):
    def own(y):
        return jax.tree.map(lambda x: x[None], jax.value_and_grad(CALLS[name])(y[0]))

    run = jax.jit(jax.shard_map(own, in_specs=SPLIT, out_specs=SPLIT))
    assert_close(run(jax.device_put(DATA, SPLIT)), exact(name, DATA), 1e-4)


def test_shared_parameter_of_terms_that_need_different_rules(mesh):
    def own(slope, variances):
        return N(1, tg.Diagonal(variances)).expected(None, lambda x: jnp.sin(slope * x)).sum()[None]

    variances = np.float32([0.1, 900])
    total = jax.shard_map(own, in_specs=(PartitionSpec(), SPLIT), out_specs=SPLIT)
    found = jax.jit(jax.grad(lambda *x: total(*x).sum()))(0.3, jax.device_put(variances, SPLIT))
    slopes = (np.cos(0.3) - 0.3 * variances * np.sin(0.3)) * np.exp(-0.045 * variances)
    assert_close(found, slopes.sum(), 1e-3)


@pytest.mark.covering("laplace", "expected")
@pytest.mark.parametrize("name", CALLS)
def test_explicit_axes_with_data_in_a_closure(name, mesh):
    run = jax.value_and_grad(CALLS[name])
    assert_close(jax.jit(run)(jax.device_put(DATA[0], PartitionSpec())), exact(name, DATA[0]), 1e-4)
    assert_close(jax.jit(jax.vmap(run))(jax.device_put(DATA, SPLIT)), exact(name, DATA), 1e-4)


def test_vmap_over_large_sharded_factors(mesh):
    n = 4096
    factors = np.random.default_rng(0).normal(size=(2, n, 3)).astype("float32")
    run = jax.vmap(lambda U: tg.logdet(tg.LowRankPlusDiagonal(U, jnp.ones(n))))
    expected = np.linalg.slogdet(np.eye(3) + factors.mT.astype(float) @ factors)[1]
    assert_close(jax.jit(run)(jax.device_put(factors, SPLIT)), expected, 1e-4)


CHAIN = 3 * np.eye(30) - np.eye(30, k=1) - np.eye(30, k=-1)
# JAX remembers the dtype that it gave a NumPy constant, so each trace takes its own copy.
WIDENED = {
    "dense": lambda x: tg.kl_divergence(N(0, x * CHAIN.copy()), N(0, jnp.eye(30))),
    "low rank": lambda x: N(0, tg.LowRankPlusDiagonal(x * CHAIN[:, :2], jnp.ones(30))).entropy(),
    "band": lambda x: N(0, band_of(x * CHAIN.copy())).log_prob(jnp.ones(30)),
    "sparse": lambda x: N(0, x * tg.SparseSymmetric.from_matrix(CHAIN)).log_prob(jnp.ones(30)),
    "series": lambda x: N(0, Matern(1.5, x, 1).covariance(range(5))).log_prob(jnp.ones(5)),
}


@pytest.mark.parametrize("name", WIDENED)
def test_float64_inside_jit(name):
    run = jax.value_and_grad(WIDENED[name])

    @jax.jit
    def widened(x):
        with jax.enable_x64(True):
            return [y.astype("float32") for y in run(x.astype("float64"))]

    assert_close(tuple(widened(2.0)), jax.jit(run)(2.0), 1e-4)


def test_export_that_holds_our_types_can_be_stored():
    p = N(0, tg.Cholesky([[1, 0], [1, 2]]))
    stored = jax.export.export(jax.jit(lambda p: p.affine(2 * jnp.eye(2))))(p).serialize()
    assert_close(jax.export.deserialize(stored).call(p).variance(), [4, 20], 1e-6)
