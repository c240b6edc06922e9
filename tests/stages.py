"""Running one stage on the native kernels, against its expansion in float64."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

from jax_fused import _native, _primitives
from jax_fused._geometry import Geometry, dilated
from jax_fused._primitives import slices
from jax_fused._primitives.chain import Link, part_of
from jax_fused._primitives.plans import plans_for
from jax_fused._primitives.stage import Options, Role
from jax_fused._steps import ACTIVATIONS, KEEP, Step
from tests.accuracy import assert_close, in_float64, normal, platform, tolerance


def geometry(
    input, window, channels, *, strides=1, padding=None, dilation=1, groups=1, exact=False
):
    """`channels` is (in, out). Padding is an int or pairs, by default half the window."""

    def per_axis(value):
        return (value,) * len(input) if isinstance(value, int) else tuple(value)

    window, dilation = per_axis(window), per_axis(dilation)
    if padding is None:
        padding = [((reach - 1) // 2, reach // 2) for reach in dilated(window, dilation)]
    pairs = tuple((pad, pad) if isinstance(pad, int) else tuple(pad) for pad in per_axis(padding))
    precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
    return Geometry(
        tuple(input), window, per_axis(strides), pairs, dilation, *channels, groups, precision
    )


@st.composite
def geometries(draw, pool=False):
    rank = draw(st.sampled_from([2, 3, 1, 2]))
    longest = {1: 70, 2: 13, 3: 6}[rank]
    # Fast paths take the ordinary cases, which random options would seldom all hit at once.
    ordinary = draw(st.booleans())
    axes = []
    for _ in range(rank):
        window = draw(st.sampled_from([3, 1, 2, 3, 4, 5]))
        dilation = 1 if pool or ordinary else draw(st.sampled_from([1, 1, 2, 3]))
        reach = (window - 1) * dilation + 1
        pads = st.integers(0 if pool else -1, reach)
        low, high = ((reach - 1) // 2, reach // 2) if ordinary else (draw(pads), draw(pads))
        size = max(
            draw(st.integers(1, longest)), reach - low - high, 1 - min(low, 0) - min(high, 0)
        )
        stride = draw(st.sampled_from([1, 2] if ordinary else [1, 2, 3, 4]))
        axes.append((size, window, stride, (low, high), dilation))
    if ordinary:
        axes = [(size, *axes[0][1:]) for size, *_ in axes]
    size, window, strides, padding, dilation = zip(*axes, strict=True)
    widths = st.sampled_from([8, 1, 3, 16, 5, 24, 32, 33, 4, 72])
    kind = (
        "depthwise" if pool else draw(st.sampled_from(["dense", "dense", "grouped", "depthwise"]))
    )
    if kind == "dense":
        groups, channels = 1, (draw(widths), draw(widths))
    elif kind == "grouped":
        groups = draw(st.integers(2, 4))
        channels = [groups * draw(st.sampled_from([8, 2, 3, 4, 16, 1])) for _ in range(2)]
    else:
        groups = draw(widths)
        channels = groups, groups * (1 if pool else draw(st.sampled_from([1, 1, 2])))
    exact = not pool and draw(st.booleans())
    return geometry(
        size,
        window,
        channels,
        strides=strides,
        padding=padding,
        dilation=dilation,
        groups=groups,
        exact=exact,
    )


# Every activation with each of its ties, as `chain` reads them.
ACTIVATION_WORDS = sorted(
    {f"{name}:{each.tie}" for name, known in ACTIVATIONS.items() for each in known.spellings}
)
_AFFINE = ("mean", "scale", "offset")
_PARTS = {
    **dict.fromkeys(("affine", "layer_norm", "rms_norm"), _AFFINE),
    **dict.fromkeys(("add", "multiply", "keep"), ("operand",)),
    "prelu": ("alpha",),
}


def chain(text):
    """Links from words such as "affine add* leaky_relu:mean", with None for each operand.

    A star gives a sum an affine. "add/pixel" and "multiply/pixel" have one value for each pixel.
    """
    links = []
    for word in text.split():
        name, _, tie = word.removesuffix("/pixel").removesuffix("*").partition(":")
        step = Step.usual(name) if name in ACTIVATIONS else Step(name, alpha="norm" in name)
        step = dataclasses.replace(step, tie=tie or step.tie, alpha=step.alpha and 0.3)
        parts = (*_PARTS.get(name, ()), *_AFFINE * ("*" in word))
        links.append(Link(step, dict.fromkeys(parts, 1 if "/pixel" in word else None)))
    return links


def random_call(stage, shapes, options, dtype, seed=0, extra="", wide=False, **chains):
    """Operands and options. `shapes` is the input's and the output's, which differ for windows.

    The operands are the stage's own, its chains', and the `extra` ones. If `wide`, the chains'
    tensors are float32.
    """
    rng, slots = np.random.default_rng(seed), _own_slots(stage, options, chains, extra.split())
    links = {name: chain(text) for name, text in chains.items()}
    widths, options = options.chained(dict.fromkeys(slots), links)
    operands = {}
    for name in stage.ordered(widths):
        of_output = name.startswith("dy" if "dx" in stage.result_roles else ("dy", "out"))
        *pixels, channels = shapes[of_output]
        if name == "kernel":
            terms = options.geometry.taps * options.geometry.kernel_shape[-2]
            operands[name] = normal(rng, options.geometry.kernel_shape, dtype, terms**-0.5)
        elif name == "mask":
            bits = rng.integers(0, 2, (*pixels, channels), np.uint8)
            operands[name] = np.packbits(bits, axis=-1, bitorder="little")
        elif stage.role(name) is Role.SEGMENTS:
            operands[name] = normal(rng, (options.segments, channels))
        elif part_of(name):
            values = normal(rng, (*pixels, widths[name] or channels), np.float32 if wide else dtype)
            *chain_name, index = name.partition("_")[0]
            is_mask = options.steps("".join(chain_name))[int(index)] == KEEP
            operands[name] = values > -0.5 if is_mask else values
        else:
            if name != "dy" and options.geometry and options.geometry.slices:
                channels = options.geometry.slices[int(name.partition(".")[2] or 0)]
            is_result = name == "dy" and options.result_dtype
            operands[name] = normal(rng, (*pixels, channels), is_result or dtype)
    return operands, options


def _own_slots(stage, options, chains, extra):
    if stage is _primitives.pointwise_backward:
        return ["x", *(extra or ["dy"])]
    if stage.family != "convolution":
        return list(stage.operand_roles)
    x = slices.slots("x", options.geometry)
    if stage is _primitives.conv_input_grad:
        return ["dy", "kernel", *x * bool(chains.get("x")), *extra]
    if stage is _primitives.conv_gradients:
        return ["dy", "kernel", *x, *extra]
    return [*x, "kernel" if stage is _primitives.conv_forward else "dy"]


def call_stage(stage, operands, results, options):
    """tests/sharding replaces this, to run the same checks on a mesh."""
    return stage(operands, results, options)


def run_stage(stage, operands, results, options):
    native = options.replace(implementation="native")
    return jax.jit(lambda arrays: call_stage(stage, arrays, results, native))(operands)


def plans_of(stage, operands, results, options):
    wanted = stage.with_companions(results, options)
    return list(plans_for(stage, operands, wanted, options, _native.backend_for(platform())))


def check_stage(stage, operands, results, options, every_plan=False):
    """Asserts that the kernels agree with float64, and returns their results."""
    others = plans_of(stage, operands, results, options)[1:] if every_plan else []
    native = options.replace(implementation="native")
    calls = {plan: native.replace(plan=plan) for plan in (options.plan, *others)}
    by_plan = jax.jit(
        lambda arrays: {plan: call_stage(stage, arrays, results, calls[plan]) for plan in calls}
    )(operands)
    in_lax = options.replace(implementation="xla", result_dtype=None)
    expected = in_float64(lambda arrays: stage(arrays, results, in_lax), operands)
    exact = options.geometry is None or options.geometry.precision == lax.Precision.HIGHEST
    for plan, name in itertools.product(by_plan, by_plan[options.plan]):
        value, label = by_plan[plan][name], f"{name} {plan}".strip()
        is_own_type = name == "y" and options.result_dtype
        limit = tolerance((value if is_own_type else next(iter(operands.values()))).dtype, exact)
        if jnp.issubdtype(value.dtype, jnp.integer):
            np.testing.assert_array_equal(value, expected[name], err_msg=label)
        else:
            # Operands are of order 1, so a result that cancels is judged against its terms.
            floor = 0.5 * np.sqrt(value.size) if value.size < 64 or value.ndim == 2 else 0
            assert_close({label: value}, {label: expected[name]}, limit, floor)
    return by_plan[options.plan]


def check_rounded_sums(stage, operands, results, options):
    """Asserts that each plan's rounded sums, times the scale, are the sums of what it stores."""
    check_stage(stage, operands, results, options)
    stored = {"x0": ("dx", "x"), "x1": ("x1_gradient", "x1_operand")}
    for plan in plans_of(stage, operands, results, options) or [""]:
        found = run_stage(stage, operands, results, options.replace(plan=plan))

        def by_segment(name, arrays=operands | found):
            pieces = [array for slot, array in arrays.items() if slot.partition(".")[0] == name]
            array = np.concatenate(pieces, -1).astype(np.float64)
            return array.reshape(options.segments, -1, array.shape[-1])

        for step in (step for step in stored if f"{step}_rounded_sum" in found):
            gradient, tensor = map(by_segment, stored[step])
            gradient -= by_segment("add") if step == "x0" and "add" in operands else 0
            centred = tensor - by_segment(f"{step}_mean")
            for name, terms in {"sum": gradient, "centred_sum": gradient * centred}.items():
                actual = by_segment(f"{step}_rounded_{name}") * by_segment(f"{step}_scale")
                expected, label = terms.sum(1, keepdims=True), f"{step} {name} {plan}"
                assert_close({label: actual}, {label: expected}, 1e-5, np.linalg.norm(terms) + 1)


def check_conv(
    stage,
    results,
    geometry,
    *,
    batch=2,
    dtype=jnp.float32,
    segments=1,
    y_dtype=None,
    every_plan=False,
    **call,
):
    """For example `check_conv(conv_forward, ["y_mean"], geometry, x="affine relu")`."""
    options = Options(geometry=geometry, segments=segments, result_dtype=y_dtype)
    shapes = geometry.input_shape(batch), geometry.output_shape(batch)
    operands, options = random_call(stage, shapes, options, dtype, **call)
    return check_stage(stage, operands, results, options, every_plan)


def check_pointwise(stage, results, shape, *, dtype=jnp.float32, segments=1, y_dtype=None, **call):
    """Or the moments."""
    operands, options = random_call(
        stage, [shape] * 2, Options(segments=segments, result_dtype=y_dtype), dtype, **call
    )
    return check_stage(stage, operands, results, options)


def check_pool(geometry, *, batch=2, dtype=jnp.float32, seed=0):
    """Both directions, on data with ties, NaN and infinities."""
    rng = np.random.default_rng(seed)
    values = [*range(-6, 7), -np.inf, np.inf, np.nan]
    odds = np.array([*[8] * 13, 8, 1, 1]) / 114
    x = rng.choice(values, geometry.input_shape(batch), p=odds).astype(dtype)
    options = Options(geometry=geometry)
    pooled = jax.device_get(check_stage(_primitives.max_pool, {"x": x}, ["y", "argmax"], options))
    for name, value in pooled.items():
        alone = run_stage(_primitives.max_pool, {"x": x}, [name], options)[name]
        np.testing.assert_array_equal(np.asarray(alone, float), np.asarray(value, float))
    dy = rng.integers(-3, 4, pooled["y"].shape).astype(dtype)
    check_stage(_primitives.max_pool_grad, {"dy": dy, "argmax": pooled["argmax"]}, ["dx"], options)


def resize_workspace(monkeypatch, resize):
    """Gives later calls `resize(size)` bytes. Returns a list that collects the sizes they want."""
    plans, wanted = _native.Backend.plans, []

    def resized(backend, *call):
        found = plans(backend, *call)
        wanted.extend(size for _, size in found[:1])
        return [(name, resize(size)) for name, size in found]

    monkeypatch.setattr(_native.Backend, "plans", resized)
    return wanted
