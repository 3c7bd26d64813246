"""The layout, the public names, the docs and the installed package."""

import ast
import collections
import graphlib
import inspect
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import test_dreamer
import test_examples
import test_llm
import test_processes
import test_resnet
from support import GPU_PAGE, PAGES, ROOT, commands_in, in_new_process, run_page

import cellax as cx

SOURCES = sorted((ROOT / "src/cellax").glob("*/**/*.py"))
LEVELS = """private_jax < base < core < arguments < util program < runtime < trees < diagnose memory
    < transforms < nn io debug < train"""
LEVEL_OF = {name: i for i, level in enumerate(LEVELS.split("<")) for name in level.split()}


def package_of(source):
    return source.relative_to(ROOT / "src/cellax").parts[0]


def nodes_in(source, kind):
    return [node for node in ast.walk(ast.parse(source.read_text())) if isinstance(node, kind)]


def test_imports_run_downwards():
    for source in SOURCES:
        own = package_of(source)
        for node in nodes_in(source, ast.ImportFrom):
            if node.module.startswith("cellax"):
                other = node.module.split(".")[1]
                assert other == own or LEVEL_OF[other] < LEVEL_OF[own], (source, node.module)


def test_the_core_has_no_circle_of_imports():
    """Those for type checkers count too."""
    graph = {}
    for source in (source for source in SOURCES if package_of(source) == "core"):
        imports = nodes_in(source, ast.ImportFrom)
        names = [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
        graph[source.stem] = {n.split(".")[2] for n in names if n.startswith("cellax.core.")}
    assert "refs" in graph["cell"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_two_shared_classes_have_one_name():
    names = [node.name for source in SOURCES for node in nodes_in(source, ast.ClassDef)]
    counts = collections.Counter(name for name in names if not name.startswith("_"))
    assert [name for name, count in counts.items() if count > 1] == []


def test_private_parts_of_jax_stay_in_one_package():
    private = re.compile(r"jax\._src|\._refs\._buf|\._replace_with|\._lowering|\._base_array")
    assert {package_of(s) for s in SOURCES if private.search(s.read_text())} == {"private_jax"}


def test_only_the_core_reaches_into_a_cell():
    cell = cx.State(0)
    private = {name for name in dir(cell) if re.match("_[a-z]", name)} - set(dir(cx.Module))
    assert {"_ref", "_merge", "_describe"} <= private
    for source in (source for source in SOURCES if package_of(source) != "core"):
        for node in nodes_in(source, ast.Attribute):
            assert node.attr not in private or ast.unparse(node.value) == "self", (
                source,
                node.attr,
            )


@pytest.mark.parametrize("module", [cx, cx.nn, cx.util])
def test_each_public_name_has_an_example_and_a_place_in_the_manual(module):
    manual = "".join(page.read_text() for page in PAGES)
    for name in module.__all__:
        value = getattr(module, name)
        assert inspect.ismodule(value) or re.search(rf"(?s)>>> .*\b{name}\b", value.__doc__), name
        assert re.search(rf"`(cx\.|cellax\.)?{name}\b", manual), name


def test_the_code_in_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_page("README.md")["losses"]) == 100


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if p != GPU_PAGE], ids=lambda page: page.name
)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_in_the_docs_resolve(page):
    for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / link).exists(), link


@pytest.mark.long
def test_the_code_in_the_docs_runs_on_one_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = f"""
        import sys, warnings
        sys.path += [{str(ROOT / "tests")!r}, {str(ROOT / "examples")!r}]
        import support
        warnings.simplefilter("error", cx.CellWarning)
        assert jax.device_count() == 1
        for page in support.PAGES:
            if page != support.GPU_PAGE:
                support.run_page(page)
        """
    in_new_process(code, JAX_PLATFORMS="cpu")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_other_block_in_the_docs_is_a_command_that_exists(page):
    assert set(re.findall(r"^```(\w+)", page.read_text(), re.MULTILINE)) <= {"python", "sh"}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    modules = test_dreamer, test_examples, test_llm, test_processes, test_resnet
    runs = {script: calls for module in modules for script, calls in module.RUNS.items()}
    for program, first, *rest in commands_in(page):
        if program == "python":
            assert rest in runs[Path(first).name]
        elif program == "make":
            subprocess.run(["make", "--dry-run", first], cwd=ROOT, check=True, capture_output=True)
        else:
            assert [program, first] == ["pip", "install"]
            assert rest[0] in [".", *(f".[{extra}]" for extra in project["optional-dependencies"])]


@pytest.mark.long
def test_the_readme_runs_as_plain_python():
    code = f"""
        import sys
        sys.path.append({str(ROOT / "tests")!r})
        import support
        assert len(support.run_page(support.ROOT / "README.md")["losses"]) == 100
        """
    in_new_process(code, JAX_DISABLE_JIT="1")


@pytest.mark.long
def test_the_output_on_the_debugging_page_is_real(capsys):
    def plain(text):  # The page's code has no file of its own.
        return re.sub(r"\S+\.(py|md):\d+", "", text)

    page = ROOT / "docs/debugging.md"
    names = run_page(page)
    with pytest.raises(ValueError, match="features") as error:
        names["learner"].train(names["jnp"].ones((2, 5)))
    printed = plain(f"{capsys.readouterr().out}ValueError: {error.value}")
    prose = re.sub(r"(?s)```.*?```|On JAX 0.10.2 that prints.*", "", page.read_text())
    # The operations of a printed program are indented further, and depend on JAX's version.
    shown = re.findall(r"^    (\S.*)", prose, re.MULTILINE)
    assert len(shown) > 12
    assert [line for line in shown if plain(line) not in printed] == []
