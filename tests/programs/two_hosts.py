"""One of two processes, each holding half of a batch: `two_hosts.py address rank`."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import tangents as tg


def loss(prior, covariances):
    return tg.kl_divergence(tg.MvNormal(1, covariances), tg.MvNormal(0, prior)).sum()


def main(address, rank):
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    factors = np.random.default_rng(0).normal(size=(9, 6, 12))
    prior, *covariances = factors @ factors.mT
    covariances = np.stack(covariances)

    sharding = NamedSharding(jax.sharding.Mesh(jax.devices(), "hosts"), PartitionSpec("hosts"))
    mine = slice(4 * rank, 4 * rank + 4)
    spread = jax.make_array_from_process_local_data(sharding, covariances[mine])
    gradient = jax.jit(jax.grad(loss, (0, 1)))
    in_prior, in_covariances = gradient(prior, spread)
    expected = gradient(prior, covariances)
    np.testing.assert_allclose(in_prior.addressable_data(0), expected[0], atol=1e-11)
    np.testing.assert_allclose(in_covariances.addressable_data(0), expected[1][mine], atol=1e-11)
    print("matches")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
