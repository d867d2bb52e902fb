"""Gaussian processes that cost O(n): exact ones on a line, and Vecchia's in any dimension."""

from tangents.core.exporting import publish as _publish
from tangents.processes.kernel import AbstractKernel
from tangents.processes.matern import Matern
from tangents.processes.oscillator import Oscillator
from tangents.processes.vecchia import Vecchia

__all__ = ["AbstractKernel", "Matern", "Oscillator", "Vecchia"]


_publish(globals())
