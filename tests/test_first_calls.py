"""The programs behind the first calls in docs/speed.md, whose size is what a user waits for."""

import jax
import pytest

from benchmarks.workloads import Job, inputs, tangents_function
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
