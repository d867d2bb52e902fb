"""Factor analysis of the wine data, by minimising a KL divergence to a low-rank Gaussian.

The data are from Forina and others, by way of the UCI repository, as scikit-learn ships them.
"""

import jax
import numpy as np
import optax
from sklearn.datasets import load_wine
from sklearn.decomposition import FactorAnalysis

import tangents as tg
from tangents.optim import keep_positive

FACTORS, STEPS = 2, 2000


def main():
    X = load_wine().data
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    rows, n = X.shape
    sample = tg.MvNormal(0, X.T @ X / rows)
    optimizer = keep_positive(optax.adam(optax.cosine_decay_schedule(0.05, STEPS)))

    def step(carry, _):
        cov, state = carry
        gradient = jax.grad(lambda cov: tg.kl_divergence(sample, tg.MvNormal(0, cov)))(cov)
        updates, state = optimizer.update(gradient, state, cov)
        return (optax.apply_updates(cov, updates), state), None

    start = tg.LowRankPlusDiagonal(
        np.random.default_rng(0).normal(size=(n, FACTORS)) / 4, np.ones(n)
    )
    (cov, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=STEPS)
    ours = float(tg.MvNormal(0, cov).log_prob(X).sum())
    theirs = FactorAnalysis(FACTORS, tol=1e-10, svd_method="lapack").fit(X).score(X) * rows
    print(f"log-likelihood {ours:.6f}; scikit-learn's FactorAnalysis gives {theirs:.6f}")
    return ours


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
