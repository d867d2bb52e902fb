"""Whether a sparse form of a covariance would store every entry of a structured block."""

import jax

from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.blocks.matrix import listed_blocks
from tangents.matrices.inverse import inverted
from tangents.matrices.sparse.matrix import as_sparse


def filling_block(cov: AbstractMatrix) -> AbstractMatrix | None:
    """The structured block that makes up most of a covariance, if its precision is not sparse.

    Beside a sparse matrix, every entry of such a block would be stored.
    """
    large = max(listed_blocks(cov), key=lambda block: block.matrix_shape[0])
    if 2 * large.matrix_shape[0] <= cov.matrix_shape[0] or holds_improper(large):
        return None
    is_sparse = jax.eval_shape(lambda: as_sparse(inverted(large))) is not None
    return None if is_sparse or large.cost_of("matmul_columns") is Cost.DENSE else large
