"""The checkers must fail on what is wrong."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tangents.testing import check_matrix, check_projection, check_rule, random_tangent
from tests.zoo import S, Toeplitz, assert_close

x = jnp.array([0.3, 0.7])


def sine(pullback, forward_mode=True, forward=jnp.sin):
    f = tg.custom_vjp(lambda x: jnp.sin(x), forward_mode=forward_mode)
    f.defvjp(lambda x: (forward(x), x), lambda x, ct: (pullback(x, ct),))
    return f


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (sine(lambda x, ct: 1.0001 * ct * jnp.cos(x)), "The derivative in reverse mode"),
        (sine(lambda x, ct: ct * jnp.cos(x) + 1), "not linear"),
        (sine(lambda x, ct: jnp.abs(ct) * jnp.cos(x), False), "not linear"),
        (sine(lambda x, ct: ct * jax.lax.stop_gradient(jnp.cos(x))), "second derivative"),
        (sine(lambda x, ct: ct * jnp.cos(x), forward=jnp.cos), "forward function"),
        (sine(lambda x, ct: ct * jnp.nan), "nan"),
        (sine(lambda x, ct: ct[:1]), "shape"),
    ],
)
def test_check_rule_catches(rule, words):
    with pytest.raises(AssertionError, match=words):
        check_rule(lambda x: 2 * rule(x), x)


def test_check_rule_catches_a_conjugate_and_a_lost_factor():
    with pytest.raises(AssertionError, match="argument 0"):
        check_rule(sine(lambda x, ct: ct * jnp.cos(x).conj()), np.array([1 + 1j]))
    f = tg.custom_vjp(lambda y, A: y * tg.trace(A))
    f.defvjp(
        lambda y, A: (f(y, A), (y, A)),
        lambda r, ct: (ct * tg.trace(r[1]), tg.Structural(scale=ct * r[0])),
    )
    with pytest.raises(AssertionError, match="argument 1"):
        check_rule(f, 2.0, tg.ScaledIdentity(1, 3))


def test_check_rule_catches_a_wrong_batching_rule():
    reverse = jax.custom_batching.custom_vmap(lambda x: x)
    reverse.def_vmap(lambda size, batched, x: (x[::-1], True))
    with pytest.raises(AssertionError, match="vmap"):
        check_rule(sine(lambda x, ct: ct * jnp.cos(reverse(x)), False), x, order=1)


def test_check_rule_passes_a_right_rule_and_can_demand_forward_mode():
    rule = sine(lambda x, ct: ct * jnp.cos(x), False)
    check_rule(rule, x.astype("float32"))
    with pytest.raises(AssertionError, match="no forward mode"):
        check_rule(rule, x, forward_mode=True)


def test_check_projection_catches():
    class Scale(eqx.Module):
        s: jax.Array

    tg.register(
        Scale, embed=lambda x: x.s * jnp.eye(3), project=lambda _, G: Scale(jnp.trace(G) / 3)
    )
    with pytest.raises(AssertionError, match="The law"):
        check_projection(Scale(jnp.array(2.0)))
    tg.register(Scale, constrain=lambda _, g: Scale(g.s / 2))
    with pytest.raises(AssertionError, match="twice"):
        check_projection(Scale(jnp.array(2.0)))


@pytest.mark.parametrize(
    ("method", "wrong", "words"),
    [
        ("logdet", lambda A: jnp.log(A.column[0]), "^logdet"),
        ("positive_step", lambda A, t: type(A)(A.column + t.column / 2), "^positive_step"),
        ("marginal_form", lambda A, i: tg.ScaledIdentity(1, len(i)), "^marginal_form"),
        ("inverse_diagonal", lambda A: 1 / A.diagonal(), "^inverse_diagonal"),
        (
            "matmul_columns",
            lambda A, x: jax.lax.stop_gradient(A.to_dense()) @ x,
            "gradient of A @ X",
        ),
    ],
)
def test_check_matrix_catches(method, wrong, words):
    with pytest.raises(AssertionError, match=words):
        check_matrix(type("Wrong", (Toeplitz,), {method: wrong})(jnp.array([2.0, 1])))


def test_check_matrix_catches_a_logdet_that_ignores_the_sign():
    unsigned = type(
        "Unsigned", (Toeplitz,), {"logdet": lambda A: jnp.linalg.slogdet(A.to_dense())[1]}
    )
    with pytest.raises(AssertionError, match="must be NaN or infinite"):
        check_matrix(unsigned(jnp.array([2.0, 1])))


def test_random_tangent_is_valid_for_each_type():
    t = random_tangent(
        jax.random.key(0), {"a": tg.PDMat(S), "b": tg.Cholesky(S), "n": np.arange(2)}
    )
    assert_close(t["a"].matrix, t["a"].matrix.T)
    assert (t["b"].factor != 0).tolist() == [[True, False], [True, True]]
    assert t["n"].dtype == jax.dtypes.float0
