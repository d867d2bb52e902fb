import jax
import pytest

from tangents.kernels.xla import native


@pytest.fixture(params=[64, 32, 16], autouse=True, scope="module")
def vector_bytes(request):
    """Each width of vector that the library is compiled for, as far as this processor has it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "MOST_VECTOR_BYTES", request.param)
        jax.clear_caches()
        yield
    jax.clear_caches()
