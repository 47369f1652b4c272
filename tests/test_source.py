"""Properties of the source as a whole."""

import ast
import doctest
import importlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

import outsize

SOURCE = Path(outsize.__file__).parent
PACKAGES = [
    ".".join(path.parent.relative_to(SOURCE.parent).parts)
    for path in sorted(SOURCE.rglob("__init__.py"))
    if ">>>" in path.read_text()
]


def test_no_two_types_share_a_name():
    files = defaultdict(list)
    for path in SOURCE.rglob("*.py"):
        for statement in ast.parse(path.read_text()).body:
            match statement:
                case ast.ClassDef(name=name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                    if name[0].isupper() and not name.isupper():
                        files[name].append(path.relative_to(SOURCE).as_posix())
    assert len(files) > 100
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_only_one_package_knows_which_system_it_runs_on():
    marks = (
        r"sys\.platform|os\.name\b|\b(LINUX|MACOS|WINDOWS)\b|import (fcntl|resource|msvcrt)\b|ctypes\.\w*DLL"
    )
    marks += r"|os\.(open\(.*O_RD|pread|pwrite|getuid|register_at_fork)"
    knowing = {path.parent for path in SOURCE.rglob("*.py") if re.search(marks, path.read_text("utf-8"))}
    assert knowing == {SOURCE / "system"}


@pytest.mark.parametrize("package", PACKAGES)
def test_the_example_of_a_package_runs(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        importlib.import_module(package).__doc__, {}, package, None, 0
    )
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
