"""The manual and the docstrings say what the code does."""

import doctest
import inspect
import re
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.extend.core.primitives
import pytest
from jax.extend.core import Primitive

import outsize as oz
from tests import functions, primitives

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)  # a ```py block is not run
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())
]
PUBLIC = {name: getattr(module, name) for module in (oz, oz.extend) for name in module.__all__}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(BLOCK.findall(page.read_text())))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if callable(value)])
def test_the_examples_of_a_docstring_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value, runner = PUBLIC[name], doctest.DocTestRunner()
    assert value.__doc__
    try:
        for example in doctest.DocTestFinder().find(value, name, module=inspect.getmodule(value)):
            runner.run(example)
    finally:
        oz.set_memory_budget(None)
    assert not runner.failures and (runner.tries or inspect.isclass(value))


@pytest.mark.slow
@pytest.mark.parametrize("call", [call for rows in functions.SECTIONS.values() for _, call in rows])
def test_the_table_of_costs_is_current(call):
    (row,) = (line for line in primitives.PAGE.read_text().splitlines() if f"| `{call}` |" in line)
    stated = [float(cell.replace(",", "")) for cell in row.split("|")[-3:-1]]
    # Tiles depend a little on the machine's cores and cache.
    assert functions.cost(call) == pytest.approx(stated, rel=0.25, abs=0.06), "Run python -m tests.primitives"


def test_every_primitive_of_jax_is_tiled_or_knowingly_whole():
    modules = jax.extend.core.primitives, jax.lax, jax.lax.linalg, jax.random
    names = {
        value.name for module in modules for value in vars(module).values() if isinstance(value, Primitive)
    }
    known = primitives.tiled() | set(" ".join(primitives.WHOLE.values()).split())
    unknown = sorted(names - known)
    assert len(names) > 100
    if jax.__version_info__ <= primitives.SURVEYED_JAX:
        assert unknown == []
    elif unknown:  # a primitive without a rule runs whole, so a newer JAX is no reason to fail
        warnings.warn(f"JAX {jax.__version__} has new primitives: {unknown}", stacklevel=1)
