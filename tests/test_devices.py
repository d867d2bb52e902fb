"""Lowering for accelerators, sharding, several processes, and the CPU's deadlock."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import tangents as tg
from tests.zoo import STRUCTURES, Maker, assert_close, graph

# JAX lowers `eig` for CUDA, but does not promise that a saved copy of that call stays loadable.
EIG = [jax.export.DisabledSafetyCheck.custom_call("cuhybrid_eig_real")]
GATHERS_FOR_EIGH = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 1), reason="the guard against a deadlock loops over the batch"
)
PROGRAMS = Path(__file__).parent / "programs"


def gaussian_work(p, q):
    own = p.log_prob(q.sample(jax.random.key(0))) + p.entropy()
    return jnp.sum(tg.kl_divergence(p, q) + own)


def matrix_work(A, x):
    results = [
        tg.solve(A, x),
        tg.logdet(A),
        tg.trace(A),
        tg.quad(A, x),
        tg.invquad(A, x),
        tg.vdot(x, x),
    ]
    results += [*tg.eigh(A), tg.sqrtmh(A), tg.logmh(A), tg.to_dense(tg.cholesky(A))]
    p = tg.MvNormal(x, A)
    results.append(tg.wasserstein2(p, p.condition(A, x, A)))
    return sum(map(jnp.sum, results))


def assert_lowers(f, args, platforms):
    def both_modes(args):
        return jax.grad(lambda args: f(*args))(args), jax.jvp(f, args, args)

    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(both_modes(structure.unflatten(leaves))))
    for platform in platforms:
        text = jax.export.export(flat, platforms=[platform], disabled_checks=EIG)(
            *leaves
        ).mlir_module()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
        assert not re.search("@lapack|custom_call @\\w*callback", text)
    return products


@pytest.mark.covering("dense", "scaled", "blocks")
@pytest.mark.parametrize("name", [*STRUCTURES, "inverse_banded", "noisy_grid", "sparse"])
def test_gaussians_lower_for_accelerators(name):
    make = Maker(0, "float32")
    other = "banded" if name == "inverse_banded" else name
    assert_lowers(gaussian_work, (make.gaussian(name, 6), make.gaussian(other, 6)), ["cuda", "tpu"])


@pytest.mark.whole
def test_sparse_models_lower_for_accelerators():
    def work(A, y):
        p = tg.MvNormal.from_precision(0, A)
        q, evidence = p.laplace(A, lambda eta: y * eta - jnp.exp(eta))
        return evidence + jnp.sum(q.variance() + p.sample(jax.random.key(0)))

    assert assert_lowers(
        work, (graph("grid", 36, "float32"), np.ones(36, "float32")), ["cuda", "tpu"]
    )


def test_rules_lower_for_accelerators():
    make = Maker(0, "float32")
    args = make.spd(6), make.normal(6)
    with jax.enable_x64(False):
        assert assert_lowers(matrix_work, args, ["cuda", "tpu"])
        assert assert_lowers(lambda A: sum(jnp.abs(x).sum() for x in tg.eig(A)), args[:1], ["cuda"])


def test_compiled_kernels_serve_one_cpu_alone():
    p = Maker(0, "float32", (8,)).gaussian("dense", 6)
    gradient = jax.jit(jax.grad(total, (0, 1)))
    texts = {
        platform: gradient.trace(p, p).lower(lowering_platforms=(platform,)).as_text()
        for platform in ("cpu", "cuda", "tpu")
    }
    texts["mesh"] = gradient.lower(*shard((p, p), mesh(), 8)).as_text()
    texts["export"] = jax.export.export(gradient, platforms=["cpu"])(p, p).mlir_module()
    assert [name for name, text in texts.items() if "@tangents_kernel" in text] == ["cpu"]
    assert "stablehlo.while" not in texts["cuda"]


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("devices",), axis_types=(kind,))


def shard(tree, mesh, size):
    """Each leaf sharded along its axis of this size, if it has one."""

    def put(x):
        spec = PartitionSpec(*("devices" if n == size else None for n in x.shape))
        return jax.device_put(x, NamedSharding(mesh, spec))

    return jax.tree.map(put, tree)


def total(p, q):
    return jnp.sum(tg.kl_divergence(p, q) + q.log_prob(p.mean))


def assert_stays_sharded(f, sharded, args, reference=total):
    expected = jax.jit(jax.value_and_grad(reference, (0, 1)))(*args)
    compiled = jax.jit(jax.value_and_grad(f, (0, 1))).lower(*sharded).compile()
    assert not re.findall(r"all-gather|all-to-all", compiled.as_text())
    actual = compiled(*sharded)
    assert_close(actual, expected)
    tg.check_tangent(sharded, actual[1])


@pytest.mark.covering("dense-dense-False-*")
@pytest.mark.parametrize(
    ("first", "second", "shared", "n", "members"),
    [
        ("dense", "dense", False, 6, 8),
        ("dense", "dense", True, 18, 48),
        ("dense", "dense", True, 40, 32),
        ("cholesky", "dense", True, 6, 8),
        ("low_rank", "low_rank", False, 6, 8),
        ("diagonal", "cholesky", True, 6, 8),
        ("blocks", "banded", False, 6, 8),
        ("inverse_sparse", "diagonal", False, 6, 8),
        pytest.param("kronecker", "noisy_grid", False, 6, 8, marks=GATHERS_FOR_EIGH),
    ],
)
def test_sharded_batch_stays_sharded(first, second, shared, n, members):
    args = (
        Maker(0, batch=(members,)).gaussian(first, n),
        Maker(1, batch=() if shared else (members,)).gaussian(second, n),
    )
    sharded = shard(args, mesh(), members)
    assert_stays_sharded(total, sharded, args)
    specs = jax.tree.map(lambda x: x.sharding.spec, sharded)
    manual = jax.shard_map(
        lambda p, q: jax.lax.psum(total(p, q), "devices"),
        mesh=mesh(),
        in_specs=specs,
        out_specs=PartitionSpec(),
    )
    assert_stays_sharded(manual, sharded, args)


def algebra_work(p, q):
    H, seen = jnp.ones((2, 3), p.mean.dtype).at[0, 0].set(2), q.mean > 0
    posterior, evidence = p.update(None, q.mean, q.cov, observed=seen)
    gain, _, _ = posterior.affine(jnp.eye(3, dtype=H.dtype), noise=q.cov).reverse(
        H, noise=tg.matmul(H, H.T)
    )
    return jnp.sum(evidence + p.given([0], [1]).mean[..., 0] + gain[..., 0, 0])


@pytest.mark.covering("semidefinite")
@pytest.mark.parametrize("name", ["cholesky", "semidefinite"])
def test_algebra_lowers_for_accelerators(name):
    make = Maker(0, "float32")
    assert_lowers(
        algebra_work, (make.gaussian(name, 3), make.gaussian("diagonal", 3)), ["cuda", "tpu"]
    )


@pytest.mark.whole
@pytest.mark.parametrize("name", ["cholesky", "semidefinite"])
def test_algebra_stays_sharded(name):
    args = Maker(0, batch=(8,)).gaussian(name, 3), Maker(1, batch=(8,)).gaussian("diagonal", 3)
    sharded = shard(args, mesh(), 8)
    assert_stays_sharded(algebra_work, sharded, args, algebra_work)
    manual = jax.shard_map(
        lambda p, q: jax.lax.psum(algebra_work(p, q), "devices"),
        mesh=mesh(),
        in_specs=jax.tree.map(lambda x: x.sharding.spec, sharded),
        out_specs=PartitionSpec(),
    )
    assert_stays_sharded(manual, sharded, args, algebra_work)


@pytest.mark.covering("diagonal-*")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["diagonal", "low_rank"])
def test_long_axis_stays_sharded(name, kind):
    args = Maker(0).gaussian(name, 64), Maker(1).gaussian(name, 64)
    assert_stays_sharded(total, shard(args, mesh(kind), 64), args)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_variances_of_sharded_rows_of_a_kronecker_product_stay_sharded(kind):
    make = Maker()
    args = (make.spd(2), make.spd(3)), make.normal(8, 6)

    def ours(factors, A):
        return tg.MvNormal(0, tg.Kronecker(*factors)).variance(A).sum()

    def dense(factors, A):
        return jnp.trace(A @ jnp.kron(*((x + x.T) / 2 for x in factors)) @ A.T)

    assert_stays_sharded(ours, shard(args, mesh(kind), 8), args, dense)


@pytest.mark.whole
@pytest.mark.parametrize(("n", "members", "shared"), [(6, 8, False), (6, 8, True), (18, 12, True)])
def test_explicitly_sharded_batch_stays_sharded(n, members, shared):
    args = (
        Maker(0, batch=(members,)).gaussian("dense", n),
        Maker(1, batch=() if shared else (members,)).gaussian("dense", n),
    )
    with jax.set_mesh(mesh(AxisType.Explicit)):
        assert_stays_sharded(total, shard(args, mesh(AxisType.Explicit), members), args)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize(("n", "columns"), [(16, 1), (16, 8), (70, 8)])
def test_triangular_solve_is_as_accurate_on_a_mesh(n, columns, lower):
    t = np.linspace(0, 1, n)
    factor = np.linalg.cholesky(np.exp(-((t[:, None] - t[None]) ** 2)) + 1e-6 * np.eye(n))
    a, b = np.float32(factor if lower else factor.T), np.ones((n, columns), "float32")
    exact = np.linalg.solve(a.astype(float), b)
    solve = jax.jit(lambda a, b: tg.solve(tg.Triangular(a, lower), b))
    alone = np.linalg.norm(np.asarray(solve(a, b)) - exact)
    for size in (None, 8):  # replicated, then with any columns sharded
        compiled = solve.lower(*(args := shard((a, b), mesh(), size))).compile()
        assert "all-gather" not in compiled.as_text()
        assert np.linalg.norm(np.asarray(compiled(*args)) - exact) <= 4 * alone


def start(program, *args):
    environment = {k: v for k, v in os.environ.items() if k != "XLA_FLAGS"}
    command = [sys.executable, PROGRAMS / program, *map(str, args)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return outputs


def test_two_processes_match_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    outputs = finish(*(start("two_hosts.py", f"127.0.0.1:{port}", rank) for rank in (0, 1)))
    assert all("matches" in output for output in outputs)


@pytest.mark.covering("few-*")
@pytest.mark.parametrize("methods", ["native", "portable"])
@pytest.mark.parametrize("work", ["kl", "few", "mapped", "one_sided", "spectral"])
def test_independent_batches_do_not_deadlock(work, methods):
    assert "finished" in finish(start("two_batches.py", work, methods))[0]
