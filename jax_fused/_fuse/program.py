"""A user's function as a program of its arrays alone: traced, rewritten and compiled."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import find_top_trace, jaxpr_as_fun

from jax_fused._fuse.array_names import name_arrays
from jax_fused._fuse.gradients import ADVICE, is_fused_too_late
from jax_fused._fuse.graph.loading import Graph
from jax_fused._fuse.graph.nodes import Name
from jax_fused._fuse.rewriting.rewriter import Rewriter
from jax_fused._fuse.snapshot import Snapshot
from jax_fused._fuse.switch import reason_to_leave_unfused
from jax_fused._jax_internals import trace_of
from jax_fused._notices import warn_once
from jax_fused._primitives import Implementation

Result = TypeVar("Result")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree with None in place of its arrays."""

    structure: Any
    leaves: tuple[Any, ...]

    @classmethod
    def split(cls, tree: Any, stand_ins: tuple[type, ...] = ()) -> tuple[list[Any], "Skeleton"]:
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(
            None if is_array(leaf) or isinstance(leaf, stand_ins) else leaf for leaf in leaves
        )
        arrays = [leaf for leaf, other in zip(leaves, others, strict=True) if other is None]
        return arrays, cls(structure, others)

    def join(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return self.structure.unflatten(
            next(remaining) if leaf is None else leaf for leaf in self.leaves
        )

    def snapshot(self, enters_closures: bool = False) -> Snapshot:
        return Snapshot((self.structure, self.leaves), enters_closures)


class Program:
    """A function with everything fixed but its arrays, which include any in the function itself."""

    def __init__(self, skeleton: Skeleton, rewriter: Rewriter) -> None:
        self._skeleton, self._rewriter = skeleton, rewriter
        self._donated: tuple[int, ...] = ()
        self._jitted: Any = None
        self._held: dict[int, tuple[Any, Snapshot]] = {}
        self._hold(skeleton)

    def is_stale(self) -> bool:
        """Whether an object that it would read for new shapes, or return again, has changed."""
        return any(Snapshot(leaf) != snapshot for leaf, snapshot in list(self._held.values()))

    def __call__(self, arrays: Sequence[Any]) -> Any:
        if self._jitted is None:
            jitted = jax.jit(self.fused)
            jitted.trace(*arrays)
            # Only the outermost `jit` donates, so ours takes over from the user's.
            self._jitted = (
                jax.jit(self.fused, donate_argnums=self._donated) if self._donated else jitted
            )
        results, skeleton = self._jitted(*arrays)
        return skeleton.join(results)

    def fused(self, *arrays: Any) -> tuple[list[Any], Skeleton]:
        jaxpr, (_, skeleton) = jax.make_jaxpr(self._original, return_shape=True)(*arrays)
        self._donated = _donated_arguments(jaxpr.jaxpr)
        fun, args, kwargs = self._skeleton.join(arrays)
        names = name_arrays(fun, args, kwargs)
        return _run(jaxpr, self._rewriter, arrays, names, fun), skeleton

    def _original(self, *arrays: Any) -> tuple[list[Any], Skeleton]:
        fun, args, kwargs = call = self._skeleton.join(arrays)
        variables = _nnx_variables(call)
        before = jax.tree.leaves(variables)
        results, skeleton = Skeleton.split(fun(*args, **kwargs))
        if set(map(id, jax.tree.leaves(variables))) - set(map(id, (*before, *results))):
            raise TypeError(
                "this function updates a Flax NNX module, and jax_fused.fuse would lose the "
                "update; use jax_fused.nnx.fuse, and jax_fused.nnx.explain for its report"
            )
        _refuse_leaks(self._skeleton, skeleton)
        self._hold(skeleton)
        return results, skeleton

    def _hold(self, skeleton: Skeleton) -> None:
        for leaf in skeleton.leaves:
            if not isinstance(leaf, int | float | str | None) and id(leaf) not in self._held:
                self._held[id(leaf)] = leaf, Snapshot(leaf)


def call_fused(function: Callable[[], Result], implementation: Implementation) -> Result:
    """Rewrites and runs a function once. It takes its arrays from its closure, tracers included."""
    jaxpr, types = jax.make_jaxpr(function, return_shape=True)()
    arrays = _run(jaxpr, Rewriter(implementation), (), {}, function)
    result: Result = jax.tree.unflatten(jax.tree.structure(types), arrays)
    return result


def _run(
    jaxpr: Any, rewriter: Rewriter, arrays: Sequence[Any], names: Mapping[int, Name], fun: Any
) -> list[Any]:
    if rewriter.implementation is None:
        unfused = reason_to_leave_unfused(jaxpr, is_for_report=rewriter.reporter is not None)
        if rewriter.reporter:
            rewriter.reporter.unfused = unfused
        elif unfused:
            return list(jaxpr_as_fun(jaxpr)(*arrays))
    graph = Graph(jaxpr)
    for value, array in (*zip(graph.inputs, arrays, strict=True), *graph.constants.items()):
        # JAX keeps a view of a NumPy array that a function closes over.
        viewed = array.base if isinstance(array, np.ndarray) else None
        value.name = names.get(id(array)) or names.get(id(viewed), ())
    if rewriter.reporter:
        rewriter.reporter.start(graph)
    elif is_fused_too_late(graph):
        name = getattr(fun, "__name__", type(fun).__name__)
        warn_once(f"jax_fused.fuse was put around grad, in `{name}`. {ADVICE}")
    return rewriter.run(graph, arrays)


def _refuse_leaks(arguments: Skeleton, results: Skeleton) -> None:
    trace = find_top_trace(())

    def leaks(item: Any, enters_closures: bool) -> bool:
        return any(trace_of(each) is trace for each in Snapshot(item, enters_closures).tracers)

    for skeleton, verb in ((results, "returns"), (arguments, "stores")):
        for item in (*skeleton.leaves, skeleton.structure):
            if leaks(item, enters_closures=skeleton is results):
                place = f"an object of type {type(item).__name__}, which is not a pytree"
                raise TypeError(
                    f"this function {verb} an array in "
                    f"{'a static field of a pytree' if item is skeleton.structure else place}, so "
                    "jax_fused.fuse cannot give it a value; return the array in a tuple, a dict "
                    "or a class registered with jax.tree_util.register_dataclass"
                )


def _nnx_variables(tree: Any) -> list[Any]:
    def is_variable(node: Any) -> bool:
        return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))

    return list(filter(is_variable, jax.tree.leaves(tree, is_leaf=is_variable)))


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.core.Tracer | jax.Ref | np.inexact)


def _donated_arguments(jaxpr: Any) -> tuple[int, ...]:
    donated = {
        id(variable)
        for equation in jaxpr.eqns
        if equation.primitive.name == "jit"
        for variable, gives in zip(equation.invars, equation.params["donated_invars"], strict=True)
        if gives
    }
    return tuple(index for index, variable in enumerate(jaxpr.invars) if id(variable) in donated)
