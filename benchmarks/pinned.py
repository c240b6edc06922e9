"""A contender confined to some cores. It needs a process: XLA sizes its thread pool only once."""

import multiprocessing
import os
import weakref
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.rows import in_jax
from jax_fused._bench import cases
from jax_fused._bench.timing import Contender
from jax_fused._geometry import Shape


def contender(case: str, input_shape: Shape, cores: int) -> Contender:
    """Starts compiling a named case, without waiting for it."""
    context = multiprocessing.get_context("spawn")
    connection, far_end = context.Pipe()
    arguments = far_end, case, input_shape, cores
    process = context.Process(target=_serve, args=arguments, daemon=True)
    process.start()
    far_end.close()

    def call(method: str, *arguments: int) -> Any:
        connection.send((method, arguments))
        return connection.recv()

    weakref.finalize(call, process.terminate)
    return Contender(lambda count: call("repeat", count), lambda: call("results"))


def _serve(connection: Connection, case: str, input_shape: Shape, cores: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
    workload = (cases.LAYERS | cases.NETWORKS)[case].replace(input_shape=input_shape)
    ours = in_jax(workload, workload.data())
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(ours, method)(*arguments))
