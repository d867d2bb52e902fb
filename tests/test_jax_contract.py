"""Every operation under explicit sharding, with a symbolic batch size, and under `debug_nans`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import tangents as tg
from tangents.optim import fisher_gradient
from tests.zoo import STRUCTURES, Maker, assert_close, twin

N, key = tg.MvNormal, jax.random.key(0)
H, x = np.array([[1.0, 2, 0, 1], [0, 1, 1, 0]]), np.array([1.0, -1, 2, 0.5])


def updated(A):
    q, evidence = N(0, A).update(H, x[:2], tg.Diagonal([1, 2]), observed=np.array([True, False]))
    return q.mean, q.variance(), evidence


def best_gaussian(A):
    q, bound = N(0, A).variational(None, lambda eta: eta - jnp.exp(eta))
    return q.mean, bound


OPERATIONS = {
    "linear": lambda A: (tg.solve(A, x), tg.logdet(A), tg.trace(A), tg.invquad(A, x), tg.diag(A)),
    "matrices": lambda A: [
        *map(tg.to_dense, (tg.inv(A), tg.cholesky(A), tg.add(A, A), tg.congruence(A, H))),
        tg.whiten(A, x),
    ],
    "spectral": lambda A: (
        tg.eigh(A)[0],
        tg.to_dense(tg.sqrtmh(A)),
        tg.wasserstein2(N(x, A), N(0, np.eye(4))),
    ),
    "density": lambda A: (
        N(0, A).log_prob(x),
        N(0, A).log_prob(x, observed=x > 0),
        tg.kl_divergence(N(x, A), N(0, tg.scale(A, 2))),
        tg.kl_divergence(N(x, tg.Diagonal(x * x)), N(0, A)),
    ),
    "sample": lambda A: (N(x, A).sample(key, 2).swapaxes(0, 1), N(x, A).entropy()),
    "update": updated,
    "transforms": lambda A: (
        N(x, A).affine(H, noise=tg.LowRank([[1], [1]])).variance(),
        N(x, A).affine(np.vstack([H, np.eye(4)])).variance(),
        N(x, A).given([2], [1]).mean,
        N(x, A).marginal([3, 1]).entropy(),
        N(x, A).reverse(H, noise=None)[0],
        N(x, A).condition(H, x[:2], None).mean,
    ),
    "others": lambda A: (
        tg.MvStudentT(3, x, A).sample(key),
        tg.MvStudentT(3, x, A).given([1], [2]).log_prob(x[:3]),
        tg.InverseWishart(6, A).log_prob(tg.InverseWishart(6, A).sample(key)),
        N(0, A).laplace(None, lambda eta: eta - jnp.exp(eta))[1],
    ),
    "conversions": lambda A: (
        *jax.tree.leaves(tg.project_tangent(A, tg.to_dense(A))),
        tg.to_dense(tg.constrained(tg.unconstrained(A))),
    ),
    "variational": best_gaussian,
    "divergences": lambda A: (
        tg.renyi_divergence(N(x, A), N(0, tg.scale(A, 2)), 1.01),
        N(x, A).expected(H, jnp.cos),
        *jax.tree.leaves(fisher_gradient(N(x, A), N(x, A)).cov),
    ),
}
TYPES = ["array", *STRUCTURES[1:], "inverse_banded", "inverse_sparse", "noisy_grid", "semidefinite"]
# Every operation on an array, and each other type with two of them.
CASES = [("array", name) for name in OPERATIONS]
CASES += [(name, [*OPERATIONS][(i + k) % 9]) for i, name in enumerate(TYPES[1:]) for k in (0, 3)]
CASES += [("low_rank", "divergences"), ("inverse_banded", "variational")]


def example(name, *batch):
    make = Maker(batch=batch)
    return jnp.asarray(make.spd(4)) if name == "array" else make(name, 4)


def with_gradient(operation):
    def total(A):
        results = OPERATIONS[operation](A)
        return sum(jnp.sum(jnp.sin(y)) for y in results), results

    return jax.grad(total, has_aux=True)


@pytest.mark.covering("array-linear")
@pytest.mark.parametrize(("name", "operation"), CASES)
def test_explicitly_sharded_batch(name, operation):
    A, work = example(name, 8), jax.jit(with_gradient(operation))
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(A, NamedSharding(mesh, PartitionSpec("batch")))
        compiled = work.lower(sharded).compile()
        found = compiled(sharded)
    assert_close(found, work(A), 1e-8)
    assert not re.findall("all-gather|all-to-all", compiled.as_text())


@pytest.mark.covering("array-density")
@pytest.mark.parametrize(("name", "operation"), CASES)
def test_export_with_a_symbolic_batch(name, operation):
    (size,), A = jax.export.symbolic_shape("members"), example(name, 3)
    leaves, structure = jax.tree.flatten(A)
    work = jax.jit(lambda *xs: jax.tree.leaves(with_gradient(operation)(structure.unflatten(xs))))
    shapes = [jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
    assert_close(jax.export.export(work)(*shapes).call(*leaves), work(*leaves), 1e-8)


@pytest.mark.covering("diagonal-sample")
@pytest.mark.parametrize(("name", "operation"), CASES)
def test_valid_input_makes_no_nan(name, operation):
    with jax.debug_nans(True), jax.disable_jit():
        found = with_gradient(operation)(example(name))
    assert all(np.isfinite(y).all() for y in jax.tree.leaves(found))


def test_shard_map_that_is_manual_in_one_axis_gathers_nothing():
    mesh = jax.make_mesh((2, 2), ("manual", "auto"), axis_types=(AxisType.Auto,) * 2)
    A, spec = Maker(batch=(8,)).spd(64), PartitionSpec("manual")

    def log_prob(A):
        return N(0, A).log_prob(jnp.ones(64))

    mapped = jax.shard_map(
        log_prob, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={"manual"}
    )
    sharded = jax.device_put(A, NamedSharding(mesh, PartitionSpec(("manual", "auto"))))
    compiled = jax.jit(mapped).lower(sharded).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(sharded), jax.jit(log_prob)(A))


def test_wasserstein_takes_any_batch_shape(optimised):
    p, q = (Maker(seed, batch=(2, 2, 3)).gaussian("dense", 2) for seed in (0, 1))
    flat = jax.tree.map(lambda x: x.reshape(12, *x.shape[3:]), (p, q))
    assert_close(tg.wasserstein2(p, q).ravel(), tg.wasserstein2(*flat))


@pytest.mark.covering("inverse_banded")
@pytest.mark.parametrize("name", ["low_rank", "inverse_banded", "inverse_sparse", "noisy_grid"])
def test_no_eager_operation_compiles_twice(name, caplog):
    A = example(name)

    def work():
        G = tg.to_dense(A)
        return tg.Cholesky.from_matrix(A), tg.project(A, G), tg.pushforward(A, A), N(0, A).entropy()

    work()
    with jax.log_compiles():
        work()
    assert "Compiling" not in caplog.text


@pytest.mark.covering("inverse_banded")
@pytest.mark.parametrize("name", ["low_rank", "inverse_banded", "inverse_sparse", "noisy_grid"])
def test_second_derivatives_through_a_scan(name):
    """JAX drops a plain custom rule from the body of a scan that it has differentiated once."""
    A, direction = example(name), jax.tree.map(lambda x: jnp.cos(x) / 8, example(name))

    def curvature(log_prob):
        def step(t, _):
            return log_prob(jax.tree.map(lambda a, b: a + jnp.sin(t) * b, A, direction)), None

        return jax.jit(jax.hessian(lambda t: jax.lax.scan(step, t, length=2)[0]))(0.0)

    dense = curvature(lambda A: jax.scipy.stats.multivariate_normal.logpdf(x, 0 * x, twin(A)))
    assert_close(curvature(lambda A: N(0, A).log_prob(x)), dense)


@pytest.mark.parametrize("kind", ["forward", "reverse", "both"])
def test_users_rule_serves_second_derivatives_through_a_scan(kind):
    """The rule passes derivatives straight through a function whose own derivative is zero."""
    if kind == "forward":
        rounded = tg.custom_jvp(lambda t: jnp.round(t))
        rounded.defjvp(lambda primals, tangents: (rounded(*primals), *tangents))
    else:
        rounded = tg.custom_vjp(lambda t: jnp.round(t), forward_mode=kind == "both")
        rounded.defvjp(lambda t: (rounded(t), None), lambda _, ct: (ct,))

    def fourth_power(t):
        return jax.lax.scan(lambda t, _: (rounded(t) ** 2, None), t, length=2)[0]

    assert jax.grad(jax.grad(fourth_power))(3.1) == 12 * 3**2


@pytest.mark.covering("banded")
@pytest.mark.parametrize("name", [*TYPES, "inverse_chain"])
def test_shard_map_with_a_matrix_that_the_devices_share(name):
    A, points = example(name), Maker(1).normal(8, 4)

    def total(A, points):
        return jnp.sum(N(0, A).log_prob(points)) + jnp.sum(tg.solve(A, points[..., None]) ** 2)

    manual = jax.shard_map(
        lambda A, points: jax.lax.psum(total(A, points), "batch"),
        mesh=jax.make_mesh((4,), ("batch",), axis_types=(AxisType.Auto,)),
        in_specs=(PartitionSpec(), PartitionSpec("batch")),
        out_specs=PartitionSpec(),
    )
    assert_close(*(jax.jit(jax.grad(f, (0, 1)))(A, points) for f in (manual, total)))
