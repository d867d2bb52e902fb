"""The questions that every matrix answers about its structure."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a matrix's type and dtype promise, whatever its values. The default promises nothing.

    A type answers with its `matrix_traits`, and `check_matrix` tests the answers.

    Attributes:
        hermitian: It equals its conjugate transpose.
        symmetric: It equals its transpose, even with complex fields.
        definite: It is positive definite, or else its `logdet` is not finite. That implies
            `hermitian` and `taken_as_definite`.
        taken_as_definite: Adding it is taken to keep a positive definite matrix so, as with a
            real `Diagonal`. A concrete sum is checked.
        solved_as_definite: It may be indefinite, but its solves and `logdet` are then NaN.
        may_be_singular: As a covariance it need only be semidefinite. It is then sampled through
            its own `root`, which may have any width, and checked by `semidefiniteness`.
        diagonal: It is square, and zero off its diagonal. That implies `symmetric`, and a
            `half_bandwidth` of 0.
        half_bandwidth: It is square, and zero further than this from its diagonal.
        triangle: It is square, and zero outside this triangle.
        unit_diagonal: Its diagonal is all ones.
        linear: It is linear in its fields, so that `+`, `-` and `*` mean the same on both.
        fields_are_entries: A value of the class reads the same as a gradient and as a matrix,
            so a rule may return it bare.
        stores_dense: Its fields are as large as the dense matrix, so forming that is never refused.

    Examples:
        >>> import tangents as tg
        >>> tg.Diagonal([1, 2]).matrix_traits.half_bandwidth
        0
    """

    hermitian: bool = False
    symmetric: bool = False
    definite: bool = False
    taken_as_definite: bool = False
    solved_as_definite: bool = False
    may_be_singular: bool = False
    diagonal: bool = False
    half_bandwidth: int | None = None
    triangle: Literal["lower", "upper"] | None = None
    unit_diagonal: bool = False
    linear: bool = False
    fields_are_entries: bool = False
    stores_dense: bool = False

    def __post_init__(self) -> None:
        # The class is frozen, so what follows from the answers is written straight to its fields.
        if self.definite:
            vars(self).update(hermitian=True, taken_as_definite=True)
        if self.diagonal:
            vars(self).update(symmetric=True, half_bandwidth=0)
