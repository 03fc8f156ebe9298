import json

import pytest

from nanogpt.cli.data import data
from nanogpt.data.readers.conversations import ChatColumnsNeeded
from tests.models import TEMPLATE, llama, save_model


def test_a_table_of_unknown_columns_is_text_for_a_chat_model_only_if_the_user_says_so(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("text,kind\nI paid twice.,billing\n")
    model = f"init_from={save_model(tmp_path / 'base', llama(), TEMPLATE)}"
    with pytest.raises(ChatColumnsNeeded):
        data(str(path), [model])
    data(str(path), [model, "text_column=text"], as_json=True)
    assert json.loads(capsys.readouterr().out)["preview"] == "I paid twice."
