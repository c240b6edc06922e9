"""Reading the kernels of a compiled program from its text."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:,|$)(.*)")
_HEADER = re.compile(r"^(?:ENTRY )?(%\S+) \(.*\{$", re.MULTILINE)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_ATTRIBUTE = re.compile(
    r'(\w+) = (?:"(.*?)"|(-?\d+) : i64|dense<\[?(.*?)\]?> : tensor<(\d+)x(i64|f32)>)'
)
_KINDS = {"pred": "bool", "bf": "bfloat", "f": "float", "s": "int", "u": "uint"}
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
_CONTROL_FLOW = {"while", "conditional", "call"}


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    operands: tuple[jax.ShapeDtypeStruct, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    details: str
    convolves: bool = False  # Through cuDNN's custom call or, in newer releases, in a fusion.

    @property
    def target(self) -> str:
        found = re.search(r'custom_call_target="(.*?)"', self.details)
        return found[1] if found else ""

    @property
    def attributes(self) -> dict[str, Any]:
        """A custom call's texts, integers and arrays."""
        found: dict[str, Any] = {}
        for name, text, integer, numbers, size, kind in _ATTRIBUTE.findall(self.details):
            if size:
                dtype = np.int64 if kind == "i64" else np.float32
                found[name] = np.full(int(size), dtype(numbers.split(",")))
            else:
                found[name] = np.int64(integer) if integer else text
        return found


def instructions(text: str) -> list[Instruction]:
    """Those that do work, in a program whose only loops are on tiny arrays, such as random keys."""
    entry = text[text.index("\nENTRY ") :].partition("\n}")[0].splitlines()[2:]
    types: dict[str, tuple[jax.ShapeDtypeStruct, ...]] = {}
    bodies = (body.strip() for body in text.split("\n}"))
    convolving = {_HEADER.findall(body)[-1] for body in bodies if " convolution(" in body}
    found = []
    for line in entry:
        parts = _INSTRUCTION.fullmatch(line)
        if parts is None or (parts[3] in _CONTROL_FLOW and not _is_tiny(parts[2])):
            raise ValueError(f"cannot count this instruction: {line[:200]}")
        name, results, opcode, operands, details = parts.groups()
        types[name] = arrays(results)
        if opcode not in _FREE:
            inputs = (array for each in re.findall(r"%[^\s,]+", operands) for array in types[each])
            called = re.findall(r"calls=(%[^\s,]+)", details)
            convolves = "__cudnn$conv" in details or not convolving.isdisjoint(called)
            found.append(Instruction(name, opcode, tuple(inputs), types[name], details, convolves))
    return found


def _is_tiny(results: str) -> bool:
    return all(a.size <= 128 and jnp.issubdtype(a.dtype, jnp.integer) for a in arrays(results))


def arrays(types: str) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Those of an instruction's type, such as "(f32[2,3], s32[])"."""
    return tuple(_array(*array) for array in _ARRAY.findall(types))


def size_in_bytes(*arrays: jax.ShapeDtypeStruct) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays)


def _array(element: str, sizes: str) -> jax.ShapeDtypeStruct:
    kind = element.rstrip("0123456789")
    shape = tuple(int(size) for size in sizes.split(",") if size)
    return jax.ShapeDtypeStruct(shape, jnp.dtype(_KINDS[kind] + element.removeprefix(kind)))
