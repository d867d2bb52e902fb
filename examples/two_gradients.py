"""Draw the manual's first picture: a fit by the gradient of KL, and by its two terms added raw."""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import tangents as tg

TARGET = tg.MvNormal(0, [[2, 1.2], [1.2, 1]])


def loss(factor):
    return tg.kl_divergence(tg.MvNormal(0, tg.Cholesky(factor, lower=True)), TARGET)


def added_raw(factor):
    natural = tg.to_dense(tg.inv(TARGET.cov)) / 2  # of the trace, in the matrix
    structural = -jnp.diag(1 / jnp.diag(factor))  # of the log-determinant, in the factor
    return jnp.tril(natural + structural)


def main(path="two_gradients.png"):
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.4), sharey=True, layout="constrained")
    cases = [
        ("Each made canonical, then added", jax.grad(loss), "C0"),
        ("Added as they are", added_raw, "C3"),
    ]
    for panel, (title, gradient, colour) in zip(panels, cases, strict=True):
        panel.fill(*tg.to_dense(tg.cholesky(TARGET.cov)) @ circle, color="0.85", label="the target")
        factor, gradient = jnp.eye(2) / 2, jax.jit(gradient)
        for step in range(60):
            if step % 4 == 0:
                panel.plot(*factor @ circle, color=colour, alpha=0.25, linewidth=0.8)
            factor -= 0.04 * gradient(factor)
        panel.plot(*factor @ circle, color=colour, label=f"after 60 steps: KL {loss(factor):.2f}")
        panel.set(title=title, xlim=(-2.6, 2.6), ylim=(-2.9, 2.9), xticks=[], yticks=[])
        panel.legend(loc="upper left", frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
