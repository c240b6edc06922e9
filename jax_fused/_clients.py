"""Importing the libraries that the optional modules are for."""

import contextlib
from collections.abc import Iterator, Mapping

import jax


@contextlib.contextmanager
def importing(module: str, extra: str, remedies: Mapping[str, str] = {}) -> Iterator[None]:
    """Says why the import inside failed. `remedies` is for the absence of some packages."""
    try:
        yield
    except Exception as error:  # A library that does not suit this jax can raise anything.
        library, cause = extra.title(), f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("jax"):
            absent = str(error.name).partition(".")[0]
            remedy = remedies.get(absent, f"install the `{extra}` extra")
            raise ImportError(f"{module} needs {library} ({cause}): {remedy}") from error
        raise ImportError(
            f"{module} needs {library}, which is installed, but cannot itself be imported with jax "
            f"{jax.__version__} ({cause}). Install releases of the two that work together."
        ) from error
