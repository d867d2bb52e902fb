"""The programs behind the first calls in docs/speed.md, whose size is what a user waits for."""

import jax
import numpy as np
import pytest

import tangents as tg
from benchmarks.workloads import Job, inputs, tangents_function
from tangents.processes import Matern
from tests.zoo import equations

# The most traced operations, and calls of compiled kernels once XLA has merged equal ones.
PROGRAMS = {
    "dense KL": (Job("kl", 200), 150, 1),
    "large KL": (Job("kl", 1024), 150, 1),
    "low-rank log_prob": (Job("low-rank log_prob", 1000, width=5), 500, 3),
    "low-rank KL": (Job("low rank/low rank", 1000, width=5), 1800, 11),
    "Kronecker KL": (Job("Kronecker/Kronecker", 600, width=20), 600, 2),
    "filter": (Job("Cholesky", 4), 2000, 30),
}


def value_and_gradients(job):
    return jax.value_and_grad(lambda arrays: tangents_function(job.work)(*arrays).sum())


@pytest.mark.parametrize("name", PROGRAMS)
def test_traced_program_is_small(name):
    job, most_operations, _ = PROGRAMS[name]
    assert len(equations(value_and_gradients(job), inputs(job))) <= most_operations


@pytest.mark.covering("*dense KL*", "*log_prob*", "*Kronecker*")
@pytest.mark.parametrize("name", PROGRAMS)
def test_factorisations_are_not_repeated(name, optimised):
    job, _, most_calls = PROGRAMS[name]
    text = jax.jit(value_and_gradients(job)).lower(inputs(job)).compile().as_text()
    assert 0 < text.count('custom_call_target="tangents_kernel') <= most_calls


@pytest.mark.covering("*laplace*")
@pytest.mark.parametrize(("call", "most_loops"), [("laplace", 600), ("variational", 850)])
def test_search_on_a_series_compiles_few_loops(call, most_loops, optimised):
    """The wait for XLA follows this count."""

    def value(x, times):
        p = tg.MvNormal(0, Matern(1.5, x[0], x[1]).covariance(times))
        return getattr(p, call)(None, jax.nn.log_sigmoid)[1]

    text = jax.jit(jax.grad(value)).lower(np.ones(2), np.arange(50.0)).compile().as_text()
    assert 0 < text.count(" fusion(") <= most_loops
