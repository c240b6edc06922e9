"""Keeping a kernel that ruins the device from costing the user more than one run.

A memory fault ends a process's use of its GPU, and may end the process. So the kernels are first
tried in a child process. On a device where any has crashed, so is each layer.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from jax_fused._routes import FAMILIES, Family
from jax_fused._tuning import cache, progress, trial
from jax_fused._tuning.cache import Cache
from jax_fused._tuning.contest import DeviceLost, Unmeasurable
from jax_fused._tuning.contestant import Contestant
from jax_fused._tuning.target import Target

PLEASE_REPORT = "Please report this, with the file that `python -m jax_fused report` writes."
_UNTRIED = (
    "its cache shows that a kernel may have crashed on this device, and no separate process can "
    "get the device to try the layer"
)

_lost: dict[Any, str] = {}  # What to tell the user of each device that this process has ruined.


class KernelCrash(RuntimeError):
    """Tells the user that this process cannot go on, and what the next will do."""


def known(target: Target) -> dict[Family, str]:
    """What went wrong with each family of kernels that has crashed on this kind of device."""
    findings = Cache(target, "crashes").read_all(_parse)
    return {family: fault for each in findings for family, fault in each.items()}


@contextlib.contextmanager
def guarding(layer: Contestant, target: Target) -> Iterator[dict[Family, str]]:
    """For a layer's first launches in this process. Yields the families that must not run."""
    if target.device in _lost:
        raise KernelCrash(_lost[target.device])
    launching = Cache(target, "launching", layer.key.call)
    if target.backend.python_command:
        _try_families(target)
        # A mark that was left behind shows that a process died here, though not why.
        is_marked = launching.read(layer.key.gradients, bool)
        if is_marked or known(target):
            _try_layer(layer, target)
        launching.write(layer.key.gradients, True)
    try:
        yield known(target)
    finally:
        launching.delete(layer.key.gradients)


def blame(lost: DeviceLost, layer: Contestant, target: Target) -> KernelCrash:
    fault = f"the {lost.family} kernels crashed in the layer {layer.name} ({lost})"
    remedy = "Run the program again: those kernels will not be used on this device."
    if not _record(target, lost.family, {lost.family: fault}):
        remedy = (
            "This could not be noted in jax_fused's cache folder, so set JAX_FUSED_TUNE=off, which "
            "leaves everything to plain JAX, and run the program again."
        )
    _lost[target.device] = (
        f"While jax_fused was checking its kernels on {target.kind}, {fault}. This process can no "
        f"longer use that device, and the arrays on it are lost. {remedy} {PLEASE_REPORT}"
    )
    return KernelCrash(_lost[target.device])


def _try_families(target: Target) -> None:
    if Cache(target, "crashes").read("trial", _parse) is not None:
        return
    broken: dict[Family, str] = {}
    with progress.doing(f"trying the kernels on {target.kind} in a separate process", at_once=True):
        try:
            if fault := trial.run(target, FAMILIES):
                # Until one family is seen to have it alone, the fault could be in any.
                broken = dict.fromkeys(FAMILIES, fault)
                each = {family: trial.run(target, [family]) for family in FAMILIES}
                broken = {family: text for family, text in each.items() if text} or broken
            _record(target, "trial", broken)
        except trial.NoDevice:
            _record(target, "trial", broken, lasts=False)  # A later process may get the device.


def _try_layer(layer: Contestant, target: Target) -> None:
    broken = known(target).keys()
    standing = {taken for taken in layer.routes(target.backend).values() if not broken & {*taken}}
    with progress.doing(f"trying {layer.name} in a separate process", at_once=True):
        # As in a contest, the fewest families go first, so a crash is the newcomer's.
        for families in sorted(filter(None, standing), key=len):
            try:
                fault = trial.run(target, families, layer)
            except trial.NoDevice as error:
                raise Unmeasurable(_UNTRIED) from error
            if fault:
                _record(target, families[0], {families[0]: fault})
                return


def _record(target: Target, finder: str, broken: dict[Family, str], lasts: bool = True) -> bool:
    """Returns whether later processes will know."""
    if broken:
        cache.end_epoch(target)
    return Cache(target, "crashes").write(finder, broken, lasts)


def _parse(data: Any) -> dict[Family, str]:
    return {family: str(data[family]) for family in FAMILIES if family in data}
