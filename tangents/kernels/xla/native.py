"""The compiled kernels: loading their library, and calling it."""

import ctypes
import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from scipy.linalg import cython_blas

HANDLER = "tangents_kernel"
# The library takes the widest vectors that the processor has, up to this many bytes.
MOST_VECTOR_BYTES = 64


def library_path() -> str | None:
    found = find_spec("tangents._kernels")
    return found.origin if found else None


def _blas_routine(name: str) -> ctypes.c_void_p:
    capsule, api = cython_blas.__pyx_capi__[name], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return ctypes.c_void_p(address_of(capsule, name_of(capsule)))


@cache
def library() -> ctypes.CDLL | None:
    """The library, registered with XLA, or `None` if it was not built."""
    if (path := library_path()) is None:
        return None
    found = ctypes.CDLL(path)
    found.tangents_use_blas(_blas_routine("sgemm"), _blas_routine("dgemm"))
    jax.ffi.register_ffi_target(HANDLER, jax.ffi.pycapsule(found[HANDLER]), platform="cpu")
    return found


def has_native_kernels() -> bool:
    """Whether this installation has the compiled kernels, which serve a CPU.

    Without them every result is the same, to rounding, but takes longer to compile and to run.

    Examples:
        >>> import tangents as tg
        >>> tg.has_native_kernels()
        True
    """
    return library() is not None


@cache
def warn_of_absence() -> None:
    warnings.warn(
        "tangents was installed without its compiled kernels, so on a CPU it is several times "
        "slower. To get them, install GCC or Clang, and then install tangents again with "
        "`pip install --force-reinstall --no-cache-dir --no-deps`.",
        stacklevel=2,
    )


def call(
    kernel: str,
    operands: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct | None],
    depth: int,
    **options: int,
) -> list[Array]:
    """Run a kernel on a batch with `depth` axes. It skips each result that is `None`."""
    wanted = sum(1 << i for i, x in enumerate(results) if x is not None)
    options |= {"wanted": wanted, "depth": depth, "most_vector_bytes": MOST_VECTOR_BYTES}
    run = jax.ffi.ffi_call(HANDLER, [x for x in results if x is not None])
    return list(run(*operands, kernel=kernel, **{k: np.int64(x) for k, x in options.items()}))


def analyse(
    rows: np.ndarray, columns: np.ndarray, order: np.ndarray, limit: int
) -> tuple[int, list[np.ndarray]]:
    """The size of a sparse factor, and the arrays that `native/analysis.h` describes."""
    found, arrays = library(), []
    assert found is not None

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    def take(data: int, count: int) -> None:
        arrays.append(np.frombuffer(ctypes.string_at(data, 4 * count), np.int32))

    indices, size = np.ctypeslib.ndpointer(np.int32, flags="C"), ctypes.c_int64
    run = ctypes.CFUNCTYPE(size, size, size, indices, indices, indices, size, type(take))(
        ("tangents_analyse", found)
    )
    given = (np.ascontiguousarray(x, np.int32) for x in (rows, columns, order))
    if (entries := run(len(order), len(rows), *given, limit, take)) < 0:
        raise MemoryError("There is too little memory to analyse this sparse pattern.")
    return entries, arrays
