"""A layer's measurement: from the cache if it is there, and else from a contest."""

import threading
from concurrent.futures import ThreadPoolExecutor

from jax_fused._notices import warn_once
from jax_fused._tuning import cache, contest, crashes, progress
from jax_fused._tuning.cache import Cache
from jax_fused._tuning.contest import Aim, DeviceLost, Unmeasurable
from jax_fused._tuning.contestant import Contestant
from jax_fused._tuning.table import Measurement
from jax_fused._tuning.target import Target

# Two contests at once would time each other.
_one_at_a_time = threading.Lock()


def measure(layer: Contestant, target: Target, aim: Aim = "choose") -> Measurement:
    """Raises `Unmeasurable` if the layer cannot be measured now."""
    findings, variant = _findings(layer, target, aim), layer.key.gradients
    with _one_at_a_time:
        if not (found := findings.read(variant, _measurement_or_reason)):
            found, lasts = _measure_now(layer, target, aim)
            # The stages of one layer must get one answer, even if memory is freed between them.
            findings.write(variant, found if isinstance(found, str) else found.to_data(), lasts)
            if not lasts:
                cache.end_epoch(target)
    if isinstance(found, str):
        raise Unmeasurable(found)
    # Kernels that have crashed since, in any layer, are not trusted in this one either.
    found = found.without(contest.barred_routes(layer, target, crashes.known(target)))
    if found.faults:
        # One warning for a device, since a faulty kernel fails in many layers and routes.
        warn_once(
            f"jax_fused found a fault in its kernels on {target.kind}, in the layer "
            f"{found.name}: {found.choice.reason}. This layer now takes a route that passed its "
            f"check, or plain JAX. {crashes.PLEASE_REPORT} jax_fused.explain shows any other "
            "layers with faults.",
            topic=("fault", target.kind),
        )
    return found


def cached(layer: Contestant, target: Target, aim: Aim = "choose") -> list[Measurement]:
    """What is known of the layer's forward call, whichever gradients were taken with it."""
    known = _findings(layer, target, aim).read_all(_measurement_or_reason)
    barred = contest.barred_routes(layer, target, crashes.known(target))
    return [found.without(barred) for found in known if isinstance(found, Measurement)]


def _findings(layer: Contestant, target: Target, aim: Aim) -> Cache:
    return Cache(target, aim, layer.key.call)


def _measurement_or_reason(data: object) -> Measurement | str:
    return data if isinstance(data, str) else Measurement.from_data(data)


def _measure_now(layer: Contestant, target: Target, aim: Aim) -> tuple[Measurement | str, bool]:
    """Also returns whether later processes should go by what was found."""
    text = f"{'checking' if 'check' in aim else 'timing'} {layer.name}"
    try:
        with (
            crashes.guarding(layer, target) as broken,
            progress.doing(text, contest.STEPS) as advance,
            ThreadPoolExecutor(1) as fresh_thread,  # The one that is lowering would trace a call.
        ):
            held = fresh_thread.submit(contest.hold_contest, layer, target, aim, broken, advance)
            found, no_profile = held.result()
    except Unmeasurable as unmeasurable:
        return str(unmeasurable), False
    except DeviceLost as lost:
        raise crashes.blame(lost, layer, target) from lost
    if no_profile:
        warn_once(
            f"jax_fused cannot use JAX's profiler ({no_profile}), so it is timing layers by the "
            "host's clock. That can choose slower routes, so they are kept for this process alone."
        )
    return found, not no_profile
