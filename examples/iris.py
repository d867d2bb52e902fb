"""One-factor analysis of the iris data in float32. At its optimum, one variance is exactly zero.

The data are Anderson's and Fisher's, as scikit-learn ships them.
"""

import jax
import numpy as np
import optax
from sklearn.datasets import load_iris

import tangents as tg
from tangents.optim import keep_positive

STEPS = 5000


def main():
    X = load_iris().data
    X = ((X - X.mean(axis=0)) / X.std(axis=0)).astype("float32")
    optimizer = keep_positive(optax.adam(0.01))

    def loss(cov):
        return -tg.MvNormal(0, cov).log_prob(X).mean()

    def step(carry, _):
        cov, state = carry
        updates, state = optimizer.update(jax.grad(loss)(cov), state, cov)
        return (optax.apply_updates(cov, updates), state), None

    start = tg.LowRankPlusDiagonal(np.full((4, 1), 0.5, "float32"), np.ones(4, "float32"))
    (cov, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=STEPS)
    # With no variance of its own, petal length is the factor, and the rest are regressions on it.
    residuals = 1 - np.corrcoef(X.T)[2, [0, 1, 3]] ** 2
    optimum = (4 * (1 + np.log(2 * np.pi)) + np.log(residuals).sum()) / 2
    print(f"mean negative log-likelihood {loss(cov):.6f}; the optimum is {optimum:.6f}")
    print("variances", cov.diag)
    return float(loss(cov)), cov


if __name__ == "__main__":
    main()
