"""The structural kind: a tangent by field name."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from tangents.core.kinds import (
    AbstractTangent,
    Sum,
    Tangent,
    add_tangents,
    require_scalar,
    scale_tangent,
)
from tangents.core.registry import is_guarded
from tangents.core.trees import is_leaf, open_node


class Structural(AbstractTangent):
    """A tangent by field name, such as `Structural(mean=dm, cov=Outer(a, a))`.

    Omitted fields are zero, and each value may be of any kind. In a cotangent, a view that the
    primal's type declares may stand as a field. Fields read as attributes.

    Examples:
        >>> import tangents as tg
        >>> A = tg.LowRankPlusDiagonal([[1], [2]], [1, 1])
        >>> gradient = tg.project(A, tg.Structural(diag=[3, 4]))
        >>> gradient.factor.tolist(), gradient.diag.tolist()
        ([[0.0], [0.0]], [3.0, 4.0])
    """

    _fields: dict[str, Any]
    # The node that `of` read, so that a value of another class or size is not taken for this one.
    _source: Any = eqx.field(static=True, repr=False)

    def __init__(self, /, **fields: Tangent):
        self._fields = fields
        self._source = None

    @classmethod
    def of(cls, value: PyTree) -> Tangent:
        """Declare that a value with the primal's own tree structure holds field tangents."""
        if is_leaf(value) or isinstance(value, AbstractTangent):
            return value
        node = open_node(value)
        return _build(dict(zip(node.names, declare(node.children), strict=True)), node.structure)

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("_fields", {})
        if name not in fields:
            raise AttributeError(f"This Structural has no field {name!r}. It has {list(fields)}.")
        return fields[name]

    def __repr__(self) -> str:
        return f"Structural({', '.join(f'{k}={v!r}' for k, v in self._fields.items())})"

    def _scale(self, weight: Any) -> Any:
        require_scalar(weight, self)
        return _build({k: scale_tangent(weight, v) for k, v in self._fields.items()}, self._source)

    def _merge(self, other: Any) -> Any:
        if self._source and other._source and self._source != other._source:
            return Sum((self, other))
        ours, theirs = self._fields, other._fields
        fields = {name: add_tangents(ours.get(name), theirs.get(name)) for name in ours | theirs}
        return _build(fields, self._source or other._source)


def _build(fields: dict[str, Any], source: Any) -> Structural:
    result = Structural(**fields)
    object.__setattr__(result, "_source", source)
    return result


def declare(tree: PyTree) -> PyTree:
    """The tree with each value that could be misread as a matrix declared structural."""
    return jax.tree.map(
        lambda x: Structural.of(x) if is_guarded(x) else x,
        tree,
        is_leaf=lambda x: is_guarded(x) or isinstance(x, AbstractTangent),
    )
