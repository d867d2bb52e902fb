"""Bayesian linear regression on the diabetes data, by variational inference.

The data are from Efron, Hastie, Johnstone and Tibshirani (2004), as scikit-learn ships them.
The model is conjugate, so the best full-covariance ELBO is the exact log evidence.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_diabetes

import tangents as tg
from tangents.optim import keep_positive

PRIOR_VARIANCE, NOISE_VARIANCE, STEPS = 0.1, 0.5, 4000


def standardised(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


def elbo(q, X, y):
    prior = tg.MvNormal(0, tg.ScaledIdentity(PRIOR_VARIANCE, X.shape[1]))
    fit = tg.MvNormal(X @ q.mean, tg.ScaledIdentity(NOISE_VARIANCE, len(y))).log_prob(y)
    spread = tg.quad(q.cov, X).sum() / (2 * NOISE_VARIANCE)
    return fit - spread - tg.kl_divergence(q, prior)


def fit(name, q, X, y):
    optimizer = keep_positive(optax.adam(optax.exponential_decay(0.02, STEPS, 1e-3), b2=0.99))

    @jax.jit
    def step(q, state):
        loss, gradient = jax.value_and_grad(lambda q: -elbo(q, X, y))(q)
        updates, state = optimizer.update(gradient, state, q)
        return optax.apply_updates(q, updates), state, -loss

    state = optimizer.init(q)
    for i in range(STEPS + 1):
        q, state, value = step(q, state)
        if i % (STEPS // 4) == 0:
            print(f"{name:>15}  step {i:4}  ELBO {value:.5f}")
    return float(value)


def main():
    X, y = map(standardised, load_diabetes(return_X_y=True))
    rows, n = X.shape
    full = fit("full covariance", tg.MvNormal(0, tg.Cholesky(0.1 * jnp.eye(n))), X, y)
    diagonal = fit("diagonal", tg.MvNormal(0, tg.Diagonal(jnp.full(n, 0.01))), X, y)
    marginal = tg.LowRankPlusDiagonal(PRIOR_VARIANCE**0.5 * X, np.full(rows, NOISE_VARIANCE))
    evidence = float(tg.MvNormal(0, marginal).log_prob(y))
    print(f"\nexact log evidence     {evidence:.5f}")
    print(f"full-covariance ELBO   {full:.5f}")
    print(f"diagonal ELBO          {diagonal:.5f}  ({evidence - diagonal:.5f} lower)")
    return evidence, full, diagonal


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
