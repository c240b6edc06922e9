"""Guessing which axes of each array are its batch and its channels.

Any guess gives the right result, since every rewrite is checked against the layout it uses. A good
one finds the norms and needs no transposes, and having none keeps the kernels away from arrays,
such as a transformer's, that they were not made for.
"""

import collections
from collections.abc import Iterator, Sequence

from jax_fused._fuse import windows
from jax_fused._fuse.graph import Equation, Value
from jax_fused._fuse.layout import Layout, is_view
from jax_fused._primitives import STAGES_BY_NAME
from jax_fused._primitives.stage import Role

_RESIZING = {"concatenate", "pad", "slice", "split", "reduce_window_max", "reduce_window_sum"}
# A layout says nothing about the other arrays of these operations.
MIXING = {"conv_general_dilated", "dot_general", *STAGES_BY_NAME}
_SQUARING = {"square", "integer_pow", "pow", "mul"}
_Hint = tuple[Value, Layout | None]  # None marks a kernel, which is never taken for a tensor.


def guess_layouts(nodes: Sequence[Equation]) -> dict[Value, Layout]:
    touching = collections.defaultdict(list)
    for node in nodes:
        if node.name not in MIXING:
            for value in (*node.inputs, *node.outputs):
                touching[value].append(node)
    hints: dict[Value, Layout | None] = {}

    def spread(seeds: Iterator[_Hint]) -> None:
        pending = collections.deque(seeds)
        while pending:
            value, layout = pending.popleft()
            if value not in hints and value.shape and 0 not in value.shape:
                hints[value] = layout
                for node in touching[value]:
                    pending.extend(_across(node, value, layout))

    spread(hint for node in nodes for hint in _from_convolution(node))
    for node in nodes:
        if node.name == "reduce_sum" and node.inputs[0] not in hints:
            spread(_from_sum_of_squares(node))
    return {value: layout for value, layout in hints.items() if layout}


def _from_convolution(node: Equation) -> Iterator[_Hint]:
    if node.name == "conv_general_dilated":
        yield from windows.operand_layouts(node)
    elif stage := STAGES_BY_NAME.get(node.name):
        roles = [stage.operand_roles[name] for name in node.params["operands"]]
        roles += [stage.result_roles[name] for name in node.params["results"]]
        for value, role in zip((*node.inputs, *node.outputs), roles, strict=True):
            if role is Role.SAMPLES:
                yield value, Layout.ordered(value.shape)


def _across(node: Equation, known: Value, layout: Layout | None) -> Iterator[_Hint]:
    for value in (*node.inputs, *node.outputs):
        if value is known or 0 in value.shape:
            continue
        if layout is None:
            if is_view(node) or value.shape == known.shape:
                yield value, None
            continue
        guess = None
        if is_view(node):
            guess = layout.after(node) if known is node.inputs[0] else layout.before(node)
        elif value.shape == known.shape:
            guess = layout
        elif node.name in _RESIZING and len(value.shape) == len(known.shape):
            guess = layout.resized(value.shape)
        if guess:
            yield value, guess


def _from_sum_of_squares(node: Equation) -> Iterator[_Hint]:
    """With no convolution nearby, a norm is taken to be channels last or channels first."""
    summed = source = node.inputs[0]
    passed: set[str] = set()
    while (step := source.equation) and step.name not in passed & _SQUARING:
        if step.name not in (*_SQUARING, "sub", "convert_element_type", "reshape"):
            break
        if step.name != "reshape" and step.inputs[0].shape != source.shape:
            break
        passed.add(step.name)
        source = step.inputs[0]
        if step.name == "reshape":
            break
    kept = [axis for axis in range(len(summed.shape)) if axis not in node.params["axes"]]
    rank = len(source.shape)
    is_trivial = all(summed.shape[axis] == 1 for axis in node.params["axes"])
    if not passed & _SQUARING or rank < 2 or is_trivial or 0 in source.shape:
        return
    # Along the last axis, per-sample statistics of rank 3 or less are a layer norm's.
    orders = {tuple(range(rank)): rank > 2, (0, *range(2, rank), 1): rank > 3}
    for order, may_be_per_sample in orders.items():
        layout = Layout.ordered(source.shape, order).reshaped(summed.shape)
        segments = layout.segments_spanning(kept) if layout else None
        if segments == 1 or (segments is not None and may_be_per_sample):
            yield summed, layout
            return
