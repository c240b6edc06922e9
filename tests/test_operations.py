"""The public operations on the native kernels, against the float64 reference."""

import functools
import math

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jax_fused as jf
from jax_fused._check.cases import LAYERS, OPERATIONS
from jax_fused._dtypes import NATIVE_DTYPES
from tests.accuracy import assert_close, assert_matches_reference, normal, tolerance
from tests.compiled import compiled_text, has_xla_convolution, native_calls
from tests.operations import CASES, every_operation
from tests.stages import geometries

ACTIVATIONS = st.sampled_from(["relu", None, "relu6", "leaky_relu", "silu", "gelu", "hard_swish"])


class Layer:
    """Random data for a geometry, in either layout."""

    def __init__(self, geometry, batch, dtype, channels_first, seed):
        self.geometry, self.batch, self.dtype = geometry, batch, dtype
        self.channels_first = channels_first
        self.rng = np.random.default_rng(seed)
        self.layout = {"data_format": "channels_first" if channels_first else "channels_last"}
        self.window = {"strides": geometry.strides, "padding": geometry.padding, **self.layout}
        self.options = self.window | {
            "dilation": geometry.dilation,
            "groups": geometry.groups,
            "precision": geometry.precision,
        }
        self.exact = geometry.precision == jax.lax.Precision.HIGHEST

    def __repr__(self):
        return f"Layer({self.geometry}, {self.batch}, {self.dtype}, {self.layout})"

    def _tensor(self, shape):
        tensor = normal(self.rng, shape, self.dtype)
        return np.moveaxis(tensor, -1, 1) if self.channels_first else tensor

    def input(self):
        return self._tensor(self.geometry.input_shape(self.batch))

    def output(self):
        return self._tensor(self.geometry.output_shape(self.batch))

    def kernel(self):
        shape = self.geometry.kernel_shape
        kernel = normal(self.rng, shape, self.dtype, math.prod(shape[:-1]) ** -0.5)
        return np.moveaxis(kernel, (-1, -2), (0, 1)) if self.channels_first else kernel

    def vector(self, channels=None):
        return 1 + normal(self.rng, (channels or self.geometry.out_channels,), scale=0.3)

    def is_well_conditioned(self):
        """With few values or one weight per channel, a norm's gradient is all cancellation."""
        geometry = self.geometry
        taps = math.prod(map(min, geometry.window, geometry.input))
        pixels = min(math.prod(geometry.output), math.prod(geometry.input))
        return pixels >= 8 and taps * geometry.kernel_shape[-2] >= 3


def layers(pool=False):
    dtypes, seeds = st.sampled_from(NATIVE_DTYPES), st.integers(0, 1000)
    return st.builds(Layer, geometries(pool), st.integers(1, 3), dtypes, st.booleans(), seeds)


@given(layers(), ACTIVATIONS, st.booleans())
def test_conv(layer, activation, with_tail):
    def conv(x, kernel, bias=None, residual=None, **options):
        return jf.conv(x, kernel, bias, residual=residual, **layer.options, **options)

    arrays = [layer.input(), layer.kernel(), *[layer.vector(), layer.output()] * with_tail]
    assert_matches_reference(conv, arrays, activation, layer.exact)


@given(layers(), st.booleans())
def test_conv_input_grad(layer, with_add):
    add = layer.input()

    def input_grad(dy, kernel, addend=None, **options):
        return jf.conv_input_grad(dy, kernel, add.shape, add=addend, **layer.options, **options)

    arrays = [layer.output(), layer.kernel(), *[add] * with_add]
    assert_matches_reference(input_grad, arrays, exact=layer.exact)


@given(layers())
def test_conv_kernel_grad(layer):
    options = {"kernel_shape": layer.kernel().shape, **layer.options}
    kernel_grad = functools.partial(jf.conv_kernel_grad, **options)
    assert_matches_reference(kernel_grad, [layer.input(), layer.output()], exact=layer.exact)


@given(layers(), ACTIVATIONS, st.sampled_from(["SAME", "VALID", 0]), st.booleans())
def test_conv_transpose(layer, activation, padding, swapped):
    options = layer.options | {"padding": padding, "transpose_kernel": swapped}
    x = layer.output() if swapped else layer.input()
    bias = layer.vector(layer.geometry.in_channels if swapped else None)
    transposed = functools.partial(jf.conv_transpose, output_padding=int(swapped), **options)
    assert_matches_reference(transposed, [x, layer.kernel(), bias], activation, layer.exact)


@given(layers(), ACTIVATIONS, st.sampled_from([True, True, False]), st.booleans())
def test_conv_bn(layer, activation, training, with_tail):
    assume(layer.is_well_conditioned())
    stats = jf.RunningStats(layer.vector() - 1, abs(layer.vector()))
    norm = {"training": training, "momentum": 0.6, "unbiased_running_var": with_tail}

    def unit(x, kernel, scale, offset, bias=None, residual=None, **options):
        options |= layer.options | norm
        return jf.conv_bn(x, kernel, scale, offset, stats, bias=bias, residual=residual, **options)

    arrays = [layer.input(), layer.kernel(), layer.vector(), layer.vector()]
    arrays += [layer.vector(), layer.output()] * with_tail
    assert_matches_reference(unit, arrays, activation, layer.exact)


def groupings(channels):
    """Numbers of groups, with None for instance norm."""
    return st.sampled_from([None, *(n for n in range(1, channels + 1) if channels % n == 0)])


@given(layers(), ACTIVATIONS, st.data())
def test_conv_instance_and_group_norm(layer, activation, data):
    assume(layer.is_well_conditioned())
    groups = data.draw(groupings(layer.geometry.out_channels))
    function = functools.partial(jf.conv_group_norm, num_groups=groups)

    def unit(x, kernel, scale, offset, bias, residual, **options):
        options |= {"bias": bias, "residual": residual, **layer.options}
        return (function if groups else jf.conv_instance_norm)(x, kernel, scale, offset, **options)

    arrays = [layer.input(), layer.kernel(), *(layer.vector() for _ in range(3)), layer.output()]
    assert_matches_reference(unit, arrays, activation, layer.exact)


@given(layers(pool=True), ACTIVATIONS, st.sampled_from(["batch", "frozen", "group"]), st.data())
def test_norms(layer, activation, kind, data):
    assume(math.prod(layer.geometry.output) >= 8)
    stats = jf.RunningStats(layer.vector() - 1, abs(layer.vector()))
    function = functools.partial(jf.batch_norm, stats=stats, training=kind == "batch")
    if kind == "group":
        groups = data.draw(groupings(layer.geometry.out_channels))
        function = (
            functools.partial(jf.group_norm, num_groups=groups) if groups else jf.instance_norm
        )

    def norm(x, scale=None, offset=None, residual=None, **options):
        return function(x, scale, offset, residual=residual, **layer.layout, **options)

    arrays = [layer.output(), layer.vector(), layer.vector(), layer.output()]
    assert_matches_reference(norm, arrays[: data.draw(st.integers(1, 4))], activation, exact=True)


@given(layers(), ACTIVATIONS, st.sampled_from(["projection", "identity", "none"]), st.booleans())
def test_resnet_unit(layer, activation, shortcut, training):
    assume(layer.is_well_conditioned())
    stats = jf.RunningStats(layer.vector() - 1, abs(layer.vector()))

    def unit(x, kernel, scale, offset, z=None, *z_params, activation=None, **options):
        options |= {"z": z, "z_params": z_params or None, "z_stats": stats, **layer.options}
        params = jf.ConvBNParams(kernel, scale, offset)
        return jf.resnet_unit(x, params, stats, training=training, activation=activation, **options)

    arrays = [layer.input(), layer.kernel(), layer.vector(), layer.vector()]
    arrays += [layer.output()] * (shortcut != "none")
    if shortcut == "projection":
        channels, ones = layer.geometry.out_channels, (1,) * layer.geometry.rank
        assume(channels >= 3)
        shape = (channels, channels, *ones) if layer.channels_first else (*ones, channels, channels)
        arrays += [normal(1, shape, layer.dtype, channels**-0.5), layer.vector(), layer.vector()]
    assert_matches_reference(unit, arrays, activation, layer.exact)


@given(layers(pool=True))
def test_max_pool_and_its_gradient(layer):
    options = {"window": layer.geometry.window, **layer.window}
    x, dy = layer.input(), layer.output()
    assert_matches_reference(functools.partial(jf.max_pool, **options), [x], exact=True)
    assert_matches_reference(functools.partial(jf.max_pool_grad, **options), [x, dy], exact=True)


@pytest.mark.parametrize("dtype", NATIVE_DTYPES)
@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case.name)
@pytest.mark.sampled(len(LAYERS))
def test_each_kernel_family(case, dtype):
    assert_matches_reference(case.function, case.arrays(dtype), case.activation)


@pytest.mark.parametrize(
    "case",
    [case for case in OPERATIONS if "pool" not in case.name and case.name != "prelu"],  # Kinks.
    ids=lambda case: case.name,
)
@pytest.mark.sampled(8)
def test_finite_differences(case):
    smooth = {"activation": "silu"} if case.activation and case.name != "conv_bn_relu" else {}

    arrays = case.arrays()

    @jax.jit
    def function(*steps):
        # The steps are of unit size, so they are scaled as each array is.
        moved = [array + step * np.std(array) for array, step in zip(arrays, steps, strict=True)]
        return jax.tree.leaves(case.function(*moved, implementation="native", **smooth))[0]

    with jax.default_matmul_precision("highest"):
        jax.test_util.check_grads(
            function, [*map(np.zeros_like, arrays)], order=1, modes=["rev"], eps=1e-2
        )


@every_operation
@pytest.mark.sampled(7)
def test_runs_repeat_bit_for_bit_and_eager_agrees(case):
    def gradient(*arrays):
        y, pull_back = jax.vjp(lambda *a: jax.tree.leaves(case.bound("native")(*a))[0], *arrays)
        return y, pull_back(jnp.cos(y))

    arrays = case.arrays()
    jitted = jax.jit(gradient)
    first = jitted(*arrays)
    jax.tree.map(np.testing.assert_array_equal, jitted(*arrays), first)
    assert_close(gradient(*arrays), first, tolerance(jnp.float32), floor=1)


def test_a_training_step_is_all_custom_calls():
    def step(implementation):
        def loss(kernel, scale, x):
            route = {"implementation": implementation}
            hidden, _ = jf.conv_bn_relu(x, kernel, scale, scale, **route)
            y, _ = jf.conv_bn_relu(hidden, kernel * 2, scale, scale, residual=hidden, **route)
            return jnp.square(y).sum()

        arrays = normal(1, (3, 3, 8, 8)), normal(2, (8,)), normal(0, (2, 8, 8, 8))
        return compiled_text(jax.value_and_grad(loss, (0, 1)), *arrays)

    text = step("native")
    assert has_xla_convolution(step("xla")) and not has_xla_convolution(text)
    twice = ["conv_forward", "pointwise", "pointwise_backward", "conv_kernel_grad"] * 2
    # Nobody asked for the gradient of x, so the first unit has no input gradient.
    assert sorted(native_calls(text)) == sorted([*twice, "conv_input_grad"])


@pytest.mark.parametrize(
    ("wanted", "computed"),
    [(0, {"conv_input_grad"}), (1, {"conv_kernel_grad"}), (2, set())],
)
def test_a_discarded_gradient_is_not_computed(wanted, computed):
    arrays = normal(0, (2, 8, 8, 8)), normal(1, (3, 3, 8, 8)), normal(2, (8,))
    gradients = jax.grad(
        lambda *a: jf.conv_bn_relu(*a, implementation="native")[0].var(), (0, 1, 2)
    )
    calls = native_calls(compiled_text(lambda *a: gradients(*a)[wanted], *arrays))
    assert {call for call in calls if call.endswith("_grad")} == computed


def test_inference_is_one_call_and_a_projection_one_pass_each_way():
    frozen, unit = CASES["conv_bn inference"], CASES["resnet_unit"]
    assert native_calls(compiled_text(frozen.bound("native"), *frozen.arrays())) == ["conv_forward"]
    gradient = jax.grad(lambda arrays: unit.bound("native")(*arrays)[0].var())
    calls = native_calls(compiled_text(gradient, unit.arrays()))
    assert [call for call in calls if "conv" not in call] == ["pointwise", "pointwise_backward"]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_each_gradient_has_its_operands_type(dtype):
    x, kernel = normal(0, (2, 6, 6, 8), dtype), normal(1, (3, 3, 8, 8), dtype, 0.1)
    arrays = x, kernel.astype(np.float32), normal(2, (1, 1, 8), dtype), normal(3, (8,))
    (y, stats), pull_back = jax.vjp(functools.partial(jf.conv_bn, implementation="native"), *arrays)
    assert (y.dtype, stats.mean.dtype, stats.var.dtype) == (dtype, jnp.float32, jnp.float32)
    gradients = pull_back((x, stats))
    assert [(g.shape, g.dtype) for g in gradients] == [(a.shape, a.dtype) for a in arrays]
    assert_matches_reference(jf.conv_bn, [*arrays[:2], arrays[3]])


@pytest.mark.parametrize("training", [True, False])
def test_no_gradient_flows_through_the_returned_statistics(training):
    def total(x, stats):
        return sum(
            jf.batch_norm(x, stats=stats, training=training, implementation="native")[1]
        ).sum()

    gradients = jax.grad(total, (0, 1))(normal(0, (4, 3)), jf.RunningStats.init(3))
    assert not any(np.any(gradient) for gradient in jax.tree.leaves(gradients))


def test_frozen_statistics_are_differentiable():
    def frozen(x, kernel, mean, var, **options):
        return jf.conv_bn(x, kernel, None, None, (mean, var), training=False, **options)

    arrays = normal(0, (2, 5, 8)), normal(1, (3, 8, 8)), normal(2, (8,)), 1 + abs(normal(3, (8,)))
    assert_matches_reference(frozen, arrays, "relu")


@every_operation
@pytest.mark.sampled(9)
def test_an_empty_batch_gives_zero_gradients(case):
    arrays = case.arrays(batch=0)
    y, pull_back = jax.vjp(lambda *a: jax.tree.leaves(case.bound("native")(*a))[0], *arrays)
    assert not np.any(y) and (len(y) == 0 or case.name == "conv_kernel_grad")
    assert not any(np.any(gradient) for gradient in pull_back(jnp.ones_like(y)))
