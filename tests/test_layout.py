"""The tree is laid out as docs/architecture.md says."""

import ast
import pathlib
import re

import pytest

pytestmark = pytest.mark.backend("cpu")
ROOT = pathlib.Path(__file__).parents[1]
PACKAGE = ROOT / "jax_fused"


def table(heading):
    """The names in each row's first cell."""
    page = (ROOT / "docs" / "architecture.md").read_text()
    rows = page.split(f"| {heading} | Job |")[1].split("\n\n")[0].splitlines()[2:]
    return [re.findall("`(.+?)`", row.split("|")[1]) for row in rows]


DEPTHS = {pathlib.Path(name).stem: i for i, row in enumerate(table("Module")) for name in row}


def owner(path):
    """The package's top-level module that a file belongs to."""
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(path):
    """The package's top-level modules that a file imports from."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, module, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "jax_fused":
                    yield module if module in DEPTHS else "__init__"


def test_the_listed_folders_exist():
    assert [name for row in table("Path") for name in row if not (ROOT / name).is_dir()] == []


def test_the_listed_modules_are_the_real_ones():
    assert DEPTHS.keys() == set(map(owner, PACKAGE.rglob("*.py")))


def test_imports_point_down_the_table():
    pairs = {(owner(path), module) for path in PACKAGE.rglob("*.py") for module in imports(path)}
    assert ("_primitives", "_native") in pairs
    assert [(user, used) for user, used in pairs if DEPTHS[used] < DEPTHS[user]] == []


@pytest.mark.parametrize(
    ("pattern", "home"),
    [(r"jax\._src|\._trace\b|\._to_xla", "_jax_internals.py"), (r"keras\.src", "internals.py")],
)
def test_a_librarys_private_names_are_in_one_module(pattern, home):
    users = [path.name for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())]
    assert users == [home]
