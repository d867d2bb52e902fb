"""Gaussian processes on a line whose covariances cost O(T), at any times."""

from tangents.core.exporting import publish as _publish
from tangents.processes.kernel import AbstractKernel
from tangents.processes.matern import Matern
from tangents.processes.oscillator import Oscillator

__all__ = ["AbstractKernel", "Matern", "Oscillator"]


_publish(globals())
