"""The message for a missing optional dependency."""

from importlib.util import find_spec


def require(package: str, *, extra: str) -> None:
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed. Install tangents with its `{extra}` "
            f"extra, or run `pip install {package}`.",
            name=package,
        )
