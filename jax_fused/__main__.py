"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from jax_fused import _info
from jax_fused._bench import command as bench
from jax_fused._check import command as check
from jax_fused._report import command as report

_COMMANDS = {
    "info": (_info, "print versions, kernels, devices and any load failure"),
    "check": (check, "compare every kernel family with the reference on this machine's devices"),
    "bench": (bench, "time a layer or a network beside XLA"),
    "report": (report, "check and time the kernels for five minutes, and write a file to send"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_fused")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    status: int = _COMMANDS[arguments.command][0].run(arguments)
    return status


if __name__ == "__main__":
    sys.exit(main())
