"""The order of elimination varies between platforms, and no result may depend on it in silence."""

import pickle
import sys
from contextlib import contextmanager
from unittest.mock import patch

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.sparse as sp

import tangents as tg
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse import symmetric as sparse_symmetric
from tangents.matrices.sparse.kernels import ordering
from tests.zoo import assert_close, graph, twin


@contextmanager
def without_metis():
    def forget():
        patterns.elimination_order.cache_clear()
        sparse_symmetric.analysis_of.cache_clear()
        jax.clear_caches()

    forget()
    try:
        with patch.dict(sys.modules, pymetis=None):
            yield
    finally:
        forget()


def fill(A, order):
    dense = np.asarray(twin(A))[np.ix_(order, order)]
    return np.count_nonzero(np.linalg.cholesky(dense))


@pytest.mark.covering("grid")
@pytest.mark.parametrize("name", ["grid", "mesh", "star", "pieces"])
@pytest.mark.clears_caches
def test_order_without_metis_keeps_the_factor_sparse(name):
    A = graph(name, 400)
    places = A.pattern.rows, A.pattern.columns, 400
    with patch.dict(sys.modules, pymetis=None):
        order = ordering.dissection_order(*places)
    assert sorted(order) == list(range(400))
    assert fill(A, order) < 1.3 * fill(A, ordering.dissection_order(*places))


@pytest.mark.clears_caches
def test_pickled_free_parameters_open_as_the_same_matrix_on_another_platform():
    A = graph("grid", 16)
    free = tg.unconstrained(A)
    stored = pickle.dumps(free)
    assert jax.tree.structure(pickle.loads(stored)) == jax.tree.structure(free)
    with without_metis():
        assert not np.allclose(*(jax.tree.leaves(x)[-1] for x in (tg.unconstrained(A), free)))
        assert_close(tg.logdet(A), np.linalg.slogdet(twin(A))[1])
        opened = pickle.loads(stored)
        assert_close(twin(tg.constrained(opened)), twin(A))
        stored = pickle.dumps(opened)
    assert_close(twin(tg.constrained(pickle.loads(stored))), twin(A))


def test_free_parameters_that_overflow_are_refused_with_another_route():
    grid = sp.linalg.LaplacianNd((30, 30), boundary_conditions="neumann").tosparse()
    free = tg.unconstrained(tg.SparseSymmetric.from_matrix(0.1 * sp.eye_array(900) - grid))
    with pytest.raises(tg.NotPositiveDefiniteError, match="keep_positive"):
        tg.constrained(jax.tree.map(lambda x: x - 0.03, free))


@pytest.mark.clears_caches
def test_leaves_of_another_order_are_refused(tmp_path):
    A, (ours, theirs, released) = graph("grid", 16), (tmp_path / f"{x}.eqx" for x in "abc")
    eqx.tree_serialise_leaves(ours, tg.unconstrained(A))
    with without_metis():
        like = tg.unconstrained(A)
        eqx.tree_serialise_leaves(theirs, like)
        assert_close(twin(tg.constrained(eqx.tree_deserialise_leaves(theirs, like))), twin(A))
        with pytest.raises(RuntimeError):
            eqx.tree_deserialise_leaves(ours, like)

        # Version 3 wrote no mark on any platform. This is the changelog's way to open its files.
        def skip_marks(file, x):
            return eqx.default_deserialise_filter_spec(file, x) if np.size(x) else x

        eqx.tree_serialise_leaves(released, jax.tree.leaves(like)[-1])
        opened = eqx.tree_deserialise_leaves(released, like, skip_marks)
        assert_close(twin(tg.constrained(opened)), twin(A))
    with pytest.raises(RuntimeError):
        eqx.tree_deserialise_leaves(theirs, tg.unconstrained(A))
