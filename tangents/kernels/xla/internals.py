"""The names that the rest of the library takes from outside JAX's public API.

JAX promises nothing about `jax.core`, `jax.interpreters`, `jax.extend` and `jax.experimental`. Only
this folder imports them, so that a new JAX can break the library in one place alone.
"""

from jax.core import Tracer, eval_context, max_dim
from jax.experimental.sparse import BCOO, BCSR, JAXSparse
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters import ad

__all__ = [
    "BCOO",
    "BCSR",
    "JAXSparse",
    "Literal",
    "Tracer",
    "ad",
    "eval_context",
    "jaxprs_in_params",
    "max_dim",
]
