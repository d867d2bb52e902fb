"""The base of distributions: a pytree of parameters that says what each of them is."""

import abc
from types import EllipsisType
from typing import Any, ClassVar, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import align_batches, batch_shape
from tangents.core.custom_vjp import projected
from tangents.core.errors import TangentError
from tangents.core.printing import formatted
from tangents.core.registry import is_registered, register
from tangents.core.staging import eagerly_if_known
from tangents.core.trees import is_array, is_traced
from tangents.distributions.members import members
from tangents.matrices.abstract.base import MatrixLike
from tangents.matrices.covariance.arguments import as_covariance
from tangents.matrices.covariance.validation import validated
from tangents.matrices.reading.inputs import ArrayInput, as_array, common_dtype, with_precision
from tangents.matrices.reading.labels import require_one_order

Index: TypeAlias = "int | slice | EllipsisType | ArrayInput | tuple[Index, ...] | None"


class AbstractModel(eqx.Module):
    """Parameters that say which of them must stay valid, and how many axes each has."""

    covariance_fields: ClassVar[tuple[str, ...]] = ()
    positive_fields: ClassVar[tuple[str, ...]] = ()
    leaf_ranks: ClassVar[Any] = None

    def __repr__(self) -> str:
        return formatted(self)

    def lower_bound(self, field: str) -> float:
        """What a positive field must exceed. It may depend on static fields alone."""
        return 0.0


class AbstractDistribution(AbstractModel):
    """The base of `MvNormal`, `MvStudentT`, the Wisharts, and distributions of your own.

    `retract`, `keep_positive` and `unconstrained` keep valid whatever fields a subclass declares.

    Attributes:
        covariance_fields: The names of the fields that hold covariances, of any type.
        positive_fields: The names of those that hold positive numbers.
        leaf_ranks: How many axes each field has in one member of a batch, where a matrix counts
            as 2. `batch_shape`, indexing and `tg.broadcast` need it.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> class Exponential(tg.AbstractDistribution):
        ...     rate: jax.Array
        ...     positive_fields = ("rate",)
        ...     def log_prob(self, x):
        ...         return jnp.log(self.rate) - self.rate * x
        >>> jax.tree.leaves(tg.unconstrained(Exponential(jnp.ones(()))))[0].tolist()
        0.0
    """

    @abc.abstractmethod
    def log_prob(self, x: ArrayInput) -> Array:
        """The log-density at `x`, whose leading axes broadcast with the batch."""

    def set_fields(self, *, validate: bool | None = None, **fields: MatrixLike) -> None:
        """For `__init__`: store these fields as the built-in distributions do.

        They become real arrays and matrices of one precision and one batch rank. Covariances and
        positive numbers are checked, as `MvNormal`'s `validate` describes. It needs `leaf_ranks`.
        """
        if self.leaf_ranks is None or fields.keys() - self.leaf_ranks.keys():
            raise TangentError(
                f"set_fields needs {type(self).__name__}.leaf_ranks for {[*fields]}."
            )
        for axis in (0, -1):
            require_one_order({name: (value, axis) for name, value in fields.items()})
        read: dict[str, Any] = {}
        for name, value in fields.items():
            is_matrix = name in self.covariance_fields
            if not is_matrix and (is_registered(value) or isinstance(value, eqx.Module)):
                read[name] = value
                continue
            with eagerly_if_known(value):
                read[name] = (as_covariance if is_matrix else as_array)(value, name)
            if not is_matrix and jnp.iscomplexobj(read[name]):
                raise TangentError(f"{name} is complex, but must be real. Pass `{name}.real`.")
        dtype = common_dtype(read)
        for name, value in read.items():
            with eagerly_if_known(value):
                if name in self.covariance_fields:
                    value = validated(with_precision(value, dtype), validate, name)
                elif name in self.positive_fields:
                    value = _above(
                        jnp.asarray(value, dtype), self.lower_bound(name), validate, name
                    )
                else:
                    value = (
                        jnp.asarray(value, dtype)
                        if is_array(value)
                        else with_precision(value, dtype)
                    )
            read[name] = value
        values = align_batches([*read.values()], [self.leaf_ranks[name] for name in read])
        for name, value in zip(
            read, projected(values) if is_traced(values) else values, strict=True
        ):
            setattr(self, name, value)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """That of its fields, broadcast together."""
        return batch_shape(self)

    def __getitem__(self, index: Index) -> Self:
        """Members of the batch. The index applies to the batch axes alone, as NumPy's would."""
        return members(self, index)

    __iter__ = None  # so that nothing takes it for a sequence because it can be indexed


def _above(x: jax.Array, bound: float, validate: bool | None, name: str) -> Array:
    if is_traced(x):
        message = f"{name} must be greater than {bound:g}."
        return eqx.error_if(x, ~jnp.all(x > bound), message) if validate else x
    if validate is not False and not np.all(np.asarray(x) > bound):
        raise TangentError(
            f"{name} must be greater than {bound:g}, but is {np.min(np.asarray(x))}."
        )
    return x


register(AbstractModel, ranks=lambda x: x.leaf_ranks)
