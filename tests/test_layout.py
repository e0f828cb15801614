"""The layers of docs/architecture.md, held against the imports."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

import gdajax as gda

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "gdajax"
FILES = sorted(PACKAGE.rglob("*.py"))


def layers():
    """Each package's height, from the table in the manual, whose first row is the highest."""
    table = (ROOT / "docs" / "architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    rows = [
        re.findall(r"`(\w+)`", row.split("|")[1]) for row in re.findall(r"^\| `.*", table, re.M)
    ]
    return {name: -row for row, names in enumerate(rows) for name in names}


def imports(source):
    """The dotted names that a source imports, anywhere in it, as tuples."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Relative imports would hide from these tests."
            yield from ((*node.module.split("."), alias.name) for alias in node.names)


def breaches(package, source):
    heights = layers()
    for name in imports(source):
        if name[0] != "gdajax" or name[1:2] == (package,):
            continue
        if len(name) == 1 or heights.get(name[1], 1) >= heights[package]:
            yield f"{'.'.join(name)} is not below {package}"
        elif any(part.startswith("_") for part in name[2:]):
            yield f"{'.'.join(name)} is private"


def test_imports_point_down_and_to_nothing_private():
    found = {}
    for file in FILES:
        package = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if package not in ("__init__", "_old_pickles"):
            found[file] = list(breaches(package, file.read_text()))
    assert {file: faults for file, faults in found.items() if faults} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from gdajax.storage import save",
        "def late():\n    from gdajax import mcmc",
        "import gdajax",
        "from gdajax import fit",
        "from gdajax.select._spectral import Blend",
        "from gdajax.select import _spectral",
    ],
)
def test_a_breach_is_found(source):
    assert len(list(breaches("simulate", source))) == 1


def test_the_top_of_the_package_is_short_and_the_tests_mirror_it():
    assert sum(path.is_file() for path in PACKAGE.iterdir()) <= 12
    folders = {file.parent.name for file in FILES} - {"gdajax"}
    assert {file.parent.name for file in ROOT.glob("tests/*/test_*.py")} == folders


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        ("LowRank", {"__init__.py", "kinds/low_rank.py", "storage/schema.py"}),
        (r"default_backend|\.platform\b|platform_dependent|\bCPU\.|\bACCELERATOR\b", {"_kernels"}),
        (r"jax\.shard_map", {"_kernels"}),
    ],
)
def test_these_have_one_home(pattern, homes):
    paths = [file.relative_to(PACKAGE) for file in FILES if re.search(pattern, file.read_text())]
    assert paths and [p for p in paths if not homes & {p.as_posix(), p.parts[0]}] == []


@pytest.mark.parametrize(("folder", "other"), [("tests", "benchmarks"), ("benchmarks", "tests")])
def test_tests_and_benchmarks_do_not_import_each_other(folder, other):
    files = [*(ROOT / folder).rglob("*.py"), *(ROOT / "experiments").glob("*.py")]
    assert [f for f in files if any(name[0] == other for name in imports(f.read_text()))] == []


def test_shapes_are_checked_under_pytest():
    origin = gda.Origin(np.zeros(3), np.zeros(3))
    assert origin.place(np.zeros((2, 3))).shape == (2, 3)
    with pytest.raises(TypeError, match="low"):
        gda.Origin(np.zeros(3), np.zeros(4))
    with pytest.raises(TypeError, match="offsets"):
        origin.place(np.zeros(3))
