import gc
import os
from fnmatch import fnmatchcase
from pathlib import Path

import jax
import pytest

from tangents.kernels.xla import native
from tests.adversarial.platforms import portable_methods

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# The suite's time goes on compiling. Tests of compiled behaviour use the `optimised` fixture.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)  # Tracing makes many objects and little garbage.
# Every core has a worker already, so compiling one program in parallel parts only adds work.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):  # the older code generator, while it exists, is 3× as quick
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def standard_promotion():
    """For tests that call libraries which promote implicitly."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def single_precision():
    """JAX as most users run it: float32, with NumPy's float64 rounded on the way in."""
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@pytest.fixture
def optimised():
    """XLA as users run it, with the rewrites that could change rounding."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def portable():
    with portable_methods():
        yield


@pytest.fixture(params=["native", pytest.param("portable", marks=pytest.mark.clears_caches)])
def method(request):
    if request.param == "portable":
        request.getfixturevalue("portable")


def pytest_addoption(parser):
    parser.addoption("--kernels", help="the path of another build of the compiled kernels")


def pytest_configure(config):
    if path := config.getoption("--kernels"):
        native.library_path = lambda: path
    if not native.has_native_kernels():
        raise pytest.UsageError(
            "The kernels were not compiled. Install GCC or Clang, and try again."
        )


@pytest.fixture(autouse=True)
def collect_only_new_garbage():
    """JAX's caches come to hold millions of objects, which each full collection would walk."""
    gc.freeze()


@pytest.fixture(autouse=True)
def release_compiled_programs():
    """Each compiled kernel is mapped into memory, and Linux ends a process at 65,530 mappings."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as `whole` each case that a test's `covering` patterns do not choose.

    `make test` leaves those out, and `make test-all` runs them. A pattern is matched against the id
    in brackets. Choose so that every kind of check stays in `make test`.
    """
    for item in items:
        marker = item.get_closest_marker("covering")
        if marker and not any(fnmatchcase(item.callspec.id, pattern) for pattern in marker.args):
            item.add_marker("whole")
    # Tests share what JAX has compiled, so those that discard it go last.
    items.sort(key=_clears_caches)


def _clears_caches(item):
    return "portable" in item.fixturenames or bool(item.get_closest_marker("clears_caches"))
