import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

import tangents as tg
from tests.zoo import S

x = jnp.ones(3)


def on(device):
    return jax.device_put(x, jax.devices()[device])


@pytest.mark.parametrize(
    ("kind", "primal", "tangent", "words"),
    [
        ("tree", (x, x), (x,), "length"),
        ("tree", tg.Diagonal(x), jnp.eye(3), "a Diagonal.*array.*project"),
        ("field", {"mean": x}, {"maen": x}, "mean.*maen"),
        ("shape", x, x[:, None], r"\(3,\).*\(3, 1\)"),
        ("dtype", x, x.astype("float32"), "float64.*float32"),
        ("dtype", jnp.arange(3), x, "float0"),
        ("device", on(0), on(1), "device_put"),
        ("layout", x, BCOO.fromdense(x), "dense.*sparse"),
    ],
)
def test_check_tangent_tells_faults_apart(kind, primal, tangent, words):
    with pytest.raises(tg.TangentMismatchError, match=words) as caught:
        tg.check_tangent({"q": primal}, {"q": tangent})
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.kind, error.path) == (kind, "['q']")
    assert isinstance(error, ValueError)


@pytest.mark.parametrize(
    ("kind", "primal", "cotangent", "words"),
    [
        ("shape", x, x[:, None], r"\(3,\).*\(3, 1\)"),
        ("shape", x, tg.Thunk(lambda: x) + jnp.ones(1), r"\(1,\)"),
        ("shape", tg.Diagonal(x), tg.Outer(x[:2], x), r"\(3, 3\).*\(2, 3\)"),
        ("shape", tg.Diagonal(x), x, r"\(3, 3\).*\(3,\)"),
        ("field", tg.PDMat(S), tg.Structural(factor=S), "'matrix', 'chol'.*'factor'"),
        ("field", {"mean": x}, {"maen": x}, "mean.*maen"),
        ("tree", tg.Triangular(S), tg.Triangular(S, lower=False), "Natural"),
        ("tree", tg.Inverse(tg.PDMat(S)), tg.Inverse(tg.Diagonal([1, 2])), "Natural"),
        ("tree", tg.ScaledIdentity(1, 2), tg.Structural.of(tg.ScaledIdentity(1, 3)), "static"),
        ("tree", {"a": x}, tg.Natural(S), "register"),
        ("tree", x, tg.Structural(a=x), "an array"),
        ("dtype", x, np.array(["a", "b", "c"]), "numbers"),
        ("device", on(0), on(1), "device_put"),
    ],
)
def test_project_guesses_nothing(kind, primal, cotangent, words):
    with pytest.raises(tg.TangentMismatchError, match=words) as caught:
        tg.project(primal, cotangent)
    assert caught.value.kind == kind


def test_path_reaches_the_innermost_field():
    primal = {"q": tg.MvNormal(0, tg.Cholesky(S))}
    with pytest.raises(tg.TangentMismatchError, match=r"\['q'\]\.cov\.factor"):
        tg.project(primal, {"q": tg.Structural(cov=tg.Structural(factor=x))})


def test_pushforward_takes_field_tangents_only():
    with pytest.raises(tg.TangentError, match="project_tangent"):
        tg.pushforward(tg.PDMat(S), S)
    with pytest.raises(tg.TangentError, match="only in a cotangent"):
        tg.pushforward(tg.PDMat(S), tg.Structural(chol=S))


def test_least_squares_has_a_limit():
    A = tg.Kronecker(np.eye(40), np.eye(40))
    with pytest.raises(tg.TangentError, match=r"Kronecker.*limit"):
        jax.eval_shape(tg.to_natural, A, A)
