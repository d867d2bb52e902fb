"""The matrix protocol, and a folder for each family of types.

Importing a family's files registers its adapters, and its rules for sums, traces, densities and KL.
"""

import tangents.matrices.banded.gaussian
import tangents.matrices.blocks.algebra
import tangents.matrices.dense.gaussian
import tangents.matrices.dense.general
import tangents.matrices.diagonal.gaussian
import tangents.matrices.dispatch.coupling
import tangents.matrices.low_rank.gaussian
import tangents.matrices.series.gaussian
import tangents.matrices.sparse.algebra
import tangents.matrices.sparse.gaussian
import tangents.matrices.sparse.jax_sparse
import tangents.matrices.toeplitz.gaussian  # noqa: F401
