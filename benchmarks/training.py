"""A step of variational training in float32: a sample from q, and its KL to the prior.

The peer is the same mathematics by hand in plain JAX, with no checks and no change of units. The
loss is the KL plus half the sample's squared norm. Each side may draw with its own root, so only
the KL is compared.
"""

import numpy as np

MEMBERS, STEPS, STATE = 32, 100, 8


def _inputs(work):
    rng = np.random.default_rng(0)
    if work == "low-rank step":
        shape = 128, 32
        return [rng.normal(size=shape), rng.normal(size=(*shape, 4)) / 4, rng.uniform(1, 2, shape)]
    if work == "Kronecker step":
        factors = np.eye(64) + np.tril(rng.normal(size=(2, 64, 64))) / 64
        return [rng.normal(size=64**2), *factors]
    blocks = np.tile(2 * np.eye(STATE), (STEPS, 1, 1))
    below = -0.9 * np.linalg.qr(rng.normal(size=(STEPS - 1, STATE, STATE)))[0]
    shape = MEMBERS, STEPS * STATE
    return [blocks, below, rng.normal(size=shape), rng.uniform(1, 2, shape)]


def _ours(work, key, *arrays):
    import jax.numpy as jnp

    import tangents as tg

    def normal(mean, cov):
        return tg.MvNormal(mean, cov, validate=False)

    if work == "chain step":
        blocks, below, y, noise = arrays
        prior = normal(0, tg.Inverse(tg.BlockTridiagonal(blocks, below)))
        q = prior.condition(None, y, tg.Diagonal(noise))
    else:
        mean, a, b = arrays
        is_thin = work == "low-rank step"
        cov = tg.LowRankPlusDiagonal(a, b) if is_thin else tg.Kronecker(*map(tg.Cholesky, (a, b)))
        q, prior = normal(mean, cov), normal(0, tg.ScaledIdentity(jnp.ones(()), mean.shape[-1]))
    return q.sample(key), tg.kl_divergence(q, prior)


def _low_rank_by_hand(key, mean, factor, diag):
    import jax
    import jax.numpy as jnp

    (count, n, rank), scaled = factor.shape, factor / diag[..., None]
    own, shared = jnp.split(jax.random.normal(key, (count, n + rank)), [n], axis=1)
    sample = mean + jnp.sqrt(diag) * own + jnp.einsum("bnk,bk->bn", factor, shared)
    root = jnp.linalg.cholesky(jnp.eye(rank) + factor.mT @ scaled)
    logdet = jnp.log(diag).sum(1) + 2 * jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum(1)
    return sample, ((factor**2).sum((1, 2)) + (diag + mean**2 - 1).sum(1) - logdet) / 2


def _kronecker_by_hand(key, mean, a, b):
    import jax
    import jax.numpy as jnp

    a, b, n = jnp.tril(a), jnp.tril(b), len(a)
    sample = mean + (a @ jax.random.normal(key, (n, n)) @ b.T).ravel()
    logdet = 2 * n * jnp.log(jnp.abs(jnp.diag(a) * jnp.diag(b))).sum()
    return sample, ((a**2).sum() * (b**2).sum() + (mean**2 - 1).sum() - logdet) / 2


def _chain_by_hand(key, blocks, below, y, noise):
    """A block Cholesky factorisation forwards, then the mean, a draw and the variances backwards.

    The precisions differ by the diagonal 1 / noise, so the trace in KL needs only the variances.
    """
    import jax
    import jax.numpy as jnp
    from jax.scipy.linalg import solve_triangular

    blocks, below = (blocks + blocks.mT) / 2, jnp.pad(below, [(0, 1), (0, 0), (0, 0)])
    identity, zero = jnp.eye(STATE), jnp.zeros(STATE)

    def factorise(blocks, pulls):
        def step(carry, inputs):
            (left, whitened), (block, under, pull) = carry, inputs
            root = jnp.linalg.cholesky(block - left @ left.T)
            inverse = solve_triangular(root, identity, lower=True)
            carry = under @ inverse.T, inverse @ (pull - left @ whitened)
            return carry, (inverse, *carry)

        found = jax.lax.scan(step, (0 * identity, zero), (blocks, below, pulls))[1]
        return *found, -2 * jnp.log(jnp.diagonal(found[0], axis1=1, axis2=2)).sum()

    def step_back(carry, inputs):
        (mean, draw, cov), (inverse, left, whitened, normal) = carry, inputs
        gain = inverse.T @ left.T
        mean, draw = inverse.T @ whitened - gain @ mean, inverse.T @ normal - gain @ draw
        cov = inverse.T @ inverse + gain @ cov @ gain.T
        return (mean, draw, cov), (mean, draw, jnp.diag(cov))

    def member(y, noise, normal):
        *factor, logdet = factorise(blocks + jax.vmap(jnp.diag)(1 / noise), y / noise)
        start = zero, zero, 0 * identity
        mean, draw, variances = jax.lax.scan(step_back, start, (*factor, normal), reverse=True)[1]
        terms = (mean * (y - mean) - variances) / noise
        return (mean + draw).ravel(), (terms.sum() + logdet - of_prior) / 2

    of_prior, shape = factorise(blocks, jnp.zeros((STEPS, STATE)))[-1], (MEMBERS, STEPS, STATE)
    return jax.vmap(member)(y.reshape(shape), noise.reshape(shape), jax.random.normal(key, shape))


BY_HAND = {
    "low-rank step": _low_rank_by_hand,
    "Kronecker step": _kronecker_by_hand,
    "chain step": _chain_by_hand,
}
WORK = tuple(BY_HAND)


def step(library, work):
    """The function of a key and the arrays that gives the KL and every gradient, and its inputs."""
    from functools import partial

    import jax

    draw = partial(_ours, work) if library == "tangents" else BY_HAND[work]

    def loss(arrays, key):
        sample, kl = draw(key, *arrays)
        return kl.sum() + (sample**2).sum() / 2, kl

    arrays = [x.astype("float32") for x in _inputs(work)]
    return jax.grad(loss, has_aux=True), [arrays, jax.random.key(0)]


def prepare(library, job):
    import jax

    jax.config.update("jax_enable_x64", False)
    function, args = step(library, job.work)
    run, args = jax.jit(function), jax.device_put(args)
    return lambda: jax.block_until_ready(run(*args))[1:]
