"""The client libraries: those whose models the suite runs. A new jax can break any of them.

`python -m tests.clients [NAME...]` prints those that cannot be imported here, and on standard
error why. With `pytest --without NAME`, the tests that import one are left out, and listed.
"""

import dataclasses
import importlib.abc
import os
import pathlib
import subprocess
import sys

import pytest

CLIENTS = ("flax.linen", "flax.nnx", "equinox", "keras", "optax")
_REASON = "left out, since it needs "


@dataclasses.dataclass(eq=False)
class Without(importlib.abc.MetaPathFinder):
    """A pytest plugin. With a `folder`, it writes each library's tests to a file of that name."""

    names: list
    folder: str | None

    def find_spec(self, name, path, target=None):
        if name in self.names:
            pytest.skip(_REASON + name, allow_module_level=True)

    def pytest_configure(self):
        sys.meta_path.insert(0, self)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        report = yield
        if report.skipped:  # Of files skipped at one place for one reason, xdist reports one.
            report.longrepr = report.nodeid, 0, report.longrepr[2]
        return report

    def pytest_terminal_summary(self, terminalreporter):
        skipped = terminalreporter.stats.get("skipped", [])
        for name in self.names:
            tests = sorted({r.nodeid for r in skipped if r.longrepr[2].endswith(_REASON + name)})
            terminalreporter.write_sep("-", f"left out for lack of {name}: {len(tests)}")
            terminalreporter.write_line("\n".join(tests))
            if self.folder:
                pathlib.Path(self.folder, name).write_text("".join(f"{test}\n" for test in tests))


def import_failure(name):
    """The last line of the error, if there is one."""
    command = [sys.executable, "-c", f"import {name}"]
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    last_line = child.stderr.strip().rpartition("\n")[2]
    return child.returncode and (last_line or f"status {child.returncode}")


if __name__ == "__main__":
    for client in sys.argv[1:] or CLIENTS:
        if failure := import_failure(client):
            print(client)
            print(f"{client} cannot be imported: {failure}", file=sys.stderr)
