"""A plain array, behind the matrix interface."""

from typing import final

from jaxtyping import Array

from tangents.matrices.linear import AbstractDenseMatrix


@final
class General(AbstractDenseMatrix):
    """Used inside the library only: users pass and receive the array itself."""

    def to_dense(self) -> Array:
        return self.matrix
