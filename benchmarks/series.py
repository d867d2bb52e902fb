"""Whole time series. Ours has every gradient and a traced mask, and statsmodels has the value."""

import numpy as np

# For these, a job's n is the length, and its `batch` the sizes of the state and of y.
MODELS = ("series", "series, dense noise", "smoother")
PROCESSES = ("Matérn 3/2", "Matérn 5/2 and two oscillators")
WORK = MODELS + PROCESSES


def _model(job):
    rng, (d, m) = np.random.default_rng(0), job.batch
    root, mixing = rng.normal(size=(d, d)), rng.normal(size=(m, m))
    F, Q = 0.9 * np.linalg.qr(rng.normal(size=(d, d)))[0], root @ root.T / d + np.eye(d)
    R = mixing @ mixing.T + np.eye(m) if "dense" in job.work else rng.uniform(1, 2, m)
    return np.zeros(d), np.eye(d), F, Q, rng.normal(size=(m, d)), R, rng.normal(size=(job.n, m))


def _process(job):
    """The times, the data, and the variances, lengths or frequencies, qualities and noise."""
    rng = np.random.default_rng(0)
    parameters = [1.0, 2, 0.1] if job.work == PROCESSES[0] else [1.0, 2, 0.5, 3, 4, 0.3, 7, 9, 0.1]
    return np.array(parameters), rng.exponential(0.3, job.n).cumsum(), rng.normal(size=job.n)


def _jitted(function, args, differentiated):
    import jax

    jax.config.update("jax_enable_x64", True)
    run = jax.jit(
        jax.value_and_grad(function, range(differentiated)) if differentiated else function
    )
    args = jax.device_put(args)
    return lambda: jax.tree.leaves(jax.block_until_ready(run(*args)))


def _kernel(x):
    from tangents.processes import Matern, Oscillator

    if len(x) == 3:
        return Matern(1.5, *x[:2])
    return Matern(2.5, *x[:2]) + Oscillator(*x[2:5]) + Oscillator(*x[5:8])


def _ours(job):
    import tangents as tg

    def of_model(mean, P, F, Q, H, R, ys, seen):
        noise = tg.Diagonal(R) if R.ndim == 1 else R
        model = tg.StateSpace(tg.MvNormal(mean, P), F, Q, H, noise)
        if job.work != "smoother":
            return model.log_prob(ys, observed=seen)
        path = model.smooth(ys, observed=seen)
        return path.marginals.mean, path.marginals.cov, path.cross_covariances

    def of_process(x, times, y):
        cov = tg.add(_kernel(x).covariance(times), tg.ScaledIdentity(x[-1], len(y)))
        return tg.MvNormal(0, cov).log_prob(y)

    if job.work in PROCESSES:
        return _jitted(of_process, _process(job), 1)
    args = _model(job)
    return _jitted(of_model, (*args, np.ones(args[-1].shape, bool)), 7 * (job.work != "smoother"))


def _statsmodels(job):
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    mean, P, F, Q, H, R, ys = _model(job)
    model = KalmanSmoother(*H.shape, tolerance=0)
    model.bind(ys)
    model.initialize_known(mean, P)
    model["transition"], model["state_cov"], model["selection"] = F, Q, np.eye(len(F))
    model["design"], model["obs_cov"] = H, np.diag(R) if R.ndim == 1 else R
    return lambda: [model.smooth().smoothed_state.T if job.work == "smoother" else model.loglike()]


def _tinygp(job):
    import tinygp
    from tinygp.kernels import quasisep

    def log_prob(x, times, y):
        kernel = (quasisep.Matern32 if len(x) == 3 else quasisep.Matern52)(x[1], x[0] ** 0.5)
        for i in range(2, len(x) - 1, 3):
            kernel += quasisep.SHO(x[i + 1], x[i + 2], x[i] ** 0.5)
        return tinygp.GaussianProcess(
            kernel, times, diag=x[-1], assume_sorted=True
        ).log_probability(y)

    return _jitted(log_prob, _process(job), 1)


def _celerite2(job):
    """It has no Matérn 5/2, and its Matérn 3/2 is an approximation."""
    import jax

    jax.config.update("jax_enable_x64", True)
    from celerite2.jax import GaussianProcess, terms

    def log_prob(x, times, y):
        process = GaussianProcess(terms.Matern32Term(sigma=x[0] ** 0.5, rho=x[1], eps=1e-5))
        process.compute(times, diag=x[-1], check_sorted=False)
        return process.log_likelihood(y)

    return _jitted(log_prob, _process(job), 1)


def _dynamax(job):
    """It has no kernels, so it is given the steps of ours."""
    import jax.numpy as jnp
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    def log_prob(x, times, y):
        A = _kernel(x).covariance(jnp.append(times, times[-1]))
        model = A.start[0] * 0, A.start, A.transition, A.noise, A.readout[:1], x[-1] * jnp.eye(1)
        return lgssm_filter(make_lgssm_params(*model), y[:, None]).marginal_loglik

    return _jitted(log_prob, _process(job), 1)


def prepare(library, job):
    peers = {"statsmodels": _statsmodels, "tinygp": _tinygp, "celerite2": _celerite2}
    return (peers | {"dynamax": _dynamax, "tangents": _ours})[library](job)
