"""Why a result has no number.

A step that can fail records a flag under a named `Fault`. These travel with its result, as a
`Status`. Under `jit` the result is then NaN. An eager public call raises the first fault's error.
"""

from dataclasses import dataclass, field
from functools import reduce
from operator import and_

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.trees import is_traced


@dataclass(frozen=True)
class Fault:
    """One cause of failure, whose message also says what to do about it."""

    message: str
    error: type[TangentError] = NotPositiveDefiniteError

    def unless(self, passed: Array) -> "Status":
        return Status((passed,), (self,))

    def when(self, failed: Array) -> "Status":
        return self.unless(~failed)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Status:
    """Whether each of some checks `passed`, for each member of a batch. Earlier ones rank first."""

    passed: tuple[Array, ...] = ()
    faults: tuple[Fault, ...] = field(default=(), metadata={"static": True})

    def __add__(self, other: "Status") -> "Status":
        return Status(self.passed + other.passed, self.faults + other.faults)

    @property
    def ok(self) -> Array:
        return reduce(and_, self.passed) if self.passed else jnp.array(True)

    def reworded(self, old: Fault, new: Fault) -> "Status":
        """The same checks, for a caller that has better words for one of the faults."""
        return Status(self.passed, tuple(new if fault is old else fault for fault in self.faults))

    def known_fault(self) -> Fault | None:
        """The first that any member has. It is `None` if there is none, or the flags are traced."""
        pairs = () if is_traced(self) else zip(self.passed, self.faults, strict=True)
        return next((fault for passed, fault in pairs if not np.all(np.asarray(passed))), None)
