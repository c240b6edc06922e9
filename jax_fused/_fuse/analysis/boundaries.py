"""Finding, ahead of recognition, the arrays that later steps must start from as they are."""

from collections.abc import Container, Sequence

import jax.numpy as jnp

from jax_fused._dtypes import sum_dtype
from jax_fused._fuse.analysis.elementwise import COMPARISONS, constant, factors_of_product
from jax_fused._fuse.analysis.hints import MIXING
from jax_fused._fuse.analysis.masks import Selection
from jax_fused._fuse.graph.layout import is_view
from jax_fused._fuse.graph.nodes import Equation, Value


class Boundaries:
    def __init__(self, nodes: Sequence[Equation]) -> None:
        self._sources: dict[Value, Value] = {}
        for node in nodes:
            if is_view(node) or is_widening(node):
                self._sources[node.outputs[0]] = self._source(node.inputs[0])
        self._summed = {self._source(n.inputs[0]) for n in nodes if n.name == "reduce_sum"}
        selections = [Selection.of(value.equation) for value in self._summed]
        self._summed |= {self._source(each.kept) for each in selections if each}  # Under a mask.
        # The arrays whose squares are summed, as they are or less their own mean.
        self.standardised = set(filter(None, map(self._squared_in, self._summed)))
        # Those compared with another array, which may be their own maximum or activation. If that
        # came from a second computation, rounded differently, the two would never be equal.
        self.compared = {
            self._source(value)
            for node in nodes
            if node.name in COMPARISONS and all(constant(value) is None for value in node.inputs)
            for value in node.inputs
        }
        # Those that a cast has rounded to 16 bits and another widens again. Each says whether
        # nothing but views lies between the two.
        self.round_trips = _round_trips(nodes)

    def _source(self, value: Value) -> Value:
        """The array that `value` only rearranges or widens."""
        return self._sources.get(value, value)

    def _squared_in(self, product: Value) -> Value | None:
        if not (product.equation and (factors := factors_of_product(product.equation))):
            return None
        first, second = (self._uncentred(self._source(factor)) for factor in factors)
        return first if first is second else None

    def _uncentred(self, value: Value) -> Value:
        step = value.equation
        if step and step.name == "add" and value in self._summed:
            return value  # A residual sum with a norm of its own, as one of its terms may have had.
        terms = step.inputs if step and step.name in ("add", "sub") else ()
        whole = (self._source(term) for term in terms if term.shape == value.shape)
        return next((term for term in whole if term in self._summed), value)


def _round_trips(nodes: Sequence[Equation]) -> dict[Value, bool]:
    rounded: dict[Value, bool] = {}
    widened = {}
    for node in nodes:
        if len(node.outputs) != 1 or (out := node.outputs[0]).dtype is None or not node.inputs:
            continue
        operand, is_short = node.inputs[0], out.dtype in (jnp.bfloat16, jnp.float16)
        if operand in rounded and is_widening(node):
            widened[operand] = rounded[operand]
        elif operand in rounded and is_view(node):
            rounded[out] = rounded[operand]
        elif is_short and node.name == "convert_element_type" and operand.dtype == jnp.float32:
            rounded[out] = True
        elif is_short and node.name not in MIXING and _takes_whole(node, rounded):
            rounded[out] = False
    return widened


def _takes_whole(node: Equation, values: Container[Value]) -> bool:
    return any(value in values and value.shape == node.outputs[0].shape for value in node.inputs)


def is_widening(node: Equation) -> bool:
    is_cast = node.name == "convert_element_type"
    return is_cast and node.outputs[0].dtype == sum_dtype(node.inputs[0].dtype)
