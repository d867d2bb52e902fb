"""The base of the types whose methods iterate, and so can fail on valid values."""

from typing import ClassVar

import jax
from jaxtyping import PyTree

from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.covariance.status import Fault


class AbstractIterative(AbstractMatrix):
    """A call that holds one, and gives NaN for finite input, raises its `failure`.

    Attributes:
        failure: What to say of a result that such a method has left NaN.
    """

    failure: ClassVar[Fault]


def iterative_parts(tree: PyTree) -> list[AbstractIterative]:
    """Those that it holds, at any depth."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, AbstractIterative))
    return [x for x in nodes if isinstance(x, AbstractIterative)]
