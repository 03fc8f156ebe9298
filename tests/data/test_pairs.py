import itertools
import json
import random

import numpy as np
import pytest
import torch

from nanogpt.data.chat.packing import pack
from nanogpt.data.chat.prompts import with_plain_template
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.readers import ReadOptions, read
from nanogpt.data.shards import write_shard
from nanogpt.data.tasks.preferences import PairFitter
from nanogpt.data.tokenizer import byte_tokenizer
from nanogpt.errors import UserError
from nanogpt.model.interface import Batch
from nanogpt.train.objectives import pairs_in

ASKED = [{"role": "user", "content": "Name a fruit."}]
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("A plum.", "A brick."))
SHAPES = {
    "texts": {"prompt": "Name a fruit.", "chosen": "A plum.", "rejected": "A brick."},
    "other names": {"Question": "Name a fruit.", "response_chosen": "A plum.", "response_rejected": "A brick."},
    "messages": {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    "inside both": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "apart and inside": {"prompt": "Name a fruit.", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "beside a copy": {"prompt": "Name a fruit.", "messages": [*ASKED, GOOD]}
    | {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD], "score_chosen": 8, "score_rejected": 1},
    "inside both texts": {"chosen": "Name a fruit. A plum.", "rejected": "Name a fruit. A brick."},
    "a transcript": {
        side: f"\n\nHuman: Name a fruit.\n\nAssistant: {x['content']}"
        for side, x in (("chosen", GOOD), ("rejected", BAD))
    },
    "ShareGPT": {"conversations": [{"from": "human", "value": "Name a fruit."}]}
    | {"chosen": {"from": "gpt", "value": "A plum."}, "rejected": {"from": "gpt", "value": "A brick."}},
}


def pieces(tmp_path, *records, name="a.jsonl", **options):
    (path := tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return list(read(path, ReadOptions(for_assistant=True, takes_pairs=True, **options)))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_usual_shape_gives_the_same_pair(tmp_path, shape):
    [(conversation, _)] = pieces(tmp_path, SHAPES[shape])
    assert conversation.messages == [*ASKED, GOOD | {"rejected": BAD}]
    assert conversation.objective == "dpo"


def test_sides_with_different_prompts_are_no_pair(tmp_path):
    said, other = [], {"chosen": [*ASKED, GOOD], "rejected": [{"role": "user", "content": "Name a stone."}, BAD]}
    assert len(pieces(tmp_path, SHAPES["inside both"], other, notify=said.append)) == 1
    assert "differ before the last answer, first at line 2" in said[-1]


def test_a_text_that_spells_out_a_pair_is_none_and_cannot_be_mixed_with_one(tmp_path):
    single = pieces(tmp_path, {"prompt": "JSON?", "response": '{"rejected": {"source": "x"}}'})
    assert single[0].content.objective == "sft"
    with pytest.raises(UserError, match="mixes pairs"):
        write_shard(single + pieces(tmp_path, SHAPES["texts"]), tmp_path / "out.parquet", "it")


@pytest.mark.parametrize("seed", range(5))
def test_each_label_of_packed_pairs_is_traced_to_its_own_pair_and_side(seed):
    draw, template = random.Random(seed).randint, ChatTemplate(with_plain_template(byte_tokenizer()))
    texts = [(chr(65 + n) * draw(1, 30), chr(97 + n) * draw(1, 30)) for n in range(26)]
    pairs = [[*ASKED, GOOD | {"content": good, "rejected": BAD | {"content": bad}}] for good, bad in texts]
    fitter = PairFitter(template, 80 + 50 * seed)
    batch = Batch.from_packed(torch.from_numpy(pack(list(fitter.fit(pairs)), fitter.row).astype(np.int64)))
    numbers, owners = pairs_in(batch)
    assert sorted(numbers) == list(range(26))
    for number, side in itertools.product(range(26), (0, 1)):
        labels = batch.labels[side::2].flatten()[numbers[owners] == number].tolist()
        assert bytes(token for token in labels if 32 < token < 256).decode() == texts[number][side]
