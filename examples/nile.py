"""A local-level model of the Nile's annual flow, whose first differences have a banded covariance.

The data are from Cobb (1978), as statsmodels ships them. The reference variances are Durbin and
Koopman's.
"""

import jax.numpy as jnp
from statsmodels.datasets import nile

import tangents as tg


def log_likelihood(variances, differences):
    noise, level = variances.diag
    bands = jnp.outer(jnp.array([2 * noise + level, -noise]), jnp.ones(len(differences)))
    return tg.MvNormal(0, tg.SymmetricBanded(bands)).log_prob(differences)


def main():
    differences = nile.load_pandas().data["volume"].diff().dropna()
    reference = float(log_likelihood(tg.Diagonal([15099, 1469.1]), differences))
    found = tg.fit(log_likelihood, tg.Diagonal([1, 1]), differences)
    print(f"At the published variances, 15099 and 1469.1, it is {reference:.4f}.\n{found}")
    return reference, *found.parameters.diag


if __name__ == "__main__":
    main()
