"""Every Python block of the manual runs, page by page, as a reader would paste it.

With GDAJAX_SAVE_FIGURES=1, the pictures that a page saves are copied into docs/figures.
"""

import os
import re
import shutil
import sys
import textwrap
import types
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "numpyro.md"  # tests/mcmc/test_recipes.py runs this one.
FENCED = re.compile(
    r"^[ \t]*(?P<fence>`{3,})(?P<language>\w*)[^\n`]*\n(?P<code>.*?)^[ \t]*(?P=fence)[ \t]*$",
    re.MULTILINE | re.DOTALL,
)

over_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def run_blocks(page, namespace):
    """Execute a page's Python blocks in order. A traceback names the page's own lines."""
    text = page.read_text(encoding="utf-8")
    for block in FENCED.finditer(text):
        if block["language"] == "python":
            padding = "\n" * text.count("\n", 0, block.start("code"))
            exec(compile(padding + textwrap.dedent(block["code"]), str(page), "exec"), namespace)


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """A fresh module in an empty directory. What a page sets in JAX or Matplotlib is undone."""
    module, settings = types.ModuleType("page"), dict(jax.config.values)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    with plt.rc_context():
        yield vars(module)
    plt.close("all")
    for name, value in settings.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if p != RECIPES], ids=lambda page: page.stem)
def test_blocks_run(page, namespace, tmp_path):
    run_blocks(page, namespace)
    if os.environ.get("GDAJAX_SAVE_FIGURES"):
        for picture in tmp_path.glob("*.png"):
            shutil.copy(picture, ROOT / "docs" / "figures")


@over_pages
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_a_broken_block_fails_at_its_line(namespace, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nzero = 0\n```\n```sh\nnot python\n```\n- item\n  ```python\n  1 / zero\n  ```\n"
    )
    with pytest.raises(ZeroDivisionError) as caught:
        run_blocks(page, namespace)
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (page, 9)
