"""Calling a function from inside each kind of nested body, which changes no result."""

import jax
import jax.numpy as jnp
from jax import lax

BODIES = ("checkpoint", "scan", "cond", "checkpoint in scan", "jit")


def inside(kind, function, x):
    """`function` is traced just once, so it may draw random numbers."""
    closed, types = jax.make_jaxpr(function, return_shape=True)(x)

    def again(x):
        results = jax.core.eval_jaxpr(getattr(closed, "jaxpr", closed), closed.consts, x)
        return jax.tree.unflatten(jax.tree.structure(types), results)

    def nothing(x):
        return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), types)

    if "checkpoint" in kind:
        again = jax.checkpoint(again)
    if "scan" in kind:
        return jax.tree.map(lambda array: array[0], lax.map(again, x[None]))
    if kind == "cond":
        return lax.cond(lax.optimization_barrier(jnp.int32(1)) > 0, again, nothing, x)
    if kind == "jit":
        return jax.jit(again)(x)
    return again(x)
