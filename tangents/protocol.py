"""What the built-in matrix types are made of, for writing one of your own that is as good.

`AbstractMatrix`, `Traits`, `Cost` and `register_pair` are in `tangents` itself.
"""

from tangents.core.batching import align_batches
from tangents.core.errors import is_formable
from tangents.core.exporting import publish as _publish
from tangents.kernels.arrays import nan_unless
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.abstract.base import Balanced
from tangents.matrices.abstract.composite import AbstractComposite
from tangents.matrices.abstract.definite import definite, marginal_of
from tangents.matrices.abstract.linear import AbstractLinearMatrix
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.dispatch.coupling import plan_trace
from tangents.matrices.dispatch.posterior import Posterior
from tangents.matrices.dispatch.rescaled import plan_by_asking
from tangents.matrices.dispatch.table import Plan
from tangents.matrices.inverse import inverted
from tangents.matrices.reading.operands import as_matrix, as_result

__all__ = [  # noqa: RUF022 (grouped by topic)
    # Bases
    "AbstractComposite",
    "AbstractLinearMatrix",
    # Reading other matrices
    "as_matrix",
    "as_result",
    "definite",
    "inverted",
    "marginal_of",
    "is_formable",
    # Batches
    "align_batches",
    "whole_batch",
    # What methods and rules return
    "lasting_jvp",
    "nan_unless",
    "Balanced",
    "Plan",
    "plan_by_asking",
    "plan_trace",
    "Posterior",
]


_publish(globals())
