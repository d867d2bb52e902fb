"""A local-level model of the Nile's annual flow, whose first differences have a banded covariance.

The data are from Cobb (1978), as statsmodels ships them. The reference variances are Durbin and
Koopman's.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from statsmodels.datasets import nile

import tangents as tg


def log_likelihood(variances, differences):
    noise, level = variances
    bands = jnp.outer(jnp.array([2 * noise + level, -noise]), jnp.ones(len(differences)))
    return tg.MvNormal(0, tg.SymmetricBanded(bands)).log_prob(differences)


def main():
    differences = nile.load_pandas().data["volume"].diff().dropna()
    reference = float(log_likelihood([15099, 1469.1], differences))
    loss = jax.jit(jax.value_and_grad(lambda logs: -log_likelihood(jnp.exp(logs), differences)))
    fit = scipy.optimize.minimize(loss, np.log([1e4, 1e4]), jac=True)
    noise, level = np.exp(fit.x)
    print(f"at the published variances, 15099 and 1469.1: {reference:.7f}")
    print(f"at the fitted ones, {noise:.0f} and {level:.1f}: {-fit.fun:.7f}")
    return reference, noise, level


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
