import ast
import re

import pytest

from nanogpt.web.wording import for_page
from tests.runs import ROOT

TERMINAL_WORDS = re.compile(r"(?<![\w-])--[a-z]|NANOGPT_|HF_TOKEN|`nanogpt |\b(text|prompt|response|system)_column\b")


def sentences_in(file):
    """The strings of a module, but for its docstrings, with X for each value in an f-string."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    skipped = [node.value for node in nodes if isinstance(node, ast.Expr)]
    skipped += [part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values]
    for node in set(nodes) - set(skipped):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "X" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value:
            yield node.value


def test_no_message_of_the_engine_reaches_the_page_with_a_flag_or_a_variable():
    for_terminals = {"cli", "bench", "web", "deploy.py", "card.py"}
    files = [file for file in (ROOT / "nanogpt").rglob("*.py") if not for_terminals & {file.parent.name, file.name}]
    messages = [text for file in files for text in sentences_in(file) if TERMINAL_WORDS.search(text)]
    assert len(messages) > 10
    assert [text for text in map(for_page, messages) if TERMINAL_WORDS.search(text)] == []


@pytest.mark.parametrize("way_out", ["lower batch_size.", "name its encoding, as in --set encoding=cp1251."])
def test_a_message_that_names_a_setting_says_where_it_goes(way_out):
    assert for_page(f"That failed; {way_out}").endswith("under “Other settings” on New run.")


def test_a_message_in_plain_words_is_left_alone():
    assert for_page("No GPU was free. Its steps will be taken again.") == (
        "No GPU was free. Its steps will be taken again."
    )
