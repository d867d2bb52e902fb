"""Every operation of every type, lowered for CUDA and TPU at a large size; and their methods."""

import re
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

import tangents as tg
from tangents.kernels.xla.exponents import binary_exponent, power_of_two
from tangents.optim import fisher_gradient, retract
from tangents.processes import Matern
from tests.adversarial.platforms import accelerator_methods
from tests.zoo import STRUCTURES, Maker, assert_close, graph, twin

N, SIZE = tg.MvNormal, 4096
VECTOR = jax.ShapeDtypeStruct((SIZE,), float)
# A program is mostly text, of which each of the 12 rounds of a reduction has its own. A loop may
# run over a Kronecker factor or a grid's separator, which have about √n rows.
MOST_BYTES, MOST_STEPS = 10_000_000, 128


def terms(eta):
    return eta - jnp.exp(eta)


def noise(x):
    return tg.Diagonal(x * x)


def few_rows(x):
    return jnp.stack([x, x * x])


OPERATIONS = {
    "products": lambda A, x: (
        A @ x,
        tg.quad(A, x),
        tg.diag(A),
        tg.trace(A),
        tg.trace_product(A, noise(x)),
    ),
    "solves": lambda A, x: (tg.solve(A, x), tg.logdet(A), tg.invquad(A, x), tg.diag(tg.inv(A))),
    "roots": lambda A, x: (tg.whiten(A, x), tg.unwhiten(A, x)),
    "algebra": lambda A, x: (
        tg.add(A, noise(x)),
        tg.scale(A, 2),
        tg.congruence(A, noise(x)),
        tg.to_dense(A),
    ),
    "spectral": lambda A, x: (
        tg.sqrtmh(A),
        tg.eigh(A)[0],
        tg.wasserstein2(N(x, A), N(0, noise(x))),
    ),
    "density": lambda A, x: (
        N(0, A).log_prob(x),
        N(0, A).entropy(),
        N(0, A).variance(),
    ),
    "masked": lambda A, x: N(0, A).log_prob(x, observed=x > 0),
    "sample": lambda A, x: N(x, A).sample(jax.random.key(0)),
    "kl": lambda A, x: [tg.kl_divergence(N(x, A), N(0, B)) for B in (tg.scale(A, 2), noise(x))],
    "renyi": lambda A, x: tg.renyi_divergence(N(x, A), N(0, A), 0.5),
    "update": lambda A, x: (
        N(0, A).update(None, x, noise(x)),
        N(0, A).update(few_rows(x), x[:2], noise(x[:2]), dense=False),
    ),
    "parts": lambda A, x: (
        N(x, A).marginal(slice(SIZE // 2)),
        N(x, A).given(slice(2), x[:2]),
        N(x, A).affine(few_rows(x)),
        N(x, A).restrict(x[None]).variance(),
    ),
    "searches": lambda A, x: (
        N(x, A).laplace(None, terms)[1],
        N(x, A).variational(None, terms)[1],
        N(x, A).expected(None, terms),
    ),
    "free": lambda A, x: (
        tg.constrained(tg.unconstrained(A)),
        tg.log_jacobian(tg.unconstrained(A), of="fields"),
    ),
    "steps": lambda A, x: (retract(N(x, A), N(x, A)), fisher_gradient(N(x, A), N(x, A))),
}
TYPES = [*STRUCTURES, "chain"]
TYPES += ["noisy_grid", "quasiseparable", "semidefinite", "seen_in_part", "sparse"]
TYPES += [
    "inverse_cholesky",
    "inverse_low_rank",
    "inverse_banded",
    "inverse_chain",
    "inverse_sparse",
]


# These find the rank of a dense `Semidefinite`, and choose its pivots one at a time.
FIND_A_RANK = [
    ("semidefinite", x) for x in ("spectral", "sample", "update", "parts", "searches", "steps")
]
FIND_A_RANK += [("quasiseparable", x) for x in ("spectral", "parts")]


def shapes(name):
    """A large matrix that holds no numbers."""
    if name.startswith("inverse_"):
        return jax.eval_shape(tg.Inverse, shapes(name.removeprefix("inverse_")))
    if name == "sparse":
        return jax.eval_shape(lambda A: A, graph("grid", SIZE))
    make = Maker()
    make.spd = make.array = lambda n: jnp.zeros((n, n))
    with jax.numpy_rank_promotion("allow"):
        return jax.eval_shape(lambda: make(name, SIZE))


def lowered(function, *args):
    traced = jax.jit(function).trace(*args)
    return [traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "tpu")]


def longest_loop(text):
    """Among those whose length is known. A search stops by itself, and is not counted."""
    conditions = re.findall(r"cond \{(.*?)\} do \{", text, re.S)
    counted = [x for x in conditions if x.count(" = ") <= 2]
    return max(
        (int(k) for x in counted for k in re.findall(r"dense<(\d+)> : tensor<i", x)), default=0
    )


def constant_bytes(text):
    """Newer versions of JAX pass large constants in as arguments, and mark them."""
    inline = sum(map(len, re.findall(r'dense<"0x(\w*)">', text))) // 2
    passed = re.findall(r"tensor<([\dx]*)[a-z]+(\d+)> \{[^}]*jax.const = true", text)
    sizes = (
        prod(map(int, re.findall(r"\d+", shape))) * -(-int(bits) // 8) for shape, bits in passed
    )
    return inline + sum(sizes)


def assert_small_and_shallow(
    work, *args, is_sparse=False, is_job=False, most_steps=MOST_STEPS, has_jaxs_casts=False
):
    """A job, such as a search, holds many factorisations, and may have three times the text."""

    def total(*args):
        return sum(jnp.sum(y.astype(float)) for y in jax.tree.leaves(work(*args)))

    for_cuda, for_tpu = lowered(jax.value_and_grad(total, range(len(args))), *args)
    for text in (for_cuda, for_tpu):
        constants, size, steps = constant_bytes(text), len(text), longest_loop(text)
        assert constants < (2 * MOST_BYTES if is_sparse else SIZE)
        assert size < MOST_BYTES * (6 if is_sparse else 3 if is_job else 1)
        assert steps <= most_steps
        calls_back = "@lapack" in text or "callback" in text or "@tangents" in text
        assert not calls_back
    casts = re.findall(r"bitcast_convert.*[fi]64>", for_tpu)
    assert has_jaxs_casts or not casts  # in its random numbers, and in its newer `gammaln`


@pytest.mark.covering("dense-free", "dense-kl", "banded-solves", "noisy_grid-density")
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("name", TYPES)
def test_program_is_small_and_shallow(name, operation):
    assert_small_and_shallow(
        OPERATIONS[operation],
        shapes(name),
        VECTOR,
        is_sparse="sparse" in name,
        is_job=operation == "searches",
        most_steps=SIZE if (name, operation) in FIND_A_RANK else MOST_STEPS,
        has_jaxs_casts=operation in ("sample", "steps"),
    )


def level(x):
    return tg.StateSpace(N(0, tg.Flat(1)), [[1]], x[:1, None], [[1]], x[1:2, None])


def walk(x):
    precision = tg.Intrinsic(tg.SymmetricBanded(jnp.stack([2 * x, -x])), jnp.ones(SIZE))
    return N.from_precision(0, precision).restrict(x[None])


JOBS = {
    "likelihood": lambda x: level(x).log_prob(x, observed=x > 0),
    "filter": lambda x: level(x).filter(x),
    "smoother": lambda x: level(x).smooth(x).marginals,
    "prediction": lambda x: Matern(1.5, x[0], x[1]).predict(x, x, noise(x), 2 * x),
    "intrinsic": lambda x: walk(x).update(None, x, noise(x))[1],
    "flat": lambda x: N(0, tg.BlockDiagonal([tg.Flat(2), noise(x[2:])])).update(None, x, noise(x))[
        1
    ],
    "student": lambda x: tg.MvStudentT(x[0], 0, noise(x)).log_prob(x),
    "wishart": lambda x: tg.Wishart(2 * SIZE, noise(x)).log_prob(jnp.outer(x, x)),
}


@pytest.mark.whole
@pytest.mark.parametrize("name", JOBS)
def test_whole_job_is_small_and_shallow(name):
    has_gamma = name in ("student", "wishart") and jax.__version_info__ >= (0, 11)
    assert_small_and_shallow(JOBS[name], VECTOR, is_job=True, has_jaxs_casts=has_gamma)


def test_the_bounds_can_fail():
    text, _ = lowered(
        lambda x: jax.lax.scan(lambda c, y: (c + y, c), 0.0, x * np.arange(999.0))[1], jnp.ones(999)
    )
    assert (longest_loop(text), constant_bytes(text)) == (999, 8 * 999)


@pytest.mark.clears_caches
def test_exponents_without_bits_are_exact():
    exponents = np.arange(-1030, 1030, dtype="int32")
    powers = np.ldexp(1.0, exponents[8:-6])
    x = np.concatenate([powers, np.nextafter(powers[1:], 0), 1.5 * powers, [0, np.inf, np.nan]])
    work = jax.jit(lambda: (power_of_two(exponents, float), binary_exponent(-x)))
    by_bits = work()
    with accelerator_methods():
        jax.tree.map(np.testing.assert_array_equal, work(), by_bits)
    np.testing.assert_array_equal(by_bits[0][8:-6], powers)
    np.testing.assert_array_equal(by_bits[1][:-3], np.frexp(x[:-3])[1] - 1)


@pytest.mark.covering("float64-1")
@pytest.mark.parametrize("width", [0, 1, 3])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.clears_caches
def test_accelerators_method_for_an_indefinite_band(dtype, width):
    make = Maker(0, dtype)
    bands, b = make.normal(width + 1, 6), make.normal(6)
    bands[0] *= width == 0  # no pivot can stay on the diagonal

    def ours(A):
        return jnp.abs(tg.solve(A, b)).sum() + tg.logdet(A)

    def dense(A):
        return jnp.abs(jnp.linalg.solve(twin(A), b)).sum() + jnp.linalg.slogdet(twin(A))[1]

    def bend(logdet):
        return jax.jit(
            lambda x: (
                jax.jvp(jax.grad(logdet), (x,), (jnp.cos(x),))[1],
                jax.vjp(jax.grad(logdet), x)[1](x),
            )
        )(bands)

    with accelerator_methods():
        assert_close(
            *(jax.jit(jax.value_and_grad(f))(tg.SymmetricBanded(bands)) for f in (ours, dense))
        )
        exact = bend(lambda x: jnp.linalg.slogdet(twin(tg.SymmetricBanded(x)))[1])
        assert_close(bend(lambda x: tg.logdet(tg.SymmetricBanded(x))), exact)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("name", ["star", "tree", "chain"])
def test_sparse_triangle_takes_a_round_for_each_level(name, lower):
    nodes = np.arange(1, 512)
    parents = {"star": 0 * nodes, "tree": (nodes - 1) // 2, "chain": nodes - 1}[name]
    L = sp.coo_array((np.cos(nodes), (nodes, parents)), (512, 512)) + 2 * sp.eye_array(512)
    A, b = tg.SparseMatrix.from_matrix(L if lower else L.T), np.sin(np.arange(512.0))
    assert_close(jax.jit(tg.solve)(A, b), np.linalg.solve((L if lower else L.T).toarray(), b))
    assert longest_loop(lowered(tg.solve, A, b)[0]) <= {"star": 1, "tree": 9, "chain": 9}[name]


@pytest.mark.covering("sparse", "low_rank")
@pytest.mark.parametrize("name", [*TYPES, "inverse_dense"])
def test_linear_maps_can_be_transposed(name):
    A, x = Maker()(name, 6), jnp.arange(6.0)

    @jax.jit
    def both(A):
        maps = [lambda x, f=f: f(A, x) for f in (tg.whiten, tg.unwhiten, tg.solve, tg.matmul)]
        return [jax.linear_transpose(f, x)(x)[0] for f in maps], [
            jax.vmap(f)(jnp.eye(6)) @ x for f in maps
        ]

    assert_close(*both(A))
