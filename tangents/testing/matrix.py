"""Each operation on a matrix type against the same operation on its dense twin."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tangents.core.batching import MATRIX, vectorize
from tangents.core.conversions import to_dense
from tangents.core.registry import lookup
from tangents.core.trees import is_inexact, split
from tangents.distributions.free.roles import has_hook
from tangents.distributions.normal import MvNormal
from tangents.kernels.arrays import adjoint, cast, matmul
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.definite import definite as as_covariance
from tangents.matrices.abstract.linear import is_real
from tangents.matrices.dispatch import algebra
from tangents.matrices.dispatch.algebra import add, congruence, scale
from tangents.matrices.inverse import Inverse
from tangents.rules import linalg
from tangents.testing.compare import assert_close, coarsest_epsilon, errors_as_failures, floats
from tangents.testing.declarations import check_costs, check_traits
from tangents.testing.projection import dense_gradient
from tangents.testing.sampling import random_tangent

# For each name: the operation on the type, and on the dense twin.
Operations = dict[str, tuple[Callable[[Any], Any], Callable[[Array], Array]]]


def _diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def _bands(a: Array) -> Array:
    below = jnp.diagonal(jnp.roll(jnp.tril(a, -1), -1, axis=-2), axis1=-2, axis2=-1)
    return jnp.stack([_diagonal(a), below], axis=-2)


def _unbalanced(A: AbstractMatrix) -> Array:
    def single(A: AbstractMatrix) -> Array:
        matrix, unit, total = A.balanced_form()
        scale = jnp.exp2(unit.astype(total.dtype)).astype(A.dtype)
        dense = scale[:, None] * to_dense(matrix) * scale[None]
        return dense * jnp.exp2(total - jnp.sum(unit, dtype=total.dtype)).astype(A.dtype)

    return vectorize(single, MATRIX)(A)


def _squared(root: AbstractMatrix) -> Array:
    return matmul(to_dense(root), adjoint(to_dense(root)))


def _covariance_overrides(A: AbstractMatrix) -> Operations:
    """The overrides that only a covariance uses, for those of them that the type has."""
    n = A.matrix_shape[0]
    checks: Operations = {}

    def marginal(indices: Any, represent: Callable[[Any], Any], A: Any) -> Any:
        return MvNormal(0, represent(A), validate=False).marginal(indices).cov

    def block(indices: Any, represent: Callable[[Any], Any], a: Array) -> Array:
        return represent(a)[..., indices, :][..., indices]

    forms: dict[str, Any] = {
        "marginal_form": (lambda A: A, lambda a: a),
        "marginal_precision": (Inverse, jnp.linalg.inv),
    }
    for (name, (ours, dense)), i in product(forms.items(), (slice(n // 2, n), np.arange(n)[::-2])):
        if A.implements(name) and is_real(A):
            checks[f"{name}({i})"] = partial(marginal, i, ours), partial(block, i, dense)
    if A.implements("smooth_root"):
        checks["smooth_root, squared,"] = (
            lambda A: _squared(as_covariance(A).smooth_root()),
            lambda a: a,
        )
    if A.implements("semidefiniteness"):
        checks["semidefiniteness"] = (
            lambda A: A.semidefiniteness().astype(A.dtype),
            lambda a: jnp.ones(a.shape[:-2], a.dtype),
        )
    if A.implements("positive_step"):
        checks["positive_step, to first order,"] = (
            lambda A: _step_error(A) + to_dense(A),
            lambda a: a,
        )
    return checks


def _step_error(A: AbstractMatrix) -> Array:
    """How the derivative of `positive_step` differs from that of adding the fields."""
    leaves, rebuild = split(A, is_inexact)
    direction = floats(random_tangent(jax.random.key(0), A))

    def difference(size: Array) -> Array:
        step = [t * size.astype(t.dtype) for t in direction]
        moved = A.positive_step(rebuild(step))
        added = rebuild([x + t for x, t in zip(leaves, step, strict=True)])
        return to_dense(added if moved is None else moved) - to_dense(added)

    return jax.jacfwd(difference)(jnp.zeros((), jnp.finfo(A.dtype).dtype))


def _operations(
    A: AbstractMatrix, key: PRNGKeyArray, definite: bool
) -> tuple[Operations, Operations]:
    """The operations whose gradients are checked too, and the rest."""
    (*batch, m, n), dtype = A.shape, A.dtype
    X = jax.random.normal(key, (*batch, n, 2), dtype)
    x, rows, columns = X[..., 0], jnp.arange(m)[::-1], jnp.arange(m) // 2 % n

    def form(a: Array) -> Array:
        return matmul(adjoint(X), matmul(a, X))[..., 0, 0]

    inv = jnp.linalg.inv
    differentiated: Operations = {"A @ X": (lambda A: A @ X, lambda a: matmul(a, X))}
    rest: Operations = {
        "diag": (linalg.diag, _diagonal),
        "entries": (lambda A: A.entries(rows, columns), lambda a: a[..., rows, columns]),
        "A.mT": (lambda A: A.mT, lambda a: a.mT),
        "A.H": (lambda A: A.H, adjoint),
        "add": (lambda A: add(A, A), lambda a: 2 * a),
        "scale": (lambda A: scale(A, 3), lambda a: 3 * a),
    }
    if m == n:
        differentiated |= {
            "trace": (linalg.trace, lambda a: _diagonal(a).sum(-1)),
            "quad": (lambda A: linalg.quad(A, x), form),
        }
        rest |= {
            "lower_bands": (lambda A: A.lower_bands(1), _bands),
            "the balanced form": (_unbalanced, lambda a: a),
            "congruence": (
                lambda A: congruence(A, X.mT),
                lambda a: matmul(X.mT, matmul(a, X.conj())),
            ),
        }
    if A.matrix_traits.may_be_singular:
        rest["R Rᴴ, for its root,"] = (lambda A: _squared(A.root()), lambda a: a)
        rest |= {k: v for k, v in _covariance_overrides(A).items() if "step" not in k}
    traits = A.matrix_traits
    if A.implements("sparse_form"):
        rest["sparse_form"] = (lambda A: A.sparse_form() or A, lambda a: a)
    if m == n and (definite or not (traits.may_be_singular or traits.solved_as_definite)):
        differentiated |= {
            "solve": (lambda A: linalg.solve(A, X), lambda a: matmul(inv(a), X)),
            "logdet": (linalg.logdet, lambda a: jnp.linalg.slogdet(a)[1]),
            "invquad": (lambda A: linalg.invquad(A, x), lambda a: form(inv(a))),
        }
        rest |= {
            "Inverse": (Inverse, inv),
            "inverse_entries": (
                lambda A: A.inverse_entries(rows, columns),
                lambda a: inv(a)[..., rows, columns],
            ),
            "inv": (algebra.inv, inv),
            "inverse_diagonal": (lambda A: A.inverse_diagonal(), lambda a: _diagonal(inv(a))),
            "inverse_bands": (lambda A: A.inverse_bands(1), lambda a: _bands(inv(a))),
        }
    if definite:

        def root_squared(A: Any) -> Array:
            identity = jnp.eye(n, dtype=dtype).reshape(n, *[1] * len(batch), n)
            root = jnp.moveaxis(linalg.unwhiten(A, identity), 0, -1)
            return matmul(root, adjoint(root))

        rest |= _covariance_overrides(A)
        differentiated["cholesky"] = (linalg.cholesky, jnp.linalg.cholesky)
        rest["R Rᴴ, for the R of unwhiten,"] = (root_squared, lambda a: a)
        rest["whiten after unwhiten"] = (
            lambda A: linalg.whiten(A, linalg.unwhiten(A, x)),
            lambda _: x,
        )
    return differentiated, rest


def _pairs(A: AbstractMatrix, key: PRNGKeyArray, definite: bool) -> dict[str, tuple[Any, Any]]:
    differentiated, rest = _operations(A, key, definite)
    leaves, rebuild = split(A, is_inexact)

    def loss(operation: Callable[[Any], Any], A: Any) -> Array:
        result = cast(to_dense(operation(A)), dtype)
        return jnp.sum(result * jax.random.normal(key, result.shape, dtype)).real

    dtype = A.dtype
    pairs = {
        name: (to_dense(ours(A)), dense(to_dense(A)))
        for name, (ours, dense) in (differentiated | rest).items()
    }
    for name, (ours, dense) in differentiated.items():
        gradient = jax.grad(lambda leaves, ours=ours: loss(ours, rebuild(leaves)))(leaves)
        pairs[f"The gradient of {name}"] = gradient, dense_gradient(partial(loss, dense), A)
    return pairs


def _unconstrained_leaves(A: AbstractMatrix) -> list[int]:
    """The places of the leaves that are in no value with a constraint or retraction of its own."""

    def is_held(x: Any) -> bool:
        return x is not A and (has_hook(x) or lookup(x).constrain is not None)

    parts = jax.tree.leaves(A, is_leaf=is_held)
    held = [is_held(part) for part in parts for _ in floats(part)]
    return [i for i, is_fixed in enumerate(held) if not is_fixed]


def _invalid_candidates(A: AbstractMatrix, seed: int) -> Iterator[AbstractMatrix]:
    """Values of the type that may be indefinite: with fields negated, magnified, or both.

    A constrained field stays as it is, since no step takes it off its manifold.
    """
    leaves, rebuild = split(A, is_inexact)
    rng = np.random.default_rng(seed)
    free = _unconstrained_leaves(A)
    choices = [free, *([i] for i in free)]
    for chosen, factor in product(choices, (-1, -30, 30, *[None] * 5)):
        yield rebuild(
            [
                x
                * np.asarray(
                    factor or rng.choice([-30, -1, 1, 30], np.shape(x)), jnp.result_type(x)
                )
                if i in chosen
                else x
                for i, x in enumerate(leaves)
            ]
        )


def _check_invalid_values(A: AbstractMatrix, seed: int) -> None:
    """Validation and `keep_positive` know an invalid covariance by its `logdet` alone."""
    evaluate = eqx.filter_jit(lambda A: (to_dense(A), linalg.logdet(A)))
    for candidate in _invalid_candidates(A, seed):
        dense, logdet = map(np.asarray, evaluate(candidate))
        if not np.isfinite(dense).all():
            continue
        spectrum = np.linalg.eigvalsh(dense)
        indefinite = spectrum[..., 0] < -(coarsest_epsilon(A) ** 0.5) * np.abs(spectrum).max(-1)
        if np.any(indefinite & np.isfinite(logdet)):
            raise AssertionError(
                f"The logdet of {type(A).__name__} is finite, {logdet}, for the fields "
                f"{floats(candidate)}, whose matrix has the eigenvalue {spectrum.min():.3g}. It "
                "must be NaN or infinite wherever the matrix is not positive definite, or an "
                "invalid covariance will pass for a valid one."
            )


def _is_definite(dense: np.ndarray, A: AbstractMatrix) -> bool:
    spectrum = np.linalg.eigvalsh(dense)
    rounding = 100 * coarsest_epsilon(A) * spectrum[..., -1:] * A.matrix_traits.may_be_singular
    return bool(np.all(spectrum > rounding))


def check_matrix(
    A: AbstractMatrix, *, definite: bool | None = None, rtol: float | None = None, seed: int = 0
) -> None:
    """Check every operation on `A`, and the gradients of those with rules, against `to_dense(A)`.

    What the type declares is checked too: its `matrix_traits` against the dense array, and its
    `method_costs` against the traced programs. Those show a false cost only if the example is large
    enough to tell an n × n array from the fields: n² must be over four times their size.

    For a definite type, fields that make it indefinite are tried. Its `logdet` must not be finite
    there.

    Args:
        A: A small, well-conditioned matrix, or a batch of them.
        definite: Whether to check `cholesky` and whitening. By default they are checked if `A`
            is Hermitian and positive definite.
        rtol: By default the square root of the machine epsilon.
        seed: Chooses the vectors that `A` acts on.

    Examples:
        >>> import tangents as tg
        >>> from tangents.testing import check_matrix
        >>> check_matrix(tg.Diagonal([1, 2]))
    """
    rtol = rtol or coarsest_epsilon(A) ** 0.5
    with errors_as_failures():
        dense = np.asarray(to_dense(A))
        if (A.shape, A.dtype) != (dense.shape, dense.dtype):
            raise AssertionError(
                f"A is {A.dtype}{A.shape}, but its twin is {dense.dtype}{dense.shape}."
            )
        if definite is None:
            definite = A.matrix_traits.hermitian and _is_definite(dense, A)
        check_traits(A, dense, rtol)
        check_costs(A, definite)
        with jax.default_matmul_precision("highest"):
            pairs = eqx.filter_jit(lambda A, key: [*_pairs(A, key, definite).items()])(
                A, jax.random.key(seed)
            )
    for what, (actual, expected) in pairs:
        assert_close(f"{what} of {type(A).__name__}", actual, expected, rtol, floor=rtol)
    if A.matrix_traits.definite and not A.stored_parts:
        _check_invalid_values(A, seed)
