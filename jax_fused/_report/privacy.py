"""Keeping paths and names out of a report. They can get in only through errors' messages."""

import contextlib
import getpass
import re
import socket
from typing import Any

# From the root, the home folder or a drive, or with a file's extension. A stride, as in "3×3/2",
# is none of those.
_PATH = re.compile(r"(?<![\w.])(?:~|\.{1,2}|[A-Za-z]:)?[/\\][^\s'\"(),;]+|[\w.-]+[/\\]\S*\.\w+")


def anonymous(data: Any) -> Any:
    """Text, or JSON's lists and dictionaries of it."""
    if isinstance(data, dict):
        return {name: anonymous(value) for name, value in data.items()}
    if isinstance(data, list):
        return list(map(anonymous, data))
    if not isinstance(data, str):
        return data
    text = _PATH.sub("<path>", data)
    for name in _names():
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", text)
    return text


def _names() -> list[str]:
    names = [socket.gethostname()]
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    return list(filter(None, names))
