"""What a value is: a per-channel affine function of a tensor, with a residual and an activation."""

import dataclasses
import math
from collections.abc import Callable

from jax import Array, lax

from jax_fused._activation import Activation
from jax_fused._dtypes import count_as, sum_dtype
from jax_fused._fuse.graph import Function, Origin, Value
from jax_fused._fuse.layout import Layout


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """`activation((tensor - mean) * scale + offset + residual)`, with any part left out.

    The tensors are channels last, and the per-channel parts have one row or one for each sample.
    """

    tensor: Value
    mean: Value | None = None
    scale: Value | None = None
    offset: Value | None = None
    residual: Value | None = None
    activation: Activation = Activation.NONE
    norm: str = ""  # The kind of norm that the affine is, if it is one.

    @property
    def rows(self) -> dict[str, Value]:
        parts = {"mean": self.mean, "scale": self.scale, "offset": self.offset}
        return {name: value for name, value in parts.items() if value}

    @property
    def segments(self) -> int:
        return most_segments(*(value.shape[0] for value in self.rows.values()))

    @property
    def is_affine(self) -> bool:
        return self.residual is None and not self.activation

    @property
    def is_bare(self) -> bool:
        return self.is_affine and not self.rows

    def plus(self, origin: Origin, rows: Value) -> "Expression":
        return dataclasses.replace(self, offset=_sum(origin, self.offset, rows))

    def minus(self, origin: Origin, rows: Value) -> "Expression":
        if self.scale is None:
            return dataclasses.replace(self, mean=_sum(origin, self.mean, rows))
        return dataclasses.replace(self, offset=_difference(origin, self.offset, rows))

    def times(self, origin: Origin, rows: Value) -> "Expression":
        if self.scale is None:
            # Subtracting before scaling, as the user did, keeps a large mean from costing digits.
            mean = _difference(origin, self.mean, self.offset) if self.offset else self.mean
            return dataclasses.replace(self, mean=mean, scale=rows, offset=None)
        offset = self.offset and on_rows(origin, lax.mul, self.offset, rows)
        scale = on_rows(origin, lax.mul, self.scale, rows)
        return dataclasses.replace(self, scale=scale, offset=offset)

    def at(self, origin: Origin, rows: Value) -> Value:
        """The affine's value where the tensor's is `rows`."""
        for function, part in ((lax.sub, self.mean), (lax.mul, self.scale), (lax.add, self.offset)):
            if part:
                rows = on_rows(origin, function, rows, part)
        return rows


@dataclasses.dataclass(frozen=True)
class Meaning:
    """One of the user's arrays, as one expression or as the product of two affines of a tensor."""

    layout: Layout
    factors: tuple[Expression, ...]


def most_segments(*counts: int) -> int:
    return next((count for count in counts if count != 1), 1)


def on_rows(origin: Origin, function: Callable[..., Array], *rows: Value) -> Value:
    """An elementwise function of per-channel arrays."""
    widest = next((value for value in rows if value.shape[0] != 1), rows[0])
    result = Value(widest.shape, widest.dtype, widest.spec)
    Function(origin, function, rows, result)
    return result


def as_rows(origin: Origin, operand: Value, layout: Layout, tensor: Value) -> Value | None:
    """An operand that broadcasts against `layout` as per-channel rows, if pixels share it."""
    varying = [axis for axis, size in enumerate(operand.shape) if size != 1]
    if (segments := layout.segments_spanning(varying)) is None:
        return None
    dtype = sum_dtype(tensor.dtype)
    rows = tensor.beside((segments, tensor.shape[-1]), dtype, segments != 1)

    def function(array: Array) -> Array:
        return layout.to_rows(lax.convert_element_type(array, dtype), segments)

    Function(origin, function, [operand], rows)
    return rows


def sum_from_moments(
    origin: Origin, summed: Meaning, moments: tuple[Value, Value], axes: tuple[int, ...], out: Value
) -> None:
    """Makes `out`, a sum over `axes` that include all the pixels, a function of the moments."""
    mean, variance = moments
    average, *other = (factor.at(origin, mean) for factor in summed.factors)
    if other:
        for factor in summed.factors:
            if factor.scale:
                variance = on_rows(origin, lax.mul, variance, factor.scale)
        average = on_rows(
            origin, lambda a, b, v: lax.add(lax.mul(a, b), v), average, *other, variance
        )
    count = math.prod(summed.layout.tensor_shape[:-1]) // mean.shape[0]

    def total(rows: Array) -> Array:
        sums = lax.mul(rows, count_as(count, rows.dtype))
        return lax.reduce_sum(summed.layout.from_rows(sums), axes)

    Function(origin, total, [average], out)


def _sum(origin: Origin, first: Value | None, second: Value) -> Value:
    return on_rows(origin, lax.add, first, second) if first else second


def _difference(origin: Origin, first: Value | None, second: Value) -> Value:
    return on_rows(origin, lax.sub, first, second) if first else on_rows(origin, lax.neg, second)
