"""The objects in this folder's files, which the releases themselves wrote.

To pin a new format, run this file with that release installed: `python objects.py VERSION`. Never
write an older version's files again.
"""

import pickle
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

import tangents as tg

FOLDER = Path(__file__).parent
S, v = np.array([[2.0, 1], [1, 3]]), np.array([1.0, 2])


def of_version_1():
    return [
        tg.PDMat(S),
        tg.Cholesky(np.tril(S)),
        tg.Diagonal(v),
        tg.ScaledIdentity(3.0, 2),
        tg.Symmetric(S),
        tg.Hermitian(S + 1j * np.array([[0, 1], [-1, 0]])),
        tg.Triangular(S, lower=False, unit_diagonal=True),
        tg.Inverse(tg.Diagonal(v)),
        tg.LowRankPlusDiagonal(S, v),
        tg.Kronecker(S, tg.Diagonal(v)),
        tg.BlockDiagonal(S[None]),
        tg.BlockDiagonal([tg.Diagonal(v), S]),
        tg.SymmetricBanded([[3.0, 4], [1, 0]]),
        tg.TriangularBanded(S),
        tg.MvNormal(v, S),
        tg.Natural(tg.Diagonal(v)),
        tg.Outer(v, 2 * v),
        tg.Structural(mean=jax.numpy.asarray(v), cov=tg.ZeroTangent(), n=tg.NoTangent()),
    ]


def new_in_version_2():
    return [
        tg.Semidefinite(S),
        tg.LowRank(S),
        tg.SumOfKroneckers(tg.Kronecker(S, 2 * S), tg.ScaledIdentity(3.0, 4)),
        tg.SparseMatrix(v, tg.SparsePattern([1, 0], [0, 2], (2, 3))),
        tg.SparseSymmetric([2.0, 1, 3], tg.SparsePattern([0, 1, 1], [0, 0, 1], (2, 2))),
        tg.BlockTridiagonal([S, S], [-S / 4]),
        tg.MvStudentT(3.0, v, S),
        tg.Wishart(3.0, S),
        tg.InverseWishart(3.0, S),
        tg.unconstrained(tg.MvStudentT(3.0, v, tg.LowRankPlusDiagonal(S, v))),
        tg.unconstrained(tg.MvNormal(v, tg.Cholesky(np.tril(S)))),
    ]


def new_in_version_3():
    from tangents.processes import Matern, Oscillator

    start = tg.MvNormal(v, tg.BlockDiagonal([tg.Flat(1), [[2.0]]]))
    return [
        tg.Conditioned(S, 2 * S, tg.Diagonal(v)),
        tg.Quasiseparable(S, [2 * S], [3 * S], 4 * S, v),
        tg.Intrinsic([[2.0, -2], [-2, 2]], [[1.0], [1]]),
        tg.Restricted(S, [v], [v / 10]),
        tg.StateSpace(
            start,
            [2 * S],
            S,
            3 * S,
            tg.Diagonal(v),
            drift=2 * v,
            offset=3 * v,
            varying="transition",
        ),
        tg.unconstrained(Matern(1.5, 2, 3) * Oscillator(4, 5, 6) + Matern(0.5, 7, 8)),
    ]


def results_of_version_3():
    """Classes that only a call gives. Their files are `version_3_results`."""
    from tangents.processes import Matern

    model = tg.StateSpace(tg.MvNormal(v, S), S / 4, 2 * S, [[1.0, 2]], [[3.0]])
    path = model.smooth([1.0, 0, 2], observed=[True, False, True])
    return [path, tg.cholesky(Matern(1.5, 2, 3).covariance([0, 1, 3]))]


def objects(version):
    additions = of_version_1, new_in_version_2, new_in_version_3
    return [x for new in additions[:version] for x in new()]


def ring():
    """Its free parameters depend on the order of elimination, which version 2 did not store."""
    links = np.roll(np.diag([0.1, 0.2, 0.3, 0.4, 0.5]), 1, axis=0)
    return tg.SparseSymmetric.from_matrix(2 * np.eye(5) + links + links.T)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    version = int(sys.argv[1])
    (FOLDER / f"version_{version}.pickle").write_bytes(pickle.dumps(objects(version)))
    eqx.tree_serialise_leaves(FOLDER / f"version_{version}.eqx", objects(version))
    if version == 2:
        free = pickle.dumps(tg.unconstrained(ring()))
        (FOLDER / f"version_{version}_free_sparse.pickle").write_bytes(free)

    if version == 3:
        results = results_of_version_3()
        (FOLDER / "version_3_results.pickle").write_bytes(pickle.dumps(results))
        eqx.tree_serialise_leaves(FOLDER / "version_3_results.eqx", results)
        eqx.tree_serialise_leaves(FOLDER / "version_3_free_sparse.eqx", tg.unconstrained(ring()))
