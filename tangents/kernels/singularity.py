"""When rounding makes a matrix singular. Every such limit is here, with its reason.

Each is for a matrix whose diagonal is scaled to 1, and is a multiple of the machine epsilon u.
"""

from jaxtyping import Array

from tangents.kernels.arrays import epsilon


def least_definite_eigenvalue(a: Array) -> float:
    """A smaller eigenvalue of a definite type could be zero, moved by one factorisation."""
    return 8 * epsilon(a)


def least_nonzero_eigenvalue(a: Array) -> float:
    """The same for a type that is singular by design, whose entries are rounded sums of products.

    Its null space carries that rounding too, and must never pass for a small variance.
    """
    return 32 * epsilon(a)


def most_negative_eigenvalue(a: Array, terms: int) -> float:
    """How far below zero rounding can push an eigenvalue, with `terms` non-zero entries in a row.

    Refusing a valid matrix is the harm here, so this is twice as far, and grows with the size.
    """
    return 2 * terms**0.5 * least_nonzero_eigenvalue(a)


def faint_share(a: Array) -> float:
    """A stored covariance holds no more than a few digits of a share of variance below this."""
    return max(epsilon(a) ** 0.8, most_negative_eigenvalue(a, len(a)))


def rounding_of_root(root: Array, terms: int = 1) -> float:
    """An entry of a root could be zero if it is a smaller part than this of its `terms` terms.

    A root is not squared, so this bounds a deviation, where the limits above bound a variance.
    """
    return 4 * max(terms, 1) ** 0.5 * epsilon(root)
