"""The stored format is each type's leaf names and order. Users' files depend on this table."""

import pickle

import equinox as eqx
import jax
import numpy as np
import pytest

import tangents as tg
from tests.zoo import S, assert_close

v = np.array([1.0, 2])
FORMAT = [
    (tg.PDMat(S), {".matrix": S}),
    (tg.Cholesky(S), {".factor": S}),
    (tg.Diagonal(v), {".diag": v}),
    (tg.ScaledIdentity(3.0, 2), {".scale": 3.0}),
    (tg.Symmetric(S), {".matrix": S}),
    (tg.Semidefinite(S), {".matrix": S}),
    (tg.LowRank(S), {".factor": S}),
    (tg.Hermitian(S), {".matrix": S}),
    (tg.Triangular(S, lower=False, unit_diagonal=True), {".matrix": S}),
    (tg.Inverse(tg.Diagonal(v)), {".operand.diag": v}),
    (tg.LowRankPlusDiagonal(S, v), {".factor": S, ".diag": v}),
    (tg.Kronecker(S, tg.Diagonal(v)), {".a": S, ".b.diag": v}),
    (
        tg.SumOfKroneckers(tg.Kronecker(S, 2 * S), tg.ScaledIdentity(3.0, 4)),
        {".first.a": S, ".first.b": 2 * S, ".second.scale": 3.0},
    ),
    (
        tg.Conditioned(tg.Diagonal(v), S, 2 * S),
        {".prior.diag": v, ".design": S, ".noise.matrix": 2 * S},
    ),
    (tg.BlockDiagonal(S[None]), {".blocks": S[None]}),
    (tg.BlockDiagonal([tg.Diagonal(v), S]), {".blocks[0].diag": v, ".blocks[1]": S}),
    (tg.SymmetricBanded(S), {".bands": S}),
    (tg.TriangularBanded(S), {".bands": S}),
    (tg.SparseMatrix(v, tg.SparsePattern([1, 0], [0, 2], (2, 3))), {".values": v}),
    (tg.SparseSymmetric(v, tg.SparsePattern([1, 0], [0, 0], (2, 2))), {".values": v}),
    (tg.BlockTridiagonal([S, S], [-S]), {".blocks": np.stack([S, S]), ".below": -S[None]}),
    (tg.Toeplitz(v), {".column": v}),
    (tg.SparseCholesky(v, tg.SparsePattern([1, 0], [1, 0], (2, 2))), {".values": v}),
    (tg.Sum(tg.Diagonal(v), S), {".terms[0].diag": v, ".terms[1]": S}),
    (tg.Estimated(tg.Diagonal(v), error=1), {".operand.diag": v}),
    (
        tg.WithEffects(S, -S, tg.Diagonal(v), 1),
        {".effects.matrix": S, ".gain": -S, ".rest.diag": v},
    ),
    (tg.MvStudentT(3.0, v, S, validate=False), {".df": 3.0, ".loc": v, ".scale.matrix": S}),
    (tg.Wishart(3.0, S, validate=False), {".df": 3.0, ".scale.matrix": S}),
    (tg.InverseWishart(3.0, S, validate=False), {".df": 3.0, ".scale.matrix": S}),
    (tg.MvNormal(v, S, validate=False), {".mean": v, ".cov.matrix": S}),
]


@pytest.mark.parametrize(("value", "leaves"), FORMAT, ids=[type(x).__name__ for x, _ in FORMAT])
def test_format_and_round_trips(value, leaves, tmp_path):
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(value)] == [*leaves]
    written, by_hand = tmp_path / "written.eqx", tmp_path / "by_hand.eqx"
    eqx.tree_serialise_leaves(written, value)
    with by_hand.open("wb") as file:
        for leaf in leaves.values():
            np.save(file, leaf)
    blank = jax.tree.map(lambda x: 0 * x, value)
    copies = [eqx.tree_deserialise_leaves(path, blank) for path in (written, by_hand)]
    for copy in [*copies, pickle.loads(pickle.dumps(value))]:
        assert jax.tree.structure(copy) == jax.tree.structure(value)
        assert_close(copy, value, 0)


def test_function_that_has_moved_still_unpickles():
    assert pickle.loads(b"ctangents.core.terms\nto_dense\n.") is tg.to_dense
