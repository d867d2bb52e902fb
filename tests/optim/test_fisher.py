"""Fisher gradients against the dense information ½ tr(Σ⁻¹ ∂Σ Σ⁻¹ ∂Σ), and whole descents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import tangents as tg
from tangents.optim import fisher_descent, fisher_gradient, register_fisher
from tests.optim.test_optim import one_step, stepper
from tests.zoo import Maker, Toeplitz, assert_close, graph, largest_array, twin

pytestmark = pytest.mark.usefixtures("standard_promotion")
N = tg.MvNormal


def moments(q):
    """The means and dense covariances of the members of a batch with at most one axis."""
    count = max(q.batch_shape, default=0)
    members = [jax.tree.map(lambda x, i=i: x[i % len(x)], q) for i in range(count)] or [q]
    return jnp.stack([x.mean for x in members]), jnp.stack([twin(x.cov) for x in members])


@jax.jit
def information(q):
    point, unravel = ravel_pytree(q)
    of_mean, of_cov = jax.jacfwd(lambda x: moments(unravel(x)))(point)
    precision = jnp.linalg.inv(moments(q)[1])
    relative = jnp.einsum("bij,bjkp->bikp", precision, of_cov)
    of_means = jnp.einsum("bip,bij,bjq->pq", of_mean, precision, of_mean)
    return of_means + jnp.einsum("bijp,bjiq->pq", relative, relative) / 2


def gradient_for(q):
    """That of some function of the Gaussian, and the information."""
    F, (point, unravel) = np.asarray(information(q)), ravel_pytree(q)
    return unravel(jnp.asarray(F @ np.cos(np.arange(point.size) ** 2), point.dtype)), F


def flat(tree):
    return ravel_pytree(tree)[0]


class Logs(tg.AbstractPDMatrix):
    logs: jax.Array

    def to_dense(self):
        return jnp.diag(jnp.exp(self.logs))


SPECIAL = {
    "array": lambda m: tg.Kronecker(m.spd(2), m.scaled(3)),
    "nested": lambda m: tg.Kronecker(m.kronecker(4), m.diagonal(2)),
    "rank too high": lambda m: m.low_rank(4, 3),
    "zero variance": lambda m: tg.LowRankPlusDiagonal(m.normal(8, 2), np.arange(8.0)),
    "zero column": lambda m: tg.LowRankPlusDiagonal(m.normal(8, 2) * [1, 0], m.positive(8)),
    "zero factor": lambda m: tg.LowRankPlusDiagonal(np.zeros((8, 2)), m.positive(8)),
}
NAMES = ["dense", "cholesky", "diagonal", "scaled", "low_rank", "kronecker", "blocks", "banded"]
NAMES += ["chain", "ragged", "sparse", "toeplitz", "quasiseparable", "noisy_grid", "semidefinite"]
NAMES += ["wide_factor", "seen_in_part", "inverse_low_rank", "inverse_sparse", "inverse_dense"]


@pytest.mark.covering("cholesky", "low_rank", "kronecker", "toeplitz")
@pytest.mark.parametrize("name", [*NAMES, *SPECIAL])
def test_it_is_the_pseudo_inverse(name):
    q = N(0, SPECIAL[name](Maker())) if name in SPECIAL else Maker().gaussian(name, 6)
    g, F = gradient_for(q)
    found = fisher_gradient(q, g)
    assert jax.tree.structure(found) == jax.tree.structure(q)
    assert_close(F @ flat(found), flat(g), 1e-9)
    assert_close(flat(found), np.linalg.pinv(F, 1e-11, hermitian=True) @ flat(g), 1e-6)


@pytest.mark.whole
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", ["inverse_sparse", "quasiseparable", "low_rank", "banded"])
def test_many_fields_in_mixed_units(name, dtype):
    units = np.geomspace(0.01, 100, 30)
    cov = tg.congruence(Maker()(name, 30), tg.Diagonal(units))
    q = N(0, jax.tree.map(lambda x: jnp.asarray(x, dtype), cov))
    g = jax.jit(jax.grad(tg.kl_divergence))(q, N(0, tg.Diagonal((units**2).astype(dtype))))
    F = information(jax.tree.map(lambda x: x.astype(float), q))
    scales = np.where(np.diag(F) > 0, np.diag(F), 1) ** -0.5
    tolerance = 1e-7 if dtype == "float64" else 1e-3
    assert_close(scales * (F @ flat(fisher_gradient(q, g))), scales * flat(g), tolerance)


@pytest.mark.covering("mean")
@pytest.mark.parametrize("shared", ["nothing", "mean", "covariance", "factor"])
def test_batches_that_share_fields(shared):
    one, many = Maker(), Maker(batch=(2,))
    cov = (one if shared == "covariance" else many).diagonal(5)
    cov = tg.LowRankPlusDiagonal(one.normal(5, 1), cov.diag) if shared == "factor" else cov
    q = N((one if shared == "mean" else many).normal(5), cov)
    g, F = gradient_for(q)
    assert_close(F @ flat(fisher_gradient(q, g)), flat(g), 1e-9)


@pytest.mark.whole
@pytest.mark.parametrize("name", ["low_rank", "kronecker", "banded", "toeplitz"])
def test_derivatives_match_differences(name):
    q, target = Maker().gaussian(name, 6), Maker(1).gaussian("diagonal", 6)

    @jax.jit
    def step(h):
        moved = jax.tree.map(lambda x: x + h * jnp.cos(9 * x) / 9, q)
        return flat(fisher_gradient(moved, jax.grad(tg.kl_divergence)(moved, target))).sum()

    assert_close(jax.grad(step)(0.0), (step(1e-6) - step(-1e-6)) / 2e-6, 1e-6)


@pytest.mark.covering("low_rank", "inverse_banded")
@pytest.mark.parametrize("name", ["low_rank", "kronecker", "inverse_banded", "chain", "graph"])
def test_no_square_array(name):
    q = N(0, tg.inv(graph("grid", 1600)) if name == "graph" else Maker()(name, 1600))
    optimizer = fisher_descent(1.0)
    assert largest_array(lambda q: optimizer.update(q, optimizer.init(q), q), q) < 1600**2 / 8


def test_users_closed_form_serves_inside_a_composite():
    register_fisher(Logs)(lambda _, g: Logs(7 * g.logs))  # wrong, so that it shows
    q = N(0, tg.inv(tg.BlockDiagonal([Logs(jnp.zeros(2)), tg.Diagonal([1.0])])))
    found = fisher_gradient(q, jax.tree.map(jnp.ones_like, q))
    assert_close(flat(found.cov), np.array([7.0, 7, 2]))


def test_unconverged_solve_is_refused(monkeypatch):
    monkeypatch.setattr("tangents.kernels.conjugate_gradients.MOST_STEPS", 1)
    q = Maker().gaussian("low_rank", 9)
    g = jax.tree.map(jnp.cos, q)
    with pytest.raises(tg.TangentError, match=r"did not converge.*register_fisher"):
        fisher_gradient(q, g)
    assert np.isnan(jax.jit(fisher_gradient)(q, g).cov.diag).all()


def test_bad_input_names_its_cause():
    with pytest.raises(tg.TangentError, match="takes an MvNormal"):
        fisher_gradient(tg.Diagonal([1.0]), tg.Diagonal([1.0]))
    with pytest.raises(tg.TangentError, match="flat or restricted"):
        fisher_gradient(*[N(0, tg.Flat(2))] * 2)


def descended(q, target, steps, rate=1.0):
    optimizer = fisher_descent(rate)
    step, state = stepper(optimizer, lambda q: tg.kl_divergence(q, target)), optimizer.init(q)
    for _ in range(steps):
        q, state = step(q, state)
    return q


@pytest.mark.covering("toeplitz")
@pytest.mark.parametrize(
    "name",
    [
        "kronecker",
        "banded",
        "chain",
        "sparse",
        "toeplitz",
        "inverse_low_rank",
        "noisy_grid",
        "ragged",
        "quasiseparable",
    ],
)
def test_descent_reaches_a_target_of_another_scale(name):
    q = Maker().gaussian(name, 8)
    target = N(np.ones(8), jax.tree.map(lambda x: x * (1 + np.cos(9 * x) / 9), q.cov))
    for scale in (1e-3, 1e3):
        end = descended(
            N(0, tg.scale(q.cov, scale))
            if name != "toeplitz"
            else N(0, Toeplitz(scale * q.cov.column)),
            target,
            80,
            0.7,
        )
        # Most fields of a short Quasiseparable are nearly redundant, so its end is slow.
        assert tg.kl_divergence(end, target) < (1e-2 if name == "quasiseparable" else 1e-8)


def test_one_step_reaches_a_banded_posterior():
    name = "inverse_banded"
    target = Maker(1).gaussian(name, 6)
    end = one_step(
        fisher_descent(1.0), lambda q: tg.kl_divergence(q, target), Maker().gaussian(name, 6)
    )
    assert_close((end.mean, twin(end.cov)), (target.mean, twin(target.cov)))


@pytest.mark.whole
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_low_rank_descent_in_mixed_units(dtype):
    make, units = Maker(0, dtype), np.geomspace(0.1, 10, 30).astype(dtype)
    target = N(units, tg.congruence(make.low_rank(30, 3), tg.Diagonal(units)))
    start = N(0, tg.LowRankPlusDiagonal(make.normal(30, 3) / 1000, np.ones(30, dtype)))
    assert tg.kl_divergence(descended(start, target, 60), target) < 1e-6


@pytest.mark.whole
def test_descent_to_a_variance_at_zero_ends_at_the_constrained_optimum():
    factor, diag = np.array([[1.2], [0.6], [0.5], [0.4], [0.7]]), np.array([-0.05, 1, 1, 1, 1])
    target = N(0, factor @ factor.T + np.diag(diag))
    end = descended(N(0, tg.LowRankPlusDiagonal(np.ones((5, 1)), np.ones(5))), target, 200)
    g = jax.grad(tg.kl_divergence)(end, target).cov
    assert end.cov.diag[0] < 1e-9 < g.diag[0]
    assert_close((g.factor, g.diag[1:]), (0 * factor, np.zeros(4)), 1e-8)


@pytest.mark.whole
@pytest.mark.parametrize(
    "build",
    [
        lambda m: tg.BlockDiagonal([m.spd(2), tg.inv(m.banded(2, 1))]),
        lambda m: tg.BlockDiagonal(m.within(2).spd(2)),
        lambda m: tg.Inverse(tg.Kronecker(m.spd(2), m.spd(2))),
        lambda m: tg.Symmetric(m.spd(4)),
    ],
    ids=["listed", "stacked", "kronecker", "symmetric"],
)
def test_descent_with_plain_arrays_as_parts(build):
    q, target = N(0, build(Maker())), N(np.ones(4), build(Maker(1)))
    assert tg.kl_divergence(descended(q, target, 30), target) < 1e-10
