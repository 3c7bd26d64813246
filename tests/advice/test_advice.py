"""Whoever follows the advice of an error or a warning gets the right value."""

import ast
import re

import numpy as np
import pytest
from support import ROOT

from advice import given
from advice.cases import CASES, WITHOUT_A_ROW

# A sentence that starts with one of these, in a string of the library, counts as advice.
ADVICE = re.compile(
    r"(?:^|[.;] )(?:Add|Bring|Build|Call|Cast|Change|Choose|Convert|Copy|Create|Declare|Fetch|"
    r"For \w+|Give|Have|Keep|Leave|Let|List|Load|Make|Map|Move|Name|Pad|Pass|Pick|Put|Read|Reduce|"
    r"Rename|Replace|Return|Save|Say|Share|Split|Take|Tie|To \w+|Unset|Upgrade|Use|Write) "
)


def run(program):
    """The value of the last statement, if that is an expression."""
    names, tree = given.names(), ast.parse(program)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(tree, "<case>", "exec"), names)
    return eval(ast.unparse(last), names)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[1])
def test_the_advice_leads_to_the_right_value(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mistake, words, remedies = case
    with pytest.raises(Exception, match=re.escape(words)):  # Warnings are errors here.
        run(mistake)
    for program, expected in remedies.items():
        value = np.asarray(run(program), float)
        np.testing.assert_allclose(value, np.asarray(expected, float), 1e-6, 1e-6, strict=True)


def messages_in(node):
    """The strings in the code, apart from docstrings, with "{}" for each field."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(x.value if isinstance(x, ast.Constant) else "{}" for x in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from messages_in(child)


def test_all_advice_has_a_row():
    known = [words for _, words, _ in CASES] + [w for ws in WITHOUT_A_ROW.values() for w in ws]
    sources = (ROOT / "src/cellax").rglob("*.py")
    messages = [text for source in sources for text in messages_in(ast.parse(source.read_text()))]
    advice = filter(ADVICE.search, messages)
    assert [text for text in advice if not any(words in text for words in known)] == []
