"""The compiled kernels in a whole program: threads, caches, exports, and doing without them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import tangents as tg
from tangents.kernels.xla import native
from tangents.matrices.sparse import patterns
from tests.adversarial.platforms import forget_methods
from tests.zoo import Maker, assert_close, graph


def work(scale, dense, sparse, bands, y):
    """A kernel of each family."""
    prior = tg.MvNormal(0, dense)
    model = tg.StateSpace(tg.MvNormal(0, tg.Flat(1)), [[1]], scale[None, None], [[1]], [[1]])
    fields = [tg.MvNormal.from_precision(0, A * scale) for A in (sparse, bands)]
    of_fields = sum(p.log_prob(y) + jnp.sum(p.variance()) for p in fields)
    return tg.kl_divergence(tg.MvNormal(0, dense * scale), prior) + of_fields + model.log_prob(y)


def arguments(size=20):
    return Maker().spd(size), graph("grid", 36), Maker().banded(36), Maker().normal(36)


def test_calls_from_many_threads_at_once():
    run, args = jax.jit(jax.value_and_grad(work)), arguments(300)  # large enough to share out

    def call(scale):
        return np.array(run(scale, *args))

    scales = np.linspace(1, 2, 48)
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(list(pool.map(call, scales)), list(map(call, scales)))


def test_gradients_under_shard_map():
    """Each device has a scale of its own, and the gradients in what they share are added up."""
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(AxisType.Auto,))

    def total(scales, args):
        return jnp.sum(jax.vmap(lambda scale: work(scale, *args))(scales))

    on_devices = jax.shard_map(
        lambda *given: jax.lax.psum(total(*given), "devices"),
        mesh=mesh,
        in_specs=(PartitionSpec("devices"), PartitionSpec()),
        out_specs=PartitionSpec(),
    )
    given = np.linspace(1, 2, 4), arguments()
    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1))) for f in (on_devices, total))
    assert "@tangents_kernel" in found.lower(*given).as_text()
    assert_close(found(*given), expected(*given))


def test_an_export_for_the_cpu_holds_no_compiled_kernel():
    args = arguments()
    run = jax.jit(jax.value_and_grad(lambda scale: work(scale, *args)))
    exported = jax.export.deserialize(jax.export.export(run)(1.5).serialize())
    assert "@tangents_kernel" not in exported.mlir_module()
    assert_close(exported.call(1.5), run(1.5))


CACHED = """
import sys, jax, scipy.sparse, tangents as tg
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
A = tg.SparseSymmetric.from_matrix(scipy.sparse.csr_array([[2, 1], [1, 2]]))
jax.monitoring.register_event_listener(lambda event, **_: print(event))
print(round(float(jax.jit(lambda A: tg.logdet(A) + tg.logdet(tg.PDMat(tg.to_dense(A))))(A)), 4))
"""


def test_a_cached_program_runs_in_another_process(tmp_path):
    command = [sys.executable, "-c", CACHED, tmp_path]
    cold, warm = (subprocess.check_output(command, text=True) for _ in range(2))
    assert cold.split()[-1] == warm.split()[-1] == f"{2 * np.log(3):.4f}"
    assert "cache_misses" in cold and "cache_misses" not in warm and "cache_hits" in warm


@pytest.mark.clears_caches
def test_without_the_library_one_warning_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    native.warn_of_absence.cache_clear()
    forget_methods()
    with pytest.warns(UserWarning, match="install GCC or Clang") as caught:
        found = [tg.logdet(tg.PDMat(2 * np.eye(n))) for n in (3, 4)]
    assert len(caught) == 1 and not tg.has_native_kernels()
    assert_close(found, [3 * np.log(2), 4 * np.log(2)])
    forget_methods()


def test_a_factor_too_large_for_its_integers_is_refused_while_tracing():
    n = 50_000  # with its hub eliminated first, a star fills in completely
    nodes = np.arange(n)
    star = tg.SparsePattern(np.append(nodes, nodes[1:]), np.append(nodes, 0 * nodes[1:]), (n, n))
    A = tg.SparseSymmetric(np.ones(len(star)), patterns.pinned(star, nodes))
    with pytest.raises(tg.TangentError, match=r"at least [\d,]{13,} entries.*2\*\*30"):
        jax.eval_shape(tg.logdet, A)
