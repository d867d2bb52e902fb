"""The table of operations on pairs: its precedence, and users' rules for each operation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR

import tangents as tg
from tangents.protocol import Plan, Posterior
from tangents.testing import check_projection
from tests.zoo import M, Maker, S, assert_close, largest_array, twin

N = tg.MvNormal


@pytest.fixture
def Base():
    """A new class for each test, so that no rule outlives its test."""

    class Base(tg.AbstractPDMatrix):
        s: jax.Array
        leaf_ranks = {"s": 0}

        def to_dense(self):
            return self.s * S

    return Base


def marked(value):
    """A rule whose result shows that it ran."""
    return lambda *_: jnp.full((2, 2), value)


def chosen(A, B):
    return float(tg.to_dense(tg.add(A, B))[0, 0])


def test_precedence(Base):
    Derived = type("Derived", (Base,), {})
    a, b = Base(jnp.array(1.0)), Derived(jnp.array(1.0))
    tg.register_pair("add", Base, tg.AbstractMatrix)(marked(10))
    assert chosen(b, tg.Diagonal([1, 1])) == chosen(S, a) == 10
    tg.register_pair("add", Derived, Base)(marked(20))
    assert (chosen(a, a), chosen(b, a), chosen(a, b)) == (10, 20, 20)
    tg.register_pair("add", Derived, Base)(lambda *_: NotImplemented)
    assert chosen(b, a) == 10
    tg.register_pair("add", Base, tg.AbstractMatrix)(lambda *_: NotImplemented)
    assert chosen(b, a) == 4
    tg.register_pair("add", Derived, Derived)(marked(30))
    tg.register_pair("add", Base, Base, priority=1)(marked(40))
    assert chosen(b, b) == 40


def test_tie_raises_unless_one_declines(Base):
    A = Base(jnp.array(1.0))
    tg.register_pair("matmul", Base, tg.AbstractMatrix)(marked(1))
    tg.register_pair("matmul", tg.AbstractMatrix, Base)(marked(2))
    with pytest.raises(tg.TangentError, match=r"register_pair\('matmul', Base, Base\)"):
        A @ A
    tg.register_pair("matmul", Base, tg.AbstractMatrix)(lambda *_: NotImplemented)
    assert (A @ A)[0, 0] == 2


def test_rules_are_mapped_over_batches_and_reach_the_parts_of_composites(Base):
    tg.register_pair("add", Base, Base)(lambda A, B: Base(A.s + B.s[()]))
    tg.register_pair("solve", Base, Base)(lambda A, B: tg.ScaledIdentity(B.s / A.s, 2))
    tg.register_pair("congruence", Base, tg.ScaledIdentity)(lambda A, B: Base(A.s * B.scale**2))
    A, B = Base(jnp.array([[1.0], [2]])), Base(jnp.array([1.0, 2, 4]))
    assert_close(tg.add(A, B).s, [[2, 3, 5], [3, 4, 6]])
    assert_close(tg.solve(A, B).scale, [[1, 2, 4], [0.5, 1, 2]])
    assert_close(N(0, B).affine(tg.ScaledIdentity(3, 2)).cov.s, [9, 18, 36])
    assert_close(tg.add(tg.BlockDiagonal(B), tg.BlockDiagonal(B)).blocks.s, [2, 4, 8])


def test_trace_rule_serves_kl_and_explain_kl(Base):
    calls = []

    @tg.register_pair("trace_product", tg.Inverse.of_class(Base), tg.Diagonal)
    def _(A, B):
        calls.append(1)
        return Plan("symmetry", tg.Cost.LINEAR, lambda: 2 / 3 * B.diag.sum() / A.operand.s)

    def kl(build):
        return lambda s: tg.kl_divergence(N(1, tg.Diagonal([3e6, 5e6])), N(0, build(s)))

    ours, dense = (jax.value_and_grad(kl(build))(2e6) for build in (Base, lambda s: s * S))
    assert calls
    assert_close(ours, dense)
    explained = tg.explain_kl(N(0, tg.Diagonal([1, 1])), N(0, Base(jnp.array(1.0))))
    assert explained.rule == "closed form, trace by symmetry"


def test_kl_rule_may_decline_or_state_its_cost(Base):
    p, q = N(1, Base(jnp.array(1.0))), N(0, Base(jnp.array(2.0)))
    expected = tg.kl_divergence(p, q)
    tg.register_kl(Base, Base)(lambda p, q: NotImplemented)
    assert tg.kl_divergence(p, q) == expected
    assert tg.explain_kl(p, q).rule == "dense closed form"
    tg.register_kl(Base, Base)(lambda p, q: Plan("ratio", tg.Cost.LINEAR, lambda: q.cov.s))
    assert (tg.kl_divergence(p, q), tg.explain_kl(p, q).time) == (2, "O(n)")


def test_rule_for_conditioning_a_precision(Base):
    @tg.register_pair("condition", tg.Inverse.of_class(Base), tg.ScaledIdentity)
    def _(cov, H, noise):
        if not (isinstance(noise, tg.Inverse) and isinstance(noise.operand, Base)):
            return NotImplemented
        s = cov.operand.s + H.scale**2 * noise.operand.s
        return Posterior(tg.Inverse(Base(s)), lambda x: H.scale * noise.operand.s / s * x)

    prior, H = N.from_precision([1, 2], Base(jnp.array(2.0))), tg.ScaledIdentity(3, 2)
    ours = prior.condition(H, [4, 0], tg.Inverse(Base(jnp.array(0.5))))
    dense = prior.condition(H, [4, 0], np.linalg.inv(S / 2))
    assert (type(ours.cov.operand), type(dense.cov.operand)) == (Base, tg.Cholesky)
    assert_close((ours.mean, tg.to_dense(ours.cov)), (dense.mean, tg.to_dense(dense.cov)))


def test_bad_rules_are_refused(Base):
    with pytest.raises(tg.TangentError, match="one of"):
        tg.register_pair("subtract", Base, Base)
    with pytest.raises(tg.TangentError, match="subclasses of AbstractMatrix"):
        tg.register_pair("add", Base, jax.Array)
    A = Base(jnp.array(1.0))
    tg.register_pair("add", Base, Base)(lambda *_: jnp.ones((3, 3)))
    with pytest.raises(tg.TangentError, match=r"shape \(2, 2\), but gave \(3, 3\)"):
        tg.add(A, A)
    tg.register_pair("trace_product", Base, Base)(lambda *_: jnp.ones(2))
    with pytest.raises(tg.TangentError, match="scalar"):
        tg.trace_product(A, A)


def test_trace_product_and_its_gradient():
    make = Maker(0, "complex128")
    pairs = [
        (make.low_rank(4), make.array(4)),
        (tg.TriangularBanded(make.normal(2, 4), lower=False), make.kronecker(4)),
        (tg.Kronecker(make.normal(2, 3), make.normal(1, 2)), make.normal(6, 2)),
    ]

    def results(trace):
        return jax.jit(jax.value_and_grad(lambda pairs: sum(abs(trace(*pair)) for pair in pairs)))

    assert_close(
        results(tg.trace_product)(pairs), results(lambda A, B: jnp.trace(twin(A) @ twin(B)))(pairs)
    )
    with pytest.raises(tg.TangentError, match=r"\(\.\.\., n, m\)"):
        tg.trace_product(np.ones((2, 3)), np.ones((2, 3)))


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((3,), (4, 3, 2)), ((4, 2, 3), (3,)), ((4, 2, 3), (1, 3, 5))]
)
def test_matmul_of_plain_arrays_is_numpys(a, b):
    A, B = np.arange(np.prod(a)).reshape(a), Maker().normal(*b)
    assert_close(tg.matmul(A.tolist(), B), A @ B)


@pytest.mark.whole
@pytest.mark.parametrize("sparse", [BCOO, BCSR])
@pytest.mark.usefixtures("standard_promotion")  # JAX's sparse module promotes implicitly
def test_sparse_formats_are_primals_cotangents_and_operands(sparse):
    dense = np.array([[1.0, 0, 2], [0, 0, 0], [0, 3, 0]])
    x = sparse.fromdense(dense, nse=4)  # one entry is padding
    check_projection(sparse.fromdense(dense))
    assert_close(tg.project(x, M).data, [1, 7, 6, 0])
    assert_close(tg.project_tangent(x, M).data, [1, 7, 6, 0])
    assert_close(tg.project(tg.Diagonal([1, 1, 1]), x).diag, [1, 0, 0])
    assert_close(tg.project(x, sparse.fromdense(M.T)).data, [1, 3, 8, 0])
    assert_close(tg.matmul(x, [1, 2, 3]), dense @ [1, 2, 3])
    assert_close(tg.matmul([1, 2, 3], x), [1, 2, 3] @ dense)
    gradient = jax.grad(lambda x: tg.quad(x, [1, 2, 3]), allow_int=True)(x)
    assert_close(gradient.data, [1, 3, 6, 0])


def test_large_bcsr_is_never_formed():
    n = 40_000
    x = BCSR((jnp.ones(n), jnp.arange(n), jnp.arange(n + 1)), shape=(n, n))
    assert (
        largest_array(lambda u: (tg.project(x, tg.Outer(u, u)).data, tg.matmul(x, u)), x.data)
        < 4 * n
    )
