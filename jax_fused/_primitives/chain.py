"""Chains of pointwise steps: their slots, and their values and gradients in `lax`.

A chain is named for the tensor that it applies to: "x", "dy" or "out". Step i of chain c has its
operands in slots such as `c{i}_scale`. Going backward through chain "x" gives `x{i}_sum`,
`x{i}_centred_sum` and `x{i}_gradient`, which common/calls.h defines. In 16 bits, a norm asks for
`x{i}_rounded_sum` and `x{i}_rounded_centred_sum` in place of the first two.
"""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_fused._lax.unit import standardise_pixels
from jax_fused._mesh import vary, varying_axes
from jax_fused._primitives.rounded_sums import as_stored, is_16_bit
from jax_fused._primitives.segments import spread, total, widened
from jax_fused._steps import ADD, AFFINE, KEEP, MULTIPLY, Step

Steps = tuple[Step, ...]

# An affine is `(v - mean) * scale + offset`. Any part may be left out, and then has this value.
# Only -0.0 can be added to any number, and change neither its value nor the sign of a zero.
NEUTRAL = {"mean": 0.0, "scale": 1.0, "offset": -0.0}
_PARTS = (*NEUTRAL, "alpha", "operand")
_ROUNDED_SUMS = {"sum": "rounded_sum", "centred_sum": "rounded_centred_sum"}
_SLOT = re.compile(r"(x|dy|out)(\d)_(\w+)")


class Link(NamedTuple):
    """A step with its operands, by part. An "add" may put its operand through an affine."""

    step: Step
    operands: Mapping[str, Any] = {}

    @property
    def has_affine(self) -> bool:
        return self.step.is_affine or not self.operands.keys().isdisjoint(NEUTRAL)


def part_of(slot: str) -> str | None:
    """What a chain's slot holds, such as "scale". None for any other slot."""
    found = _SLOT.fullmatch(slot)
    return found[3] if found else None


def links_of(chain: str, steps: Steps, slots: Mapping[str, Any]) -> list[Link]:
    return [
        Link(step, {p: slots[name] for p in _PARTS if (name := f"{chain}{index}_{p}") in slots})
        for index, step in enumerate(steps)
    ]


def slots_of(chain: str, links: Iterable[Link]) -> dict[str, Any]:
    return {
        f"{chain}{index}_{part}": operand
        for index, link in enumerate(links)
        for part, operand in link.operands.items()
    }


def outside(chain: str, slots: Mapping[str, Any]) -> dict[str, Any]:
    """The slots that are not this chain's."""
    return {n: v for n, v in slots.items() if not ((m := _SLOT.fullmatch(n)) and m[1] == chain)}


def in_order(chain: str, links: Iterable[Link]) -> list[Link]:
    """Without idle affines, except that chain "x" starts with one, as the compiled chains do."""
    kept = [link for link in links if link.operands or link.step != AFFINE]
    lacks_affine = chain == "x" and kept and not kept[0].step.is_affine
    return [Link(AFFINE), *kept] if lacks_affine else kept


def attributes(chain: str, steps: Steps) -> dict[str, Any]:
    if not steps:
        return {}
    words = (step.name if step.tie == "below" else f"{step.name}:{step.tie}" for step in steps)
    alphas = tuple(float(step.alpha) for step in steps)
    return {f"{chain}_steps": " ".join(words), f"{chain}_alphas": alphas}


def degree(chain: str, steps: Steps, of_input: int, unknown: Collection[str]) -> int:
    """Of the chain's result in the `unknown` slots: 0 if constant, 1 if linear, or else more."""
    result = of_input
    for step, operands in links_of(chain, steps, dict.fromkeys(unknown)):
        result *= 2 if step.is_pixel_norm else 1
        start = result if step.is_affine else int("operand" in operands)
        scaled = max(start, "mean" in operands) + ("scale" in operands)
        term = max(scaled, "offset" in operands)
        if step.is_affine or step == ADD:
            result = term if step.is_affine else max(result, term)
        elif step != KEEP:
            result = result + term if step == MULTIPLY else 2 * result + ("alpha" in operands)
    return result


def evaluate(links: Iterable[Link], values: Array) -> Array:
    """Operands are cast to the type of `values`."""
    for link in links:
        values = _step_value(link, values)
    return values


def pull_back(
    links: Sequence[Link],
    x: Array,
    g: Array,
    segments: int,
    last_input: Array | None = None,
    add: Array | None = None,
    wanted: Collection[str] = (),
) -> dict[str, Array]:
    """`dx` and every backward result of chain "x", for the gradient `g` of its result.

    All of those are in the type that sums are taken in. `last_input` stands in for the last step's
    input, where it gives the same slope. `add` joins `dx`. A step's sums are rounded if `wanted`
    asks for those.
    """
    inputs = [widened(x)]
    for link in links[:-1]:
        inputs.append(_step_value(link, inputs[-1]))
    inputs[-1] = inputs[-1] if last_input is None else last_input
    results: dict[str, Array] = {}
    for index in reversed(range(len(links))):
        link, v, found = links[index], inputs[index], {}
        operands = _spread(link, v)
        if link.step.is_pixel_norm:
            g, v = vary((g, v), varying_axes((g, v, operands)))
            v, through_norm = jax.vjp(functools.partial(standardise_pixels, step=link.step), v)
        scaled = g * operands["scale"] if "scale" in operands else g
        if index == 0 and link.step == AFFINE and add is not None:
            scaled, add = scaled + widened(add), None
        if link.has_affine:
            centred = v if link.step.is_affine else operands.get("operand", 0)
            centred = centred - operands["mean"] if "mean" in operands else centred
            summed, names = g, list(_ROUNDED_SUMS)
            if f"x{index}_rounded_sum" in wanted:
                scale, stored = (
                    operands.get("scale", jnp.ones((), g.dtype)),
                    link.operands.get("operand", x),
                )
                scaled, summed = as_stored(g, scale, scaled, stored.dtype)
                names = list(_ROUNDED_SUMS.values())
            sums = total(summed, segments), total(summed * centred, segments)
            found = dict(zip(names, sums, strict=True))
        if link.step.is_affine:
            g = through_norm(scaled)[0] if link.step.is_pixel_norm else scaled
        elif link.step == KEEP:
            g = _step_value(link, g)
        elif link.step == ADD:
            found["gradient"] = scaled
        elif link.step == MULTIPLY:
            found["gradient"], g = g * v, g * operands["operand"]
        else:
            primals = [v, *(jnp.broadcast_to(alpha, v.shape) for alpha in operands.values())]
            g, primals = vary((g, primals), varying_axes((g, primals)))
            g, *of_alpha = jax.vjp(link.step.activate, *primals)[1](g)
            found = {"sum": total(of_alpha[0], segments)} if of_alpha else {}
        results |= {f"x{index}_{name}": array for name, array in found.items()}
    return results | {"dx": g if add is None else g + widened(add)}


def backward_results(
    slots: Iterable[str], steps: Steps, saved: Mapping[str, Array], wanted: Collection[str]
) -> dict[str, str]:
    """For these operands of chain "x", the backward results from which their gradients follow."""
    rounded = _steps_with_rounded_sums(steps, saved, wanted)

    def result(index: int, part: str | None) -> str:
        if part == "operand":
            return f"x{index}_gradient"
        name = "centred_sum" if part == "scale" else "sum"
        if index in rounded:
            return f"x{index}_{_ROUNDED_SUMS[name]}"
        # A sum passes the gradient on unchanged, and the compiled chains add it up only once.
        is_shared = name == "sum" and index == 1 and steps[1] == ADD
        return result(0, part) if is_shared else f"x{index}_{name}"

    return {slot: result(int(slot[1]), part_of(slot)) for slot in slots}


def _steps_with_rounded_sums(
    steps: Steps, saved: Mapping[str, Array], wanted: Collection[str]
) -> set[int]:
    """Those whose affine may come from the moments of a 16-bit tensor whose gradient is wanted.

    A norm that is spelt `x * scale + offset`, as in Keras, looks like any other learnt scale. Only
    a bias is known to have nothing to cancel.
    """
    if not steps or steps[0] != AFFINE or not is_16_bit(saved["x"].dtype):
        return set()
    tensors = {index: f"x{index}_operand" for index, step in enumerate(steps) if step == ADD}
    sources = {name.partition(".")[0] for name in wanted}  # Any slice stands for "x".
    rounded = {
        index
        for index, tensor in ({0: "x"} | tensors).items()
        if tensor in sources and not sources.isdisjoint((f"x{index}_mean", f"x{index}_scale"))
    }
    return rounded and rounded | {0}


def with_rounded_companions(results: Iterable[str]) -> tuple[str, ...]:
    """Rounded sums come in pairs, with the first step's, and in place of the plain ones."""
    names = list(results)
    if steps := {name[:2] for name in names if part_of(name) in _ROUNDED_SUMS.values()}:
        pairs = [
            (f"{step}_{a}", f"{step}_{b}")
            for step in steps | {"x0"}
            for a, b in _ROUNDED_SUMS.items()
        ]
        replaced = dict(pairs)
        of_chain = {*filter(part_of, names), *replaced.values()} - replaced.keys()
        return *(name for name in names if not part_of(name)), *sorted(of_chain)
    return tuple(names)


def with_rounded_types(types: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the rounded sums to the types of the other backward results."""
    sums = {name: part for name in types if (part := part_of(name)) in _ROUNDED_SUMS}
    return {
        **types,
        **{f"{name[:2]}_{_ROUNDED_SUMS[str(part)]}": types[name] for name, part in sums.items()},
    }


def operand_gradients(
    sources: Mapping[str, str], saved: Mapping[str, Array], results: Mapping[str, Array]
) -> dict[str, Array]:
    """`sources` is from `backward_results`."""
    gradients = {}
    for slot, source in sources.items():
        gradient = results[source]
        is_mean = part_of(slot) == "mean"
        gradients[slot] = -saved.get(f"{slot[:2]}_scale", 1) * gradient if is_mean else gradient
    return gradients


def _spread(link: Link, values: Array) -> dict[str, Array]:
    return {
        part: (array if part == "operand" else spread(array, values)).astype(values.dtype)
        for part, array in link.operands.items()
    }


def _step_value(link: Link, values: Array) -> Array:
    if link.step == KEEP:
        return jnp.where(link.operands["operand"], values, 0)
    operands = _spread(link, values)
    if link.step.is_pixel_norm:
        return _step_value(link._replace(step=AFFINE), standardise_pixels(values, link.step))
    if link.step == MULTIPLY:
        return values * operands["operand"]
    if link.step not in (AFFINE, ADD):
        return link.step.activate(values, operands.get("alpha"))
    term = values if link.step == AFFINE else operands.get("operand", jnp.zeros_like(values))
    term = term - operands["mean"] if "mean" in operands else term
    term = term * operands["scale"] if "scale" in operands else term
    term = term + operands["offset"] if "offset" in operands else term
    return term if link.step == AFFINE else values + term
