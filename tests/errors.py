"""An operation's errors against the float64 reference."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._arguments import options
from jax_fused._check.cases import normal
from jax_fused._steps import ACTIVATIONS, Step


def relative_error(actual: Any, expected: Any, floor: float = 0.0) -> float:
    """The L2 error over the norm of `expected`, or over `floor` if that is larger.

    It is infinite if the shapes differ, or if NaNs and infinities are not in the same places.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.isfinite(actual[finite]).all():
        return np.inf
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    size = max(float(np.linalg.norm(expected[finite])), floor, float(np.finfo(np.float32).tiny))
    return float(np.linalg.norm(actual[finite] - expected[finite])) / size


@contextlib.contextmanager
def float64() -> Iterator[None]:
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        yield


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` of the same rounded inputs, computed in float64."""

    def widen(array: Any) -> Any:
        return np.asarray(array, np.float64 if jnp.issubdtype(array.dtype, jnp.floating) else None)

    with float64():
        return jax.tree.map(np.asarray, jax.jit(function)(*jax.tree.map(widen, arguments)))


def native_errors(
    function: Callable[..., Any], arrays: Sequence[Any], activation: str | None = None
) -> dict[str, float]:
    """The error of each result of `function`, and of the gradient for each of `arrays`.

    `function` takes the arrays and `implementation`, and `activation` if one is given. Its first
    result is the one differentiated.
    """
    tail = {} if activation is None else {"activation": activation}

    def evaluate(implementation: str, dy: Any, *arrays: Any) -> dict[str, Any]:
        def first_and_all(*arrays: Any) -> tuple[Any, list[Any]]:
            results = jax.tree.leaves(function(*arrays, implementation=implementation, **tail))
            return results[0], results

        _, pull_back, results = jax.vjp(first_and_all, *arrays, has_aux=True)
        named = {f"result {index}": result for index, result in enumerate(results)}
        return named | {f"gradient {index}": each for index, each in enumerate(pull_back(dy))}

    def without_activation(*arrays: Any) -> Any:
        return jax.tree.leaves(function(*arrays, implementation="xla"))[0]

    output = jax.eval_shape(without_activation, *arrays)
    dy = normal(0, output.shape, output.dtype)
    step = options.activation(activation)
    if isinstance(step, Step) and (kinks := ACTIVATIONS[step.name].kinks):
        # Near a kink, rounding decides the slope, so nothing is sent back through there.
        z = in_float64(without_activation, *arrays)
        margin = 0.1 if output.dtype == jnp.bfloat16 else 0.02
        dy[np.min([abs(z - kink) for kink in kinks], axis=0) < margin] = 0

    actual = jax.jit(evaluate, static_argnums=0)("native", dy, *arrays)
    expected = in_float64(lambda *arrays: evaluate("xla", *arrays), dy, *arrays)

    def floor(name: str) -> float:
        # A per-channel gradient sums `dy` and may cancel, as a bias's does before a norm.
        is_sum = name.startswith("gradient") and expected[name].ndim == 1
        return 0.25 * float(np.linalg.norm(dy.astype(np.float64))) if is_sum else 0.0

    return {name: relative_error(actual[name], expected[name], floor(name)) for name in actual}
