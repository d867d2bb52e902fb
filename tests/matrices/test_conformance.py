"""Every type, alone, batched and nested, passes the library's own checkers."""

import jax
import numpy as np
import pytest

import tangents as tg
from tangents.testing import check_matrix, check_projection
from tests.zoo import STRUCTURES, Maker, assert_close, twin

OTHERS = ["ragged", "toeplitz", "noisy_grid", "two_grids"]
OTHERS += ["factor_only", "wide_factor", "singular", "semidefinite", "sparse", "inverse_sparse"]
REAL = [
    "sparse_factor",
    "inverse_sparse_factor",
    "thin_sum",
    "plain_sum",
    "estimated",
    "with_effects",
]
OTHERS += ["stationary", *REAL]
TYPES = {name: lambda make, name=name: make(name, 4) for name in [*STRUCTURES, *OTHERS]} | {
    "symmetric": lambda make: tg.Symmetric(make.array(3) * np.array([1, -1, 1])),
    "hermitian": lambda make: tg.Hermitian(make.array(3) * np.array([1, -1, 1])),
    "lower": lambda make: tg.Triangular(make.array(3)),
    "unit_upper": lambda make: tg.Triangular(make.array(3), lower=False, unit_diagonal=True),
    "signed_diagonal": lambda make: tg.Diagonal(make.normal(3)),
    "indefinite_banded": lambda make: tg.SymmetricBanded(make.normal(3, 5)),
    "upper_banded": lambda make: tg.TriangularBanded(make.normal(2, 4), lower=False),
    "sparse_matrix": lambda make: make.sparse_matrix(3, 5),
    "square_sparse": lambda make: make.sparse_matrix(3, 3, 1) + tg.ScaledIdentity(4, 3),
    "sparse_triangle": lambda make: tg.SparseMatrix.from_matrix(np.triu(make.array(4))),
    "indefinite_sparse": lambda make: make.sparse(4) - tg.Diagonal([9, 0, 0, 0]),
    "complex_sparse": lambda make: make.sparse(4) + tg.Diagonal(make.normal(4) / 4),
    "seen_in_part": lambda make: make.seen_in_part(4),
    "seen_whole": lambda make: make.seen_whole(4),
    "quasiseparable": lambda make: make.quasiseparable(4),
    "restricted": lambda make: tg.Restricted(make.dense(4), make.normal(1, 4).real),
    "one_time": lambda make: make.quasiseparable(1),
    "chain": lambda make: make.chain(6),
    "complex_stationary": lambda make: tg.Toeplitz(
        make.normal(3) / 4 + np.eye(1, 3, dtype=make.dtype)[0]
    ),
    "general_sum": lambda make: tg.Sum(make.array(4), make.kronecker(4)),
    "one_block": lambda make: make.chain(2),
    "inverse_array": lambda make: tg.Inverse(make.array(3)),
    "inverse_low_rank": lambda make: make("inverse_low_rank", 4),
    "inverse_banded": lambda make: make("inverse_banded", 4),
    "rectangular": lambda make: tg.Kronecker(
        make.normal(2, 3), tg.BlockDiagonal(make.normal(2, 1, 2))
    ),
    "nested": lambda make: tg.Kronecker(
        make.within().scaled(2), tg.Inverse(tg.BlockDiagonal([make.cholesky(2), make.diagonal(1)]))
    ),
}
COMPLEX = [
    "dense",
    "cholesky",
    "low_rank",
    "symmetric",
    "hermitian",
    "unit_upper",
    "signed_diagonal",
]
COMPLEX += ["indefinite_banded", "inverse_array", "kronecker", "lower", "two_grids"]
COMPLEX += [
    "wide_factor",
    "semidefinite",
    "sparse_matrix",
    "complex_sparse",
    "chain",
    "complex_stationary",
    "general_sum",
]
# Batching is one mechanism, so a type that is checked in a batch is not checked alone as well.
CASES = [(name, "complex128", ()) for name in COMPLEX] + [(name, "float64", (2,)) for name in TYPES]


@pytest.mark.covering(
    "dense-complex*", "diagonal-float*", "toeplitz-*", "banded-float*", "factor_only-float*"
)
@pytest.mark.parametrize(("name", "dtype", "batch"), CASES, ids=str)
def test_type_passes_the_checkers(name, dtype, batch):
    A = TYPES[name](Maker(1, dtype, batch))
    check_matrix(A)
    check_projection(A)


@pytest.mark.whole
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_embeddings_match_their_definitions(dtype):
    real = (
        ("seen", "quasi", "one_time", "restricted", *REAL) if dtype == "complex128" else ()
    )  # these are always real
    examples = [
        build(Maker(2, dtype)) for name, build in TYPES.items() if not name.startswith(real)
    ]
    actual, expected = jax.jit(lambda As: ([*map(tg.to_dense, As)], [*map(twin, As)]))(examples)
    assert_close(actual, expected, 1e-5 if dtype == "float32" else 1e-12)
    assert [x.dtype for x in actual] == [x.dtype for x in expected] == [A.dtype for A in examples]


def test_type_without_declared_ranks_passes():
    check_matrix(Maker().toeplitz(3))
