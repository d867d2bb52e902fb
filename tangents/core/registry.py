"""What the library knows about each registered class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, singledispatch
from typing import Any, TypeVar

import jax
from jaxtyping import PyTree

from tangents.core.errors import TangentError

T = TypeVar("T", bound=type)
Hook = Callable[..., PyTree] | None


@dataclass(frozen=True)
class Shortcuts:
    """Ways around the dense embedding, for types whose matrices are too large to form.

    Each hook sees a whole batch, obeys the same law as the function it serves, and may return
    `NotImplemented` to get the default. A hook that is not given stays as the type already has it.

    Attributes:
        project: `(x, G, weight) -> fields`, for `weight * G`, where `G` is an `Outer` or a
            registered value.
        project_tangent: `(x, V) -> fields`, where `V` is an array or either of those.
        to_natural: `(x, g) -> matrix`.
        pushforward: `(x, t) -> matrix`.
        fields_are_entries: `x -> bool`, true if a value of the class means the same as fields
            and as a matrix, so that rules may return it bare.
        has_pattern: `x -> bool`, for sparse types: true if `x` brings its own pattern, and so
            is natural even for a primal of its class. If the pattern is static, return it
            instead. Then `x` is natural where its pattern differs from the primal's.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> class Constant(tg.AbstractMatrix):
        ...     value: jax.Array
        ...     def to_dense(self):
        ...         return jnp.full((2, 2), self.value)
        >>> _ = tg.register(Constant, shortcuts=tg.Shortcuts(pushforward=lambda x, t: t))
        >>> x = Constant(jnp.ones(()))
        >>> type(tg.pushforward(x, x).value).__name__
        'Constant'
    """

    project: Hook = None
    project_tangent: Hook = None
    to_natural: Hook = None
    pushforward: Hook = None
    fields_are_entries: Hook = None
    has_pattern: Hook = None


def _merge_shortcuts(old: Shortcuts, new: Shortcuts) -> Shortcuts:
    """The hooks of both. Where both have one, the old runs if the new one declines."""

    def merged(first: Hook, second: Hook) -> Hook:
        if first is None or second is None:
            return first or second

        def either(*args: Any) -> Any:
            result = first(*args)
            return second(*args) if result is NotImplemented else result

        return either

    return Shortcuts(*(merged(getattr(new, f.name), getattr(old, f.name)) for f in fields(new)))


@dataclass(frozen=True)
class Registration:
    embed: Hook = None
    project: Hook = None
    constrain: Hook = None
    mask: Hook = None
    views: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    ranks: Any = None
    shortcuts: Shortcuts = Shortcuts()


# What the library registered as it was imported, and what has been registered since.
_built_in: dict[type, dict[str, Any]] = {}
_declared: dict[type, dict[str, Any]] = {}
_UNREGISTERED = Registration()

# Part of the key of every compilation that the library caches, so that none outlives a change.
revision = 0


def invalidate() -> None:
    global revision
    revision += 1
    _merged.cache_clear()


def seal() -> None:
    """Make the registrations so far permanent: later ones build on them, and cannot undo them."""
    _built_in.update(_declared)
    _declared.clear()


def register(
    cls: T,
    *,
    embed: Hook = None,
    project: Hook = None,
    constrain: Hook = None,
    views: Mapping[str, Callable[[PyTree], PyTree]] | None = None,
    mask: Hook = None,
    ranks: Mapping[str, int] | Callable[[PyTree], Mapping[str, int] | None] | None = None,
    shortcuts: Shortcuts | None = None,
) -> T:
    """Teach the library a pytree class, yours or a third party's, and return the class.

    Subclasses inherit whatever they do not register themselves, and a built-in type keeps what
    the library gave it. Registering again replaces your earlier registration. Views and
    shortcuts are added to those that the type has, unless a new `embed` makes shortcuts wrong.

    Args:
        cls: Any pytree class.
        embed: `x -> array`, the dense array that one value stands for. This alone is enough.
        project: `(x, G) -> fields`, a fast path for a dense natural `G`. It must equal the
            gradient of `jnp.sum(G * embed(x)).real`.
        constrain: `(x, g) -> g`, idempotent and linear in `g`. It runs last on every canonical
            cotangent, for example to keep it in a sphere's tangent plane.
        views: Derived quantities, `{name: x -> value}`, that `Structural` may name.
        mask: `g -> g`, which clears or symmetrises the storage that `embed` does not read.
        ranks: `{field: number of axes in one value}`, or a function of `x` that returns it.
            Further leading axes are then a batch, and the functions above still see one value.
            A field that holds a matrix type counts as 2.
        shortcuts: Hooks that avoid the dense embedding.

    Examples:
        >>> import jax, jax.numpy as jnp, equinox as eqx, tangents as tg
        >>> class Constant(eqx.Module):
        ...     value: jax.Array
        >>> _ = tg.register(Constant, embed=lambda x: jnp.full((2, 2), x.value))
        >>> float(tg.project(Constant(jnp.ones(())), [[1, 2], [3, 4]]).value)
        10.0
    """
    if not (isinstance(cls, type) and jax.tree_util.is_tree_node(cls)):
        raise TangentError(
            f"register takes a pytree class, but got {cls!r}. Subclass `equinox.Module`, or use "
            "`jax.tree_util.register_dataclass` first."
        )
    if shortcuts and embed is None and "shortcuts" in _declared.get(cls, {}):
        shortcuts = _merge_shortcuts(_declared[cls]["shortcuts"], shortcuts)
    given = (embed, project, constrain, mask, views, ranks, shortcuts)
    names = (f.name for f in fields(Registration))
    _declared[cls] = {k: v for k, v in zip(names, given, strict=True) if v is not None}
    invalidate()
    return cls


@cache
def _merged(cls: type) -> Registration:
    layers = [
        t[base] for base in reversed(cls.__mro__) for t in (_built_in, _declared) if base in t
    ]
    merged = Registration()
    for own in layers:
        if "embed" in own:  # fast paths for another embedding would break the law
            merged = replace(merged, project=None, mask=None, shortcuts=Shortcuts())
        views = {**merged.views, **own.get("views", {})}
        shortcuts = _merge_shortcuts(merged.shortcuts, own.get("shortcuts", Shortcuts()))
        merged = replace(replace(merged, **own), views=views, shortcuts=shortcuts)
    return merged if layers else _UNREGISTERED


@singledispatch
def adopted(x: Any) -> Any:
    """`x`, or our own type for a matrix that is no pytree, such as one of SciPy's sparse ones."""
    return x


def lookup(x: object) -> Registration:
    return _merged(type(x))  # type: ignore[arg-type]


def is_registered(x: object) -> bool:
    return lookup(x) is not _UNREGISTERED


def is_embedded(x: object) -> bool:
    return lookup(x).embed is not None


def is_guarded(x: object) -> bool:
    """Whether a value of this class reads differently as fields and as a matrix."""
    plain = lookup(x).shortcuts.fields_are_entries
    return is_embedded(x) and not (plain and plain(x))


def is_constrained(tree: object) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: lookup(x).constrain is not None)
    return any(lookup(node).constrain for node in nodes)
