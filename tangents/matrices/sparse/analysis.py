"""What a sparse Cholesky factorisation works out from the pattern alone, once."""

from functools import partial

import numpy as np

from tangents.core.errors import TangentError
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.kernels import fronts, ordering, sparse_factor
from tangents.matrices.sparse.patterns import SparsePattern


@patterns.cached
def analysis_of(pattern: SparsePattern, natural: bool = False) -> fronts.Analysis:
    rows, columns, n = pattern.rows, pattern.columns, pattern.shape[0]
    order = np.arange(n) if natural else patterns.elimination_order(pattern)
    try:
        return fronts.analyse(rows, columns, order)
    except fronts.TooMuchFill as error:
        raise _too_much_fill(pattern, error.args[0], "2**30", natural) from None


@patterns.cached
def plan_of(pattern: SparsePattern) -> sparse_factor.Plan:
    order, analysis = patterns.elimination_order(pattern), partial(analysis_of, pattern)
    try:
        return sparse_factor.plan_for(pattern.rows, pattern.columns, order, analysis)
    except fronts.TooMuchFill as error:
        raise _too_much_fill(pattern, error.args[0], "2**30", natural=False) from None


def _too_much_fill(pattern: SparsePattern, size: int, limit: str, natural: bool) -> TangentError:
    remedy = (
        "`cholesky` keeps the natural order. Solves, `logdet`, `whiten` and `unwhiten` do not."
        if natural
        else "Its graph has no small separators. Drop long-range entries, or use a coarser mesh."
    )
    return TangentError(
        f"Factorising this sparse matrix of size {pattern.shape[0]:,} would fill in at least "
        f"{size:,} entries, which is over the limit of {limit}. {remedy}"
    )


@patterns.cached
def filled_pattern(pattern: SparsePattern) -> SparsePattern:
    """The pattern of the Cholesky factor in the natural order."""
    n, found, size = pattern.shape[0], [], 0
    for column in ordering.filled_columns(pattern.rows, pattern.columns, n):
        found.append(column)
        if (size := size + len(column)) > patterns.TERM_LIMIT:
            raise _too_much_fill(pattern, size, "2**27", natural=True)
    columns = np.repeat(np.arange(n), list(map(len, found)))
    return patterns.gathered(np.concatenate(found), columns, pattern.shape)[0]
