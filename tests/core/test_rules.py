from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_derivatives import SymbolicZero

import tangents as tg
from tangents.testing import check_rule
from tests.zoo import Maker, S, assert_close, twin

x = jnp.array([1.0, 2])
both_modes = pytest.mark.parametrize("forward_mode", [False, True])


def with_pullback(function, pullback, forward_mode=False, **options):
    rule = tg.custom_vjp(function, forward_mode=forward_mode, **options)
    rule.defvjp(lambda *args: (rule(*args), args), pullback)
    return rule


def quad_form(forward_mode):
    def pullback(args, ct):
        A, x = args
        return ct * tg.Outer(x, x), 2 * ct * (A @ x)

    return with_pullback(lambda A, x: x @ (A @ x), pullback, forward_mode)


@both_modes
@pytest.mark.parametrize("name", ["cholesky", "scaled", "toeplitz"])
def test_one_rule_serves_every_type(name, forward_mode):
    check_rule(quad_form(forward_mode), Maker()(name, 2), x, forward_mode=forward_mode)


def test_third_order_through_scan_and_checkpoint():
    def derivative(form):
        def f(s):
            step = jax.checkpoint(
                lambda c, _: (c + jnp.sin(form(tg.Cholesky(c * S), c * x) / 9), None)
            )
            return jax.lax.scan(step, s, length=2)[0]

        return jax.jit(jax.jacfwd(jax.grad(jax.jacfwd(f))))(0.3)

    assert_close(derivative(quad_form(True)), derivative(lambda A, x: x @ twin(A) @ x))


@both_modes
def test_only_needed_derivatives_are_computed(forward_mode):
    def pullback(args, ct):
        unneeded = tg.Thunk(lambda: pytest.fail("The thunk was forced"))
        return {"a": ct * x, "b": tg.NotImplementedTangent("b is hard")}, unneeded

    f = with_pullback(lambda d, y: d["a"] @ x + d["b"] + y, pullback, forward_mode)
    assert_close(jax.jit(jax.grad(lambda a: f({"a": a, "b": 1.0}, 2.0)))(x), x)
    with pytest.raises(tg.TangentError, match=r"d\['b'\].*b is hard"):
        jax.grad(lambda b: f({"a": x, "b": b}, 2.0))(1.0)


@both_modes
def test_static_integer_and_keyword_arguments(forward_mode):
    @partial(tg.custom_vjp, nondiff_argnums=(1,), forward_mode=forward_mode)
    def pick(values, act, index, options=("label", 2)):
        return act(values[index]) * options[1], index + 1

    def pullback(act, args, cts):
        values, _, index, options = args
        assert cts[1].dtype == jax.dtypes.float0
        slope = options[1] * jax.grad(act)(values[index])
        return cts[0] * slope * jax.nn.one_hot(index, 2), tg.NoTangent(), None

    pick.defvjp(lambda *args: (pick(*args), args), pullback)
    gradient = jax.jit(jax.grad(lambda v, i: pick(v, jnp.sin, index=i)[0]))(x, 1)
    assert_close(gradient, [0, 2 * np.cos(2)])


@both_modes
def test_each_argument_gets_its_own_dtype(forward_mode):
    f = with_pullback(
        lambda x: x.sum(),
        lambda args, ct: (ct.astype(complex) * np.array([1 + 1j, 1]),),
        forward_mode,
    )
    gradient = jax.grad(f)(x.astype("float32"))
    assert gradient.dtype == np.float32
    assert_close(gradient, [1, 1])


def test_error_names_the_rule_the_path_and_both_shapes():
    def objective(q):
        return tg.trace(q["cov"])

    f = with_pullback(objective, lambda _, ct: ({"mean": None, "cov": jnp.eye(3)},))
    with pytest.raises(tg.TangentMismatchError, match=r"q\['cov'\].*objective.*\(2, 2\).*\(3, 3\)"):
        jax.grad(f)({"mean": x, "cov": tg.Diagonal(x)})
    with pytest.raises(tg.TangentMismatchError, match="a tuple of 1"):
        jax.grad(with_pullback(lambda x: x.sum(), lambda _, ct: ct * x))(x)


@pytest.mark.parametrize(
    "name",
    [
        "scaled",
        "cholesky",
        "inverse_dense",
        "kronecker",
        "low_rank",
        "banded",
        "toeplitz",
        "ragged",
    ],
)
def test_bare_value_of_a_guarded_class_is_refused(name):
    A = Maker()(name, 4)
    for bare in (A, tg.Thunk(lambda: A) + tg.Outer(np.ones(4), np.ones(4))):
        f = with_pullback(lambda d: tg.trace(d["A"]), lambda _, ct, bare=bare: ({"A": bare},))
        with pytest.raises(tg.TangentError, match=r"Natural\(\.\.\.\).*Structural\.of"):
            jax.eval_shape(jax.grad(f), {"A": A})


def test_declared_and_unguarded_values_are_accepted():
    def gradient(A, result):
        return jax.grad(with_pullback(tg.trace, lambda _, ct: (result,)))(A)

    one = tg.ScaledIdentity(1, 3)
    assert gradient(one, tg.Natural(one)).scale == 3
    assert gradient(one, tg.Structural.of(one)).scale == 1
    blocks = tg.BlockDiagonal([tg.Diagonal(x), S])
    assert_close(gradient(blocks, blocks), blocks)


@both_modes
def test_guarded_output_gets_a_structural_cotangent(forward_mode):
    def pullback(args, ct):
        assert isinstance(ct[0], tg.Structural)
        assert isinstance(ct[1], tg.Symmetric)
        natural = tg.to_natural(tg.ScaledIdentity(args[0], 3), ct[0])
        return (tg.trace(natural) + ct[1].matrix[1, 0],)

    f = with_pullback(
        lambda s: (tg.ScaledIdentity(s, 3), tg.Symmetric(s * S)), pullback, forward_mode
    )
    # The raw field's one-sided cotangent arrives symmetrised, so half of it is at [1, 0].
    assert_close(jax.grad(lambda s: tg.trace(f(s)[0]) + f(s)[1].matrix[0, 1])(2.0), 3.5)


@pytest.mark.parametrize(
    "bad",
    [
        jnp.sin,
        lambda ct: ct * ct,
        lambda ct: jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, 2 * c[1]), (0, ct))[
            1
        ],
    ],
)
def test_untransposable_pullback_names_the_flag(bad):
    with pytest.raises(tg.TangentError, match="forward_mode=True"):
        jax.grad(with_pullback(lambda x: jnp.sin(x), lambda _, ct: (bad(ct),), True))(1.0)


def test_symbolic_zeros():
    f = tg.custom_vjp(lambda a, b: (a * b, a))

    def forward(a, b):
        assert (a.perturbed, b.perturbed) == (True, False)
        return f(a.value, b.value), b.value

    def pullback(b, cts):
        assert isinstance(cts[1], SymbolicZero)
        return cts[0] * b, None

    f.defvjp(forward, pullback, symbolic_zeros=True)
    assert jax.grad(lambda a: f(a, 3.0)[0])(2.0) == 3


def test_custom_jvp_takes_a_natural_tangent():
    @tg.custom_jvp
    def factor(A):
        return tg.Cholesky(jnp.linalg.cholesky(tg.to_dense(A)))

    factor.defjvp(
        lambda primals, tangents: (factor(*primals), tg.pushforward(primals[0], tangents[0]))
    )
    check_rule(factor, Maker().low_rank(3, 1), forward_mode=True)


def test_custom_jvp_guards_its_result_and_offers_defjvps():
    f = tg.custom_jvp(lambda s, t: tg.ScaledIdentity(s * t, 2))
    f.defjvps(
        lambda ds, out, s, t: ds * t * jnp.eye(2), lambda dt, out, s, t: tg.Structural(scale=s * dt)
    )
    assert_close(jax.grad(lambda s, t: tg.trace(f(s, t)), (0, 1))(2.0, 3.0), (6, 4))
    f.defjvps(lambda ds, out, s, t: tg.ScaledIdentity(ds, 2), None)
    with pytest.raises(tg.TangentError, match="bare ScaledIdentity"):
        jax.jvp(f, (2.0, 3.0), (1.0, 0.0))


def test_projected_cleans_a_gradient_through_raw_fields():
    def corner(model):
        return tg.projected(model)["A"].matrix[0, 1]

    gradient = eqx.filter_grad(corner)({"A": tg.PDMat(S), "name": "prior"})
    assert_close(gradient["A"].matrix, [[0, 0.5], [0.5, 0]])


@both_modes
def test_rule_compiles_to_the_arithmetic_of_one_written_by_hand(forward_mode, optimised):
    def pullback(args, ct):
        a, v = args
        return jnp.outer(ct * v, v), 2 * ct * (a @ v)

    def function(a, v):
        return v @ (a @ v)

    by_hand = jax.custom_vjp(function)
    by_hand.defvjp(lambda *args: (function(*args), args), pullback)
    costs = [
        jax.jit(jax.value_and_grad(f, (0, 1)))
        .lower(np.eye(64), np.ones(64))
        .compile()
        .cost_analysis()
        for f in (by_hand, with_pullback(function, pullback, forward_mode))
    ]
    assert costs[0]["flops"] == costs[1]["flops"]
