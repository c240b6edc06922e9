"""Other frameworks' results, and the training loop that gave them. See data/README.md."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused as jf

DATA = np.load(pathlib.Path(__file__).parent / "data" / "frameworks.npz")
NETWORKS = ("conv_bn", "conv_bn_relu", "conv_bn_add_relu")


def train(loss, compile_, steps, x, labels, kernel, shortcut, dense):
    """SGD with momentum. Returns the losses, the parameters and the running statistics."""
    channels = len(kernel)
    params = {"kernel": kernel, "shortcut": shortcut, "dense": dense, "bias": jnp.zeros(10)}
    params |= {"scale": jnp.ones(channels), "offset": jnp.zeros(channels)}
    velocity, stats = jax.tree.map(jnp.zeros_like, params), jf.RunningStats.init(channels)
    gradient = compile_(jax.value_and_grad(loss, has_aux=True))
    losses = []
    for _ in range(steps):
        (value, stats), gradients = gradient(params, stats, x, labels)
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradients)
        params = jax.tree.map(lambda p, v: p - 0.1 * v, params, velocity)
        losses.append(value)
    return np.array(losses), params, stats
