"""A system prompt that every row has belongs to the run."""

import pytest
import transformers

from nanogpt import Run
from tests.models import TEMPLATE, llama, save_model
from tests.runner.test_chat_runs import drafted, file_of, sums
from tests.runs import latest, trained

PROMPT = 'Be "brief", café \U0001f99c\n{{ 7 * 7 }} {% raw %} \\n #}'
SYSTEM, QUESTION = {"role": "system", "content": PROMPT}, {"role": "user", "content": "Hi"}


def with_system(conversations):
    return [[SYSTEM, *messages] for messages in conversations]


@pytest.mark.parametrize(
    ("conversations", "asked", "expected"),
    [
        (with_system(sums(3)), {}, PROMPT),
        (with_system(sums(3)) + sums(1), {}, None),
        (with_system(sums(3)), {"system_prompt": None}, None),
        (sums(3), {"system_prompt": "Mine"}, "Mine"),
    ],
)
def test_it_is_found_only_if_every_row_has_it(tmp_path, conversations, asked, expected):
    assert drafted(tmp_path, conversations, **asked)[0].record.settings.system_prompt == expected


def test_training_chat_and_exports_send_it_and_a_run_on_top_inherits_it(tmp_path):
    base = save_model(tmp_path / "base", llama(), TEMPLATE)
    given = {"steps": 1, "device": "cpu", "compile": False}
    trained("first", init_from=str(base), data=file_of(tmp_path, with_system(sums(3))), **given)
    current = trained(init_from="first", data=file_of(tmp_path, sums(3)), **given)
    stock = transformers.AutoTokenizer.from_pretrained(base)
    exported = transformers.AutoTokenizer.from_pretrained(Run("run").export(tmp_path / "out", best=True))
    loaded = Run("run").load()
    in_training = current.task().template
    other = [{"role": "system", "content": "Other"}, QUESTION]
    for sent, meant in (([QUESTION], [SYSTEM, QUESTION]), (other, other)):
        expected = stock.apply_chat_template(meant, add_generation_prompt=True, return_dict=False)
        assert exported.apply_chat_template(sent, add_generation_prompt=True, return_dict=False) == expected
        assert loaded.template.prompt(sent) == in_training.prompt(sent) == expected
    assert latest() == current
