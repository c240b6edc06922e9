"""Flax linen layers, with the variables of an `nn.Conv` named `conv` and a norm named `norm`."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn.initializers import Initializer

from jax_fused._arguments import options
from jax_fused._arguments.options import ActivationLike, PaddingLike, Sizes
from jax_fused._clients import importing
from jax_fused._flax.layer import LayerCall, Weights, window_of
from jax_fused._unit import RunningStats

with importing(__name__, "flax"):
    import flax.linen as nn

__all__ = ["ConvBN", "ConvInstanceNorm", "ResNetUnit"]


class _Variables(nn.Module):
    """Declares variables under a submodule's name, so that they initialise as Flax's would."""

    @nn.compact
    def __call__(self, dtype: Any, stats_size: int = 0, **wanted: Any) -> list[Any]:
        values = [spec and self.param(name, *spec, dtype) for name, spec in wanted.items()]
        if stats_size:
            mean = self.variable("batch_stats", "mean", jnp.zeros, stats_size, jnp.float32)
            var = self.variable("batch_stats", "var", jnp.ones, stats_size, jnp.float32)
            values.append(RunningStats(mean.value, var.value))
        return values

    def store(self, stats: RunningStats) -> None:
        for name, value in stats._asdict().items():
            self.put_variable("batch_stats", name, value)


class _ConvNorm(nn.Module):
    """The arguments of `nn.Conv` and of Flax's norms.

    Both have `use_bias` and `bias_init`. Here those are the convolution's, and the norm's are
    `use_norm_bias` and `norm_bias_init`. As in Flax, the attribute `mask` is the kernel's, and a
    call's `mask` is the norm's.
    """

    features: int
    kernel_size: int | Sequence[int]
    strides: Sizes | None = 1
    padding: PaddingLike = "SAME"
    input_dilation: Sizes | None = 1
    kernel_dilation: Sizes | None = 1
    feature_group_count: int = 1
    use_bias: bool = True
    mask: Array | None = None
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros_init()
    use_scale: bool = True
    use_norm_bias: bool = True
    scale_init: Initializer = nn.initializers.ones_init()
    norm_bias_init: Initializer = nn.initializers.zeros_init()
    # Accepted so that Flax's arguments carry over. Variances are always fast, stable and float32.
    use_fast_variance: bool = True
    force_float32_reductions: bool = True
    activation: ActivationLike = None
    implementation: str | None = None

    @nn.nowrap
    def _weights(
        self, kernel_shape: Sequence[int], scale_init: Any, norm: _Variables, has_stats: bool
    ) -> Weights:
        vector = (self.features,)
        conv = _Variables(name=str(norm.name).replace("norm", "conv"))
        conv_values = conv(
            self.param_dtype,
            kernel=(self.kernel_init, (*kernel_shape, self.features)),
            bias=(self.bias_init, vector) if self.use_bias else None,
        )
        norm_values = norm(
            self.param_dtype,
            self.features if has_stats else 0,
            scale=(scale_init, vector) if self.use_scale else None,
            bias=(self.norm_bias_init, vector) if self.use_norm_bias else None,
        )
        return Weights(*conv_values, *norm_values)

    @nn.nowrap
    def _layer(self, x: Array, norm: _Variables, has_stats: bool) -> LayerCall:
        groups = options.integer("feature_group_count", self.feature_group_count)
        if x.shape[-1] % groups:
            raise ValueError(
                f"feature_group_count must divide the {x.shape[-1]} channels of x, but is {groups}"
            )
        shape = (*window_of(self.kernel_size), x.shape[-1] // groups)
        weights = self._weights(shape, self.scale_init, norm, has_stats)
        # A callable may create variables, which Flax does not allow while it is being traced.
        is_plain = self.is_initializing() and callable(self.activation)
        implementation = "xla" if is_plain else self.implementation
        return LayerCall(
            self, x, weights, activation=self.activation, implementation=implementation
        )


class ConvInstanceNorm(_ConvNorm):
    """`activation(InstanceNorm(Conv(x)) + residual)`."""

    epsilon: float = 1e-6

    @nn.compact
    def __call__(
        self, x: Array, residual: Array | None = None, *, mask: Array | None = None
    ) -> Array:
        layer = self._layer(x, _Variables(name="norm"), has_stats=False)
        return layer.instance_norm(residual, mask, self.epsilon)


class ConvBN(_ConvNorm):
    """`activation(BatchNorm(Conv(x)) + residual)`, with running statistics in `batch_stats`."""

    use_running_average: bool | None = None
    momentum: float = 0.99
    epsilon: float = 1e-5
    axis_name: Hashable | None = None

    @nn.compact
    def __call__(
        self,
        x: Array,
        residual: Array | None = None,
        use_running_average: bool | None = None,
        *,
        mask: Array | None = None,
    ) -> Array:
        training = not nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        norms = [_Variables(name="norm")]
        layer = self._layer(x, norms[0], has_stats=True)
        projection = self._projection(layer, residual, norms)
        y, stats = layer.batch_norm(
            residual,
            *projection,
            mask=mask,
            training=training,
            momentum=self.momentum,
            epsilon=self.epsilon,
            axis_name=None if self.is_initializing() else self.axis_name,
        )
        if training and not self.is_initializing():
            for norm, new in zip(norms, stats, strict=True):
                norm.store(new)
        return y

    @nn.nowrap
    def _projection(
        self, layer: LayerCall, residual: Any, norms: list[_Variables]
    ) -> tuple[Any, Any]:
        """The shortcut's weights and strides. Its norm, if it has one, joins `norms`."""
        return None, None


class ResNetUnit(ConvBN):
    """`ConvBN` with ReLU, whose residual may pass through a 1×1 convolution and a norm of its own.

    By default it does where its shape is not the result's, with the strides that make it so.
    """

    activation: ActivationLike = "relu"
    use_projection: bool | None = None
    shortcut_strides: Sizes | None = None

    @nn.nowrap
    def _projection(
        self, layer: LayerCall, residual: Any, norms: list[_Variables]
    ) -> tuple[Any, Any]:
        projects, z = self.use_projection, layer.residual(residual)
        if projects is None:
            projects = z is not None and residual.shape != layer.output_shape()
        if not projects:
            return None, None
        if z is None:
            raise ValueError("use_projection=True needs `residual`, but got None")
        norms.append(_Variables(name="shortcut_norm"))
        shape = (*[1] * layer.rank, z.shape[-1])
        # `scale_init` is often zeros, to start a block as its shortcut, which must then stay on.
        weights = self._weights(shape, nn.initializers.ones_init(), norms[1], has_stats=True)
        return weights, self.shortcut_strides
