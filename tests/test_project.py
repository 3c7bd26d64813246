"""The layout, the public names, the docs and the installed package."""

import ast
import inspect
import re
import tomllib
from pathlib import Path

import pytest
from support import commands_in, run_page

import cellax as cx

ROOT = Path(__file__).parent.parent
SOURCES = sorted((ROOT / "src/cellax").glob("*/*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LEVELS = {"core": 0, "trees": 1, "util": 1, "transforms": 2, "nn": 3, "io": 3, "train": 4}


def test_imports_run_downwards():
    for source in SOURCES:
        own = source.parent.name
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cellax"):
                other = node.module.split(".")[1]
                assert other == own or LEVELS[other] < LEVELS[own], (source, node.module)


def test_private_parts_of_jax_stay_in_one_file():
    private = re.compile(r"jax\._src|\._refs\._buf|\._replace_with|\._lowering|\._base_array")
    assert [s.name for s in SOURCES if private.search(s.read_text())] == ["private_jax.py"]


@pytest.mark.parametrize("module", [cx, cx.nn, cx.util])
def test_each_public_name_has_an_example_and_a_place_in_the_manual(module):
    manual = "".join(page.read_text() for page in PAGES)
    for name in module.__all__:
        value = getattr(module, name)
        assert inspect.ismodule(value) or re.search(rf"(?s)>>> .*\b{name}\b", value.__doc__), name
        assert re.search(rf"`(cx\.|cellax\.)?{name}\b", manual), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)
    for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_other_block_in_the_docs_is_a_command_that_a_test_or_ci_runs(page):
    assert set(re.findall(r"^```(\w+)", page.read_text(), re.MULTILINE)) <= {"python", "sh"}
    tests = "".join(path.read_text() for path in (ROOT / "tests").glob("test_*.py"))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for program, first, *rest in commands_in(page):
        if program == "python":
            assert f'arguments_in("docs/{page.name}", "{Path(first).name}")' in tests
        elif program == "make":
            assert re.search(rf"make {first}$", (ROOT / ".ci/run").read_text(), re.MULTILINE)
        else:
            assert [program, first] == ["pip", "install"]
            assert rest[0] in [".", *(f".[{extra}]" for extra in extras)]
