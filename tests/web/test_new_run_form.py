import json

import pytest

from nanogpt.api.planning import holds_conversations, plan
from nanogpt.backends.local import Backend
from nanogpt.data.readers.columns import ColumnNeeded
from nanogpt.web import new_run_form as f
from tests.models import TEMPLATE, llama, save_model


def assistant(**fields):
    hidden = {"source": f.FINEWEB, "budget": "4m", "preset": "small", "origin": "owner/hidden"}
    chosen = {"goal": f.ASSISTANT, "model": "SmolLM2 135M", "chat_source": f.UPLOAD}
    return f.Form(**dict.fromkeys(f.Form._fields) | hidden | chosen | fields)


def test_smoltalk_and_a_model_by_its_address_give_a_lora_run(hub, tmp_path):
    save_model(tmp_path / "base", llama(), TEMPLATE, hub)
    chats = ([{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "Aye"}] for n in range(100))
    lines = "".join(json.dumps({"messages": messages, "source": "test"}) + "\n" for messages in chats)
    hub.add("HuggingFaceTB/smol-smoltalk", {"train.jsonl": lines.encode()}, "dataset")
    form = assistant(chat_source=f.SMOLTALK, model=f.OTHER_MODEL, other_model="https://huggingface.co/owner/base")
    assert form.overrides({}).keys() == {"data", "init_from"}
    assert holds_conversations(form.overrides({}), form.uploads())
    new = plan(form.overrides({}), Backend(), print, (), is_chat=True)
    assert new.record.settings.lora_rank
    assert [text for text, is_trained in new.preview if is_trained] == ["Aye<|im_end|>\n"]


def test_a_table_that_could_pass_for_text_is_asked_for_its_columns(tmp_path):
    (tmp_path / "pairs.csv").write_text("text,reaction\n" + "".join(f"Is {n} fine?,Aye\n" for n in range(40)))
    form = assistant(files=[str(tmp_path / "pairs.csv")])
    with pytest.raises(ColumnNeeded) as raised:
        holds_conversations(form.overrides({}), form.uploads())
    assert list(raised.value.choices) == ["text", "reaction"]


def test_the_system_prompt_is_an_assistants_alone():
    form = assistant(system_prompt=" Be brief.\n")
    assert form.overrides({})["system_prompt"] == "Be brief."
    assert "system_prompt" not in form._replace(goal=f.SCRATCH).overrides({})


def test_plain_text_makes_no_assistant(tmp_path):
    (tmp_path / "notes.txt").write_text("Some plain words. " * 500)
    form = assistant(files=[str(tmp_path / "notes.txt")])
    assert not holds_conversations(form.overrides({}), form.uploads())
