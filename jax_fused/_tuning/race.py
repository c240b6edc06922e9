"""Timing contenders in turns, so that a device's changing speed touches all of them alike."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Name = TypeVar("Name", bound=str)

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 15
_MOST_CALLS = 100
# A contender leaves once it is this many times slower than the best. After one turn, which may
# have been disturbed, it takes a wider gap and a long time.
_HOPELESS, _HOPELESS_AT_ONCE, _LONG_SECONDS = 2.0, 3.0, 0.05


def stopwatch(name: str, calls: int, work: Callable[[], object]) -> float:
    """Seconds for each of the `calls` that `work` makes, by the host's clock."""
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) / calls


def race(
    first_turns: Mapping[Name, float],
    turn: Callable[[Name, int], float],
    turn_seconds: float,
    total_seconds: float,
) -> dict[Name, float]:
    """Each contender's best time for one call. Other load can only add to a time.

    `turn(name, calls)` makes that many calls, and returns the seconds for each. What runs next
    depends only on those times, so processes that agree on them stay in step.
    """
    best, spent = dict(first_turns), 0.0
    limit = max(_HOPELESS_AT_ONCE * min(best.values()), _LONG_SECONDS)
    for rounds in range(1, _MOST_ROUNDS):
        running = [name for name, seconds in best.items() if seconds <= limit]
        if len(running) < 2 or (rounds >= _LEAST_ROUNDS and spent > total_seconds):
            break
        for name in running:
            calls = min(max(round(turn_seconds / best[name]), 1), _MOST_CALLS)
            seconds = turn(name, calls)
            best[name], spent = min(best[name], seconds), spent + seconds * calls
        limit = _HOPELESS * min(best.values())
    return best
