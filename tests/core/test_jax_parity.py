"""A rule that is written for JAX gives the same result as one of ours."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

import tangents as tg
from tests.zoo import assert_close

libraries = pytest.mark.parametrize("library", [jax, tg], ids=["jax", "tangents"])
both_modes = pytest.mark.parametrize("forward_mode", [False, True])
ORDERS = {
    "grad": jax.grad,
    "jit of grad": lambda f: jax.jit(jax.grad(f)),
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
}
orders = pytest.mark.parametrize("gradient", ORDERS.values(), ids=ORDERS)


def scaled(x, *, by=2.0):
    return by * x


@libraries
def test_keyword_only_default(library):
    forward, reverse = library.custom_jvp(scaled), library.custom_vjp(scaled)
    forward.defjvps(lambda t, out, x: 5 * t)
    reverse.defvjp(lambda x: (reverse(x), None), lambda _, ct: (5 * ct,))
    for f in (forward, reverse):
        assert jax.value_and_grad(f)(3.0) == (6, 5)
        with pytest.raises((TypeError, tg.TangentError), match="by"):
            f(3.0, by=4.0)


@pytest.mark.parametrize(
    ("library", "gradient"), [(jax, jax.grad), *((tg, order) for order in ORDERS.values())]
)
def test_tracer_in_nondiff_argnums_is_a_constant(library, gradient):
    @partial(library.custom_jvp, nondiff_argnums=(0,))
    def f(c, x):
        return c["weight"] * x

    f.defjvp(lambda c, primals, tangents: (f(c, *primals), c["weight"] * tangents[0]))
    with jax.checking_leaks():
        assert gradient(lambda x: f({"weight": x}, x))(3.0) == 3


@pytest.mark.covering("grad-*", "jit of grad-False")
@both_modes
@orders
def test_pullback_may_have_a_tracer_in_nondiff_argnums_too(forward_mode, gradient):
    f = tg.custom_vjp(lambda x, c: c[1](c[0] * x), (1,), forward_mode=forward_mode)
    f.defvjp(lambda x, c: (f(x, c), None), lambda c, _, ct: (c[1](c[0] * ct),))
    with jax.checking_leaks():
        assert gradient(lambda x: f(x, (x, jnp.negative)))(3.0) == -3
        mapped = jax.vmap(gradient(lambda x, c: f(x, (c, jnp.negative))), (None, 0))
        assert_close(mapped(1.0, jnp.arange(3.0)), [0, -1, -2])


@libraries
@pytest.mark.parametrize("number", [3, True, 3.0])
def test_python_number_under_symbolic_zeros(library, number):
    def multiple(x, k):
        return x * jnp.asarray(k, x.dtype)

    reverse, forward = library.custom_vjp(multiple), library.custom_jvp(multiple)

    def fwd(x, k):
        assert isinstance(k, CustomVJPPrimal) and not k.perturbed
        return reverse(x.value, k.value), k.value

    def jvp(primals, tangents):
        assert isinstance(tangents[1], SymbolicZero)
        return forward(*primals), multiple(tangents[0], primals[1])

    reverse.defvjp(fwd, lambda k, ct: (multiple(ct, k), None), symbolic_zeros=True)
    forward.defjvp(jvp, symbolic_zeros=True)
    for f in (reverse, forward):
        assert jax.grad(f)(jnp.array(2.0), number) == float(number)


@libraries
def test_python_integer_output_has_a_symbolic_cotangent(library):
    def pullback(_, cts):
        assert isinstance(cts[1], SymbolicZero)
        return (2 * cts[0],)

    f = library.custom_vjp(lambda x: (2 * x, 7))
    f.defvjp(lambda x: (f(x.value), None), pullback, symbolic_zeros=True)
    assert jax.grad(lambda x: f(x)[0])(1.0) == 2


def stashing(library, **options):
    """The identity, whose pullback writes its cotangent to a Ref."""

    def pullback(ref, ct):
        ref[...] = ct
        return None, ct

    stash = library.custom_vjp(lambda ref, x: x, **options)
    stash.defvjp(lambda ref, x: (x, ref), pullback)
    return stash


@libraries
@orders
def test_pullback_writes_a_ref(library, gradient):
    stash, ref = stashing(library), jax.new_ref(jnp.zeros(()))
    assert gradient(lambda x, ref: 3 * stash(ref, x))(1.0, ref) == 3
    assert ref[...] == 3


@orders
def test_forward_mode_refuses_a_pullback_that_writes_a_ref(gradient):
    stash, ref = stashing(tg, forward_mode=True), jax.new_ref(jnp.zeros(()))
    with pytest.raises(tg.TangentError, match="Ref"):
        gradient(lambda x, ref: 3 * stash(ref, x))(1.0, ref)


@libraries
def test_forward_rule_reads_a_ref(library):
    f = library.custom_jvp(lambda ref, x: ref[...] * x)
    f.defjvp(lambda primals, dots: (f(*primals), primals[0][...] * dots[1]), symbolic_zeros=True)
    assert jax.jit(jax.grad(f, 1))(jax.new_ref(jnp.array(4.0)), 1.0) == 4


@libraries
def test_decorators_stack(library):
    f = library.custom_jvp(jax.custom_batching.custom_vmap(lambda x: x))
    f.defjvps(lambda t, out, x: t)
    f.def_vmap(lambda size, batched, x: (2 * x, True))
    assert_close(jax.vmap(f)(jnp.ones(2)), [2, 2])
