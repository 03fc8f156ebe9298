import gzip
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from safetensors.numpy import load_file
from transformers import PreTrainedTokenizerFast

from nanogpt.data import resolve, restore
from nanogpt.data.source import DataChanged, digest
from nanogpt.data.tokenizer import Tokenizer, gpt2_tokenizer
from nanogpt.store.run import RunFolder
from tests.runs import add_fineweb, cli, documents, flags, latest, parquet, rows, train, trained, weights

TEXTS = documents(150, words=20)
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def source_of(kind, folder, hub):
    path, ids = folder / f"data.{kind}", list(map(gpt2_tokenizer(50_257).encode, TEXTS))
    match kind:
        case "txt":
            path.write_text("\n".join(TEXTS))
        case "jsonl.gz":
            path.write_bytes(gzip.compress(LINES, mtime=0))
        case "json":
            path.write_text(json.dumps(TEXTS))
        case "csv":
            path.write_text("text\n" + "".join('"{}"\n'.format(text.replace('"', '""')) for text in TEXTS))
        case "parquet":
            path.write_bytes(parquet(TEXTS))
        case "ids.parquet":
            pq.write_table(pa.table({"input_ids": [x.tolist() for x in ids]}), path, row_group_size=20)
        case "bin":
            path.mkdir()
            np.concatenate(ids[10:]).tofile(path / "train.bin")
            np.concatenate(ids[:10]).tofile(path / "val.bin")
        case "hub parquet":
            add_fineweb(hub, TEXTS, group=10)
            return "HuggingFaceFW/fineweb-edu:sample-10BT"
        case "hub jsonl":
            hub.add("owner/lines", {"train.jsonl": LINES}, "dataset", private=True)
            return "owner/lines"
        case "sample":
            return kind
    return str(path)


@pytest.mark.parametrize(
    "kind", ["txt", "jsonl.gz", "json", "csv", "parquet", "ids.parquet", "bin", "hub parquet", "hub jsonl", "sample"]
)
def test_chunked_equals_unbroken_for_each_kind_of_source(kind, tmp_path, hub, token):
    options = {"data": source_of(kind, tmp_path, hub), "steps": 24, "batch_size": 12}
    trained("whole", per_request=24, **options)
    trained("parts", per_request=5, until=9, **options)
    record = trained("parts", per_request=11).record
    assert weights("whole") == weights("parts")
    assert record.cursor.epoch > 0 or kind == "sample"


def test_a_hub_datasets_own_validation_split_config_and_column_are_used(hub):
    card = "---\nconfigs:\n" + "".join(
        f"- config_name: {name}\n  data_files:\n  - {{split: train, path: {name}/a.csv}}\n"
        f"  - {{split: validation, path: {name}/b.csv}}\n"
        for name in ("one", "two")
    )
    table = "riddle,answer\n" + "why is that so,because it simply is\n" * 100
    files = {"a.csv": table.encode(), "b.csv": b"riddle,answer\nwho,nobody at all\n"}
    files = {f"{config}/{name}": content for config in ("one", "two") for name, content in files.items()}
    hub.add("owner/quiz", files | {"README.md": f"{card}---\n".encode()}, "dataset")
    assert "['one', 'two']" in train(data="owner/quiz")[0].message
    remedy = train(data="owner/quiz:two", split="dev")[0].error.problem.remedy
    assert (remedy.names, remedy.values) == (["split"], {"choices": "train, validation"})
    assert train(data="owner/quiz:two")[0].error.choices == ["answer", "riddle"]
    current = trained(data="owner/quiz:two", text_column="answer", steps=1)
    tokens = load_file(RunFolder.named("run").data / "validation.safetensors")["tokens"]
    assert Tokenizer.load(current.folder).decode(tokens.tolist()) == "nobody at all"


@pytest.mark.parametrize("kind", ["txt", "parquet"])
def test_changed_data_is_noticed_and_moved_data_is_accepted(kind, tmp_path, hub):
    path = source_of(kind, tmp_path, hub)
    before = trained(data=path, steps=9, until=2)
    shutil.copy(path, tmp_path / f"moved.{kind}")
    with open(path, "r+b") as file:  # noqa: PTH123
        file.write(b"X")
    assert isinstance(train()[0].error, DataChanged) and latest() == before
    assert trained(data=str(tmp_path / f"moved.{kind}")).record.step == 9


def test_a_resume_does_not_read_the_source_again(tmp_path, hub, monkeypatch):
    path = source_of("txt", tmp_path, hub)
    trained(data=path, steps=9, until=2)
    hashed = []
    monkeypatch.setattr(restore, "digest", lambda file: hashed.append(str(file)) or digest(file))
    monkeypatch.setattr(resolve, "read", None)
    assert trained().record.step == 9 and path not in hashed


def test_a_lost_copy_is_made_again(tmp_path, hub):
    path = source_of("txt", tmp_path, hub)
    trained("whole", data=path, steps=9)
    trained(data=path, steps=9, until=2)
    shutil.rmtree(RunFolder.named("run").data)
    os.utime(path)
    assert trained().record.val_loss == latest("whole").record.val_loss


def test_too_little_text_is_refused_with_an_amount_that_is_enough(tmp_path, home):
    (tmp_path / "a.txt").write_text("hello")
    ending, _ = train(data=str(tmp_path / "a.txt"))
    assert "too little text" in ending.message and not (home / "run").exists()
    amount = float(ending.message.split("at least ")[1].split(" kB")[0])
    (tmp_path / "a.txt").write_text(" ".join(TEXTS)[: int(amount * 1000)])
    ending, notices = train(data=str(tmp_path / "a.txt"), steps=40)
    assert ending.state == "finished" and "repeats the data" in notices


def test_epochs_and_their_cap_set_the_length(tmp_path, hub):
    path = source_of("parquet", tmp_path, hub)
    record = trained(data=path, epochs=2).record
    assert record.total_steps == 2 * record.data.tokens // (4 * 33) and record.cursor.epoch == 1
    assert trained("capped", data=path, epochs=3, epoch_steps=2).record.step == 6


def test_with_no_tokenizer_to_fetch_a_new_run_reads_bytes_and_says_so(hub):
    hub.repos.clear()
    _, notices = train(steps=4, until=2)
    assert "plain bytes" in notices and latest().record.settings.vocab_size == 257
    assert trained(vocab_size=512).record.step == 4  # the command that began it resumes it
    assert train("other", tokenizer="gpt2")[0].state == "failed"


def test_a_bpe_is_trained_at_the_chosen_size(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(TEXTS).translate({c: c + 975 for c in range(97, 123)}))
    record = trained(data=str(tmp_path / "a.txt"), tokenizer="bpe", vocab_size=600, steps=1).record
    assert record.settings.vocab_size == 600 and record.data.bytes_per_token > 3


def test_a_hub_tokenizer_with_ids_over_65535_and_an_opening_token(tmp_path, hub):
    stock = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}, "w0"))
    stock.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    stock.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    PreTrainedTokenizerFast(tokenizer_object=stock, bos_token="w1", eos_token="w2").save_pretrained(tmp_path / "words")
    hub.add("owner/words", {path.name: path.read_bytes() for path in (tmp_path / "words").iterdir()})
    (tmp_path / "a.json").write_text(json.dumps(["w69999 w40000 w66000"] * 400))
    current = trained(data=str(tmp_path / "a.json"), tokenizer="owner/words", steps=12, width=8, head_lr=0.2)
    assert load_file(RunFolder.named("run").data / "validation.safetensors")["tokens"][:7].tolist() == [
        1,
        69_999,
        40_000,
        66_000,
        2,
        1,
        69_999,
    ]
    assert current.record.settings.vocab_size == 70_000 and rows()[-1]["val_loss"] < 3


def test_ids_that_the_tokenizer_lacks_are_refused(tmp_path):
    np.full(9000, 60_000, np.uint16).tofile(tmp_path / "a.bin")
    problem = train(data=str(tmp_path / "a.bin"))[0].error.problem
    assert "60000" in problem.text and problem.remedy.names == ["tokenizer"]


@pytest.mark.slow
def test_prepared_tokens_are_the_texts_and_bring_their_tokenizer(tmp_path, hub):
    cli("prepare", source_of("json", tmp_path, hub), tmp_path / "tokens", *flags(vocab_size=700))
    ids = [
        token for row in pq.read_table(tmp_path / "tokens" / "tokens.parquet")["input_ids"].to_pylist() for token in row
    ]
    assert ids == [token for tokens in map(gpt2_tokenizer(700).encode, TEXTS) for token in [*tokens, 699]]
    hub.repos.clear()
    assert trained(data=str(tmp_path / "tokens"), steps=2).record.settings.vocab_size == 700
