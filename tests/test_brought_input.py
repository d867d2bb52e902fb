"""Input in the forms that users bring it gives the clean input's answer, or a refusal."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import tangents as tg
from tangents.processes import Matern, Oscillator
from tests.zoo import Maker, S, assert_close

HIDDEN = np.ma.array([1.0, 999], mask=[False, True])


@pytest.mark.parametrize(
    "call",
    [
        lambda p: p.log_prob([HIDDEN, HIDDEN]),
        lambda p: p.log_prob([list(HIDDEN)]),
        lambda p: p.log_prob([1, 2], observed=HIDDEN > 0),
        lambda p: p.marginal(np.ma.array([0, 1], mask=[False, True])),
        lambda p: tg.PDMat([HIDDEN, HIDDEN]),
        lambda p: tg.dot([HIDDEN], [1, 2]),
    ],
)
def test_masked_arrays_are_refused_at_any_depth(call):
    with pytest.raises(tg.TangentError, match="masked"):
        call(tg.MvNormal(0, S))


@pytest.mark.parametrize("dot", [tg.dot, jax.jit(tg.dot)], ids=["eager", "traced"])
def test_inner_product_of_integers_does_not_wrap(dot):
    assert dot(*np.int8([[100, 100]] * 2)) == 20000
    assert dot(*np.ones((2, 3), bool)) == 3
    assert dot(*np.int64([[2**40, 2**40]] * 2)) == 2.0**81


def test_scipy_matrices_mean_their_toarray():
    repeated = sp.coo_array(([True, True], ([0, 0], [1, 1])), (2, 2))
    assert_close(tg.to_dense(tg.SparseMatrix.from_matrix(repeated)), repeated.toarray() * 1.0)
    bands = sp.dia_array(([[1.0, 2, 3], [0, 0, 0]], [0, -1]), (3, 3))
    A = tg.SparseMatrix.from_matrix(bands)
    assert len(A.pattern) == 5
    assert_close(tg.to_dense(A), bands.toarray())


@pytest.mark.covering("int8")
@pytest.mark.parametrize("dtype", ["uint32", "int8", "uint8"])
def test_traced_indices_of_any_integer_dtype(dtype):
    p, indices = Maker().gaussian("diagonal", 300), np.array([100, 3])

    def parts(indices):
        found = p.marginal(indices), p.given(indices, jnp.ones(2))
        return [(q.mean, q.variance()) for q in found]

    rest = np.delete(np.arange(300), indices)
    expected = [(np.asarray(p.mean)[i], np.asarray(p.cov.diag)[i]) for i in (indices, rest)]
    assert_close(tuple(jax.jit(parts)(indices.astype(dtype))), tuple(expected))


def test_equal_labels_in_different_dtypes():
    times = pd.date_range("2020-01-01", periods=2, tz="UTC")
    pairs = (pd.Index([3, 5], "Int64"), pd.Index([3, 5])), (times, times.tz_convert("Asia/Tokyo"))
    for ours, theirs in pairs:
        assert tg.dot(pd.Series([1.0, 2], ours), pd.Series([3.0, 4], theirs)) == 11
        with pytest.raises(tg.TangentError, match="different orders"):
            tg.dot(pd.Series([1.0, 2], ours), pd.Series([3.0, 4], theirs[::-1]))


def test_nullable_frame_with_a_mask():
    p, frame = tg.MvNormal(0, S), pd.DataFrame([[1, pd.NA], [2, 3]], dtype="Float64")
    expected = jnp.stack([p.marginal([0]).log_prob([1]), p.log_prob([2, 3])])
    assert_close(p.log_prob(frame, observed=frame.notna()), expected)


def test_frame_plus_matrix_is_not_transposed():
    A = tg.Triangular([[1, 0], [5, 2]])
    assert_close(tg.to_dense(pd.DataFrame(np.zeros((2, 2))) + A), A.matrix)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: tg.MvNormal(0, np.eye(3)).given(a, b),
        lambda a, b: tg.SparsePattern(a, b, (2, 2)),
        lambda a, b: Matern(0.5, a + 1, b + 1),
        lambda a, b: Oscillator(1, a + 1, b + 1),
    ],
)
def test_labels_in_two_orders_are_refused(call):
    call(pd.Series([0, 1], ["a", "b"]), pd.Series([0, 1], ["a", "b"]))
    with pytest.raises(tg.TangentError, match="different orders"):
        call(pd.Series([0, 1], ["a", "b"]), pd.Series([0, 1], ["b", "a"]))


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_matrix_is_not_taken_for_an_array(convert):
    with pytest.raises(TypeError, match="to_dense"):
        convert(tg.Diagonal([1, 2]))


def test_half_precision_mean_is_widened():
    p = tg.MvNormal(jnp.ones(2, "bfloat16"), np.float32(S))
    assert p.mean.dtype == "float32"
    assert_close(p.log_prob([0, 0]), tg.MvNormal(1, S).log_prob([0, 0]), 1e-6)


def test_repeated_integer_entries_do_not_wrap():
    repeated = sp.coo_array((np.int8([100, 100]), ([0, 0], [0, 0])), (1, 1))
    assert tg.SparseMatrix.from_matrix(repeated).values.tolist() == [200]
