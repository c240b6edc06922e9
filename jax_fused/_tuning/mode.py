"""The switches that change how programs are built: `disabled`, and `tune`'s own runs."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator

import jax

from jax_fused._tuning.contestant import Contestant
from jax_fused._tuning.table import LayerKey, Measurement
from jax_fused._tuning.target import Target

_SETTINGS = ("auto", "on", "off")


@dataclasses.dataclass(eq=False)
class Survey:
    """Notes what a step is made of while `tune` runs it. Each survey makes `jit` start afresh."""

    is_fused: bool
    # The measurements to follow. If None, each layer is measured as it is met.
    given: dict[LayerKey, Measurement] | None = None
    only_lists: bool = False  # Then any device will do, and every layer is lowered as plain `lax`.
    target: Target | None = None
    layers: dict[LayerKey, Contestant] = dataclasses.field(default_factory=dict)
    programs: set[str] = dataclasses.field(default_factory=set)


# These are part of `jit`'s cache key, so a function compiled outside them is not reused inside.
is_disabled = jax.make_user_context(False)
survey = jax.make_user_context(None)


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Turns fusion off on this thread, for comparing and debugging.

    Inside, `fuse(fun)` runs `fun` as it was written and the operations run their reference, also
    in functions that were already jitted. A call that names an `implementation` keeps it.
    """
    with is_disabled(True):
        yield


def layers_of(lower: Callable[[], object]) -> list[Contestant]:
    """Those of the programs that `lower` lowers. Nothing is measured."""
    scout = Survey(is_fused=True, only_lists=True)
    with survey(scout):
        lower()
    return list(scout.layers.values())


def setting() -> str:
    value = os.environ.get("JAX_FUSED_TUNE") or "auto"
    if value.lower() not in _SETTINGS:
        raise ValueError(f"JAX_FUSED_TUNE must be 'auto', 'on' or 'off', but it is {value!r}")
    return value.lower()
