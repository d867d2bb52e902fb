"""The product of two Gaussian densities."""

from jaxtyping import Array

from tangents.distributions.divergences.kl import check_pair
from tangents.distributions.normal import MvNormal
from tangents.inference.conditioning import updating


def product(p: MvNormal, q: MvNormal) -> tuple[MvNormal, Array]:
    """`(r, log_z)`, with p(x) q(x) = z r(x): two independent sources of evidence, combined.

    The precisions add, and `r` keeps a structure wherever their sum has one.

    Examples:
        >>> import tangents as tg
        >>> p, q = tg.MvNormal(0, tg.Diagonal([1])), tg.MvNormal(2, tg.Diagonal([1]))
        >>> r, log_z = tg.product(p, q)
        >>> r.mean.tolist(), r.cov.diag.tolist(), round(float(log_z), 4)
        ([1.0], [0.5], -2.2655)
    """
    check_pair(p, q)
    mean, cov, log_z = updating.multiplied(p.mean, p.cov, q.mean, q.cov)
    return MvNormal(mean, cov, validate=False), log_z
