"""Hard inputs for KL, and exact answers for them that share no code with the library."""

from functools import partial

import mpmath
import numpy as np
import scipy.linalg

mpmath.mp.dps = 60
EXACT_UP_TO = 64
# Above that size, float64 is checked in x86's extended precision, which some machines lack.
HAS_EXTENDED = np.finfo(np.longdouble).eps < 1e-18


def conditioned(rng, n, condition):
    basis = np.linalg.qr(rng.normal(size=(n, n)))[0]
    return basis * np.geomspace(1, 1 / condition, n) @ basis.T


def kernel_matrix(rng, n, condition):
    """A squared-exponential kernel, with the noise that gives it this condition number."""
    x = np.sort(rng.uniform(0, 1, n))
    length = 0.6 / 20 ** rng.random()
    kernel = np.exp(-(((x[:, None] - x) / length) ** 2) / 2)
    return kernel / np.linalg.norm(kernel, 2) + np.eye(n) / condition


def draw_pair(rng, form, n, distance, dtype, condition=10, scale=1.0, make=conditioned):
    """Rounded `(mean, P, mean, Q)`. P is Q moved `distance` of the way to an unrelated matrix.

    Beyond a distance of 1, P is the unrelated matrix times or over the distance.
    """
    Q, other = (make(rng, n, condition) for _ in range(2))
    if form == "diagonal":
        Q, other = (np.diag(condition ** -rng.random(n)) for _ in range(2))
    P = Q + distance * (other - Q) if distance <= 1 else other * distance ** rng.choice([-1, 1])
    root = np.linalg.cholesky(Q)
    q_mean = root @ rng.normal(size=n)
    p_mean = q_mean + min(distance, 1) * root @ rng.normal(size=n) / 4
    store = {"dense": lambda A: (A + A.T) / 2, "cholesky": np.linalg.cholesky, "diagonal": np.diag}[
        form
    ]
    arrays = p_mean * scale**0.5, store(P * scale), q_mean * scale**0.5, store(Q * scale)
    return [x.astype(dtype) for x in arrays]


def _precise(x):
    if len(x) > EXACT_UP_TO:
        return np.asarray(x, np.longdouble)
    return np.vectorize(mpmath.mpf, otypes=[object])(np.asarray(x, float))


def _inverse_and_logdet(A):
    """By Gauss–Jordan elimination, which needs no pivoting on a positive definite matrix."""
    n, logdet = len(A), 0
    work = np.hstack([A, _precise(np.eye(n))])
    for j in range(n):
        logdet += (mpmath.log if A.dtype == object else np.log)(work[j, j])
        live = work[:, j : n + j + 1]
        pivot_row = live[j] / live[j, 0]
        live -= np.outer(live[:, 0], pivot_row)
        live[j] = pivot_row
    return work[:, n:], logdet


def _through_matrices(method, form, offset, p, q):
    if form != "cholesky":
        return method(offset, p, q)
    value, a, in_p, in_q = method(offset, p @ p.T, q @ q.T)
    return value, a, 2 * in_p @ p, 2 * in_q @ q


def _textbook(offset, P, Q):
    (Pp, p_logdet), (Pq, q_logdet) = _inverse_and_logdet(P), _inverse_and_logdet(Q)
    a = Pq @ offset
    value = (np.sum(Pq * P) - len(P) + offset @ a + q_logdet - p_logdet) / 2
    return value, a, (Pq - Pp) / 2, (Pq - Pq @ P @ Pq - np.outer(a, a)) / 2


def _by_eigenvalues(offset, P, Q):
    """For float32 inputs, whose difference float64 holds exactly."""
    Pp, Pq, D = np.linalg.inv(P), np.linalg.inv(Q), P - Q
    e, a = scipy.linalg.eigh(D, Q, eigvals_only=True), Pq @ offset
    value = (np.sum(e - np.log1p(e)) + offset @ a) / 2
    return value, a, Pp @ D @ Pq / 2, -(Pq @ D @ Pq + np.outer(a, a)) / 2


def _extended_matrices(offset, P, Q):
    """Good to five digits at κ = 1e12, where the bound asks for three."""
    (Pp, p_logdet), (Pq, q_logdet) = _inverse_and_logdet(P), _inverse_and_logdet(Q)
    change, a = Pq @ (P - Q), Pq @ offset
    terms = np.trace(change) + q_logdet - p_logdet
    in_p = (Pq - Pp) / 2 if terms > 1 else change @ Pp / 2
    if terms < 0.01:  # no eigenvalue of `change` exceeds 0.15, so the logarithm's series is short
        powers = {1: change, 2: change @ change}
        powers[3] = powers[2] @ change
        traces = {k: np.sum(powers[k // 2] * powers[k - k // 2].T) for k in range(2, 7)}
        terms = sum((-1) ** k * trace / k for k, trace in traces.items())
    return (terms + offset @ a) / 2, a, in_p, -(change @ Pq + np.outer(a, a)) / 2


def _extended_factors(offset, p, q):
    """Without forming the matrices, which would square the condition number."""
    inverse = _inverse_and_logdet(q)[0]
    change, z = inverse @ (p - q), inverse @ offset
    e = np.diag(change)
    value = (np.sum(change**2) + z @ z) / 2 + np.sum(e - np.log1p(e))
    in_q = -inverse.T @ (change + change.T + change @ change.T + np.outer(z, z))
    return value, inverse.T @ z, inverse.T @ change + np.diag(e / np.diag(p)), in_q


def exact_kl(form, p_mean, p, q_mean, q):
    """The value, then the gradient in each argument, in float64."""
    if len(p) <= EXACT_UP_TO:
        widen, method = _precise, partial(_through_matrices, _textbook, form)
    elif p.dtype == np.float32:
        widen, method = np.float64, partial(_through_matrices, _by_eigenvalues, form)
    else:
        widen, method = _precise, _extended_factors if form == "cholesky" else _extended_matrices
    p, q = (np.diag(A) if form == "diagonal" else A for A in (p, q))
    p_mean, p, q_mean, q = map(widen, (p_mean, p, q_mean, q))
    value, a, in_p, in_q = (np.asarray(x, float) for x in method(p_mean - q_mean, p, q))
    read = {"dense": np.asarray, "cholesky": np.tril, "diagonal": np.diag}[form]
    return [value, a, read(in_p), -a, read(in_q)]


def log_prob_by_scipy(mean, cov, x):
    """The value and gradients through `cho_solve`, in the precision of the arguments."""
    factor = scipy.linalg.cho_factor(cov, lower=True)
    a, precision = (
        scipy.linalg.cho_solve(factor, b) for b in (x - mean, np.eye(len(x), dtype=x.dtype))
    )
    value = (
        -((x - mean) @ a + len(x) * x.dtype.type(np.log(2 * np.pi))) / 2
        - np.log(np.diag(factor[0])).sum()
    )
    return [value, a, (np.outer(a, a) - precision) / 2, -a]


def exact_log_prob(mean, cov, x):
    if len(x) > EXACT_UP_TO and x.dtype == np.float32:
        return log_prob_by_scipy(*(v.astype(float) for v in (mean, cov, x)))
    offset, (precision, logdet) = _precise(x) - _precise(mean), _inverse_and_logdet(_precise(cov))
    a = precision @ offset
    log_two_pi = mpmath.log(2 * mpmath.pi) if a.dtype == object else np.log(2 * np.pi)
    value = -(offset @ a + logdet + len(x) * log_two_pi) / 2
    return [np.asarray(v, float) for v in (value, a, (np.outer(a, a) - precision) / 2, -a)]


def errors(actual, exact, dtype):
    """The relative error of the value, and the worst normwise one of the gradients, in u."""

    def relative(a, b):
        size = np.max(np.abs(b))  # taken out first, so that the norms cannot overflow
        if size == 0:
            return np.inf if np.any(a) else 0
        return np.linalg.norm((np.asarray(a, float) - b) / size) / np.linalg.norm(b / size)

    value, *gradients = (
        relative(a, b) / np.finfo(dtype).eps for a, b in zip(actual, exact, strict=True)
    )
    return np.array([value, np.max(gradients)])
