"""Pixels whose windows are flat, and hold the same values, get the same bits from every plan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused as jf
from jax_fused import _native
from jax_fused import _primitives as stages
from jax_fused._primitives.stage import Options
from tests.cpu.test_locality import LAYERS, check, draw, every_gather, every_rank, run
from tests.cpu.windows import FACTORS, PRODUCTS, RESULTS
from tests.stages import run_stage

pytestmark = pytest.mark.backend("cpu")


def with_flat_regions(tensor):
    """All of one sample, and boxes that cut through tiles in the others. Also gives their mask."""
    flat = np.zeros((*tensor.shape[:-1], 1), bool)
    flat[0] = flat[1, ..., :11, :, :] = flat[2, ..., 2:, 3:-2, :] = flat[3, ..., -9:, :] = True
    return np.where(flat, tensor.reshape(-1, tensor.shape[-1])[0], tensor), flat


def assert_equal_within_kinds(result, kinds, chosen):
    """`kinds` has a number for each pixel."""
    assert chosen.any()
    for kind in np.unique(kinds[chosen]):
        pixels = np.float32(result)[chosen & (kinds == kind)]
        assert (pixels == pixels[0]).all(), kind


def assert_flat(stage, layer, result, flat):
    def over_windows(mask, taps):
        return PRODUCTS[stage](layer, np.float64(mask), taps.reshape(*layer.window, 1, 1))[..., 0]

    taps_inside = over_windows(np.ones_like(flat), 2.0 ** np.arange(layer.taps))
    chosen = over_windows(~flat, np.ones(layer.taps)) == 0
    # A corner whose window is the only one of its kind has nothing to agree with.
    kinds, counts = np.unique(taps_inside[0], return_counts=True)
    assert_equal_within_kinds(result, taps_inside, chosen & np.isin(taps_inside, kinds[counts > 1]))


@every_gather
@every_rank
def test_flat_regions_under_winograd(stage, layer):
    factors, name = draw(layer), FACTORS[stage][0]
    factors[name], flat = with_flat_regions(factors[name])
    result = check(stage, layer, factors)
    assert_flat(stage, layer, result, flat)

    module = _native.backend_for("cpu").module
    try:
        module.set_thread_count(64)
        np.testing.assert_array_equal(run(stage, layer, factors), result)
    finally:
        module.set_thread_count(0)


@every_gather
@every_rank
@pytest.mark.parametrize(("plan", "dtype"), [("direct", np.float32), ("pairs", jnp.bfloat16)])
def test_flat_regions_under_other_plans(stage, layer, plan, dtype, request):
    module = _native.backend_for("cpu").module
    had_fast_pairs = module.set_fast_pairs(True)
    request.addfinalizer(lambda: module.set_fast_pairs(had_fast_pairs))
    factors, name = draw(layer, dtype=dtype), FACTORS[stage][0]
    tensor, flat = with_flat_regions(factors[name])
    operands, options = {name: tensor, "kernel": factors["kernel"]}, Options("native", layer)
    results = run_stage(stage, operands, [RESULTS[stage]], options.replace(plan=plan))
    assert_flat(stage, layer, results[RESULTS[stage]], flat)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("precision", ["default", "highest"])
def test_flat_regions_beside_padding_that_repeats_pixels(mode, precision):
    factors = draw(LAYERS["2d"])
    (x, flat), (dy, _) = with_flat_regions(factors["x"]), with_flat_regions(factors["dy"])

    def layer(x, kernel):
        padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], mode)
        layouts = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(
            padded, kernel, (1, 1), "VALID", dimension_numbers=layouts, precision=precision
        )

    def both(layer, x, kernel, dy):
        y, transpose = jax.vjp(lambda x: layer(x, kernel), x)
        return y, *transpose(dy)

    y, dx = both(jf.fuse(layer, implementation="native"), x, factors["kernel"], dy)
    others = np.float32(~flat)
    reached = both(layer, others, np.ones((3, 3, 1, 1), "f"), others)
    y_is_flat, dx_is_flat = (np.asarray(count[..., 0] == 0) for count in reached)
    assert_equal_within_kinds(y, np.zeros(y_is_flat.shape), y_is_flat)

    # The gradient of each of the two outermost rings takes its own share of the margins.
    rows, columns = (np.r_[1, 2, np.zeros(size - 4), 3, 4] for size in x.shape[1:3])
    rows, columns = np.broadcast_arrays(rows[:, None], columns, dx_is_flat)[:2]
    assert_equal_within_kinds(dx, 5 * rows + columns, dx_is_flat & (rows * columns == 0))


@pytest.mark.parametrize("name", ["2d", "3d", "in tasks"])
def test_upsampled_images_stay_with_winograd(name):
    layer, stage = LAYERS[name], stages.conv_forward
    factors = draw(layer)
    rows, columns = (np.arange(size) // 2 for size in layer.input[-2:])
    factors["x"] = factors["x"][..., rows[:, None], columns, :]
    operands = {name: factors[name] for name in FACTORS[stage]}
    direct = run_stage(stage, operands, ["y"], Options(geometry=layer, plan="direct"))["y"]
    differs = (run(stage, layer, factors) != direct).any(-1)
    assert differs[..., 1:-1, 1:-1].all() and differs.mean() > 0.98
