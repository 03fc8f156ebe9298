import json
import math

import numpy as np
import pytest
import torch

from nanogpt.backends.local import Backend
from nanogpt.data.chat.packing import FIRST, ID_MASK
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.corpus import Corpus, Cursor
from nanogpt.data.stream import chat_stream
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError
from nanogpt.evaluate.scoring import score_run
from nanogpt.runner.create import draft
from nanogpt.runner.overrides import reconcile
from nanogpt.store.record import VALIDATION_FILE
from nanogpt.store.run import RunFolder
from nanogpt.store.validation import read_validation
from tests.data.test_conversations import chat, saved
from tests.models import TEMPLATE, llama, save_model
from tests.runs import rows, trained

NEW = {"depth": 1, "width": 32, "heads": 2, "tokenizer": "bytes", "device": "cpu"}


def sums(count):
    return [chat(f"What is {n} plus one?", f"It is {n + 1}." + "!" * (n % 7)) for n in range(count)]


def validation_conversations(run):
    return json.loads(read_validation(run)["conversations"].tobytes())


def file_of(folder, conversations):
    return str(saved(folder, ".jsonl", [{"messages": messages} for messages in conversations]))


def drafted(folder, conversations, **settings):
    said = []
    new = draft(NEW | {"data": file_of(folder, conversations)} | settings, Backend(), folder / "data", said.append)
    return new, " ".join(said)


@pytest.fixture
def base(tmp_path):
    return str(save_model(tmp_path / "base", llama(), TEMPLATE))


@pytest.mark.parametrize("origin", ["new", "base", "hub"])
def test_chunked_equals_unbroken(tmp_path, hub, base, origin):
    given = {"data": file_of(tmp_path, sums(30)), "steps": 14, "context": 128, "batch_size": 3, "compile": False}
    if origin == "hub":  # five row groups make two windows
        table = saved(tmp_path, ".parquet", [{"messages": messages} for messages in sums(170)])
        hub.add("owner/talk", {"train.parquet": table.read_bytes()}, "dataset")
        given |= {"data": "owner/talk", "batch_size": 8}
    given |= {"init_from": base, "device": "cpu"} if origin == "base" else {"tokenizer": "bytes"}
    whole = trained("whole", **given)
    trained("parts", until=5, per_request=3, **given)
    (RunFolder.named("parts").data / VALIDATION_FILE).unlink()
    parts = trained("parts", per_request=4)
    assert whole.record.cursor.epoch >= 1
    assert [row["loss"] for row in rows("parts")] == [row["loss"] for row in rows("whole")]
    tensors = [name for name in whole.digests if name.endswith(("model.safetensors", "optimizer.safetensors"))]
    assert {name: parts.digests[name] for name in tensors} == {name: whole.digests[name] for name in tensors} != {}


def first_epoch(new, folder):
    template, data = ChatTemplate(new.measure.tokenizer), new.record.data
    _, entries = next(chat_stream(Corpus(data.train, folder / "data"), template, data.held_out, 0, 257, Cursor()))
    return sorted(
        (part & ID_MASK).tolist() for part in np.split(entries, np.flatnonzero(entries & FIRST)) if len(part) > 1
    )


@pytest.mark.parametrize("count", [1, 60])
def test_an_epoch_of_a_small_sheet_holds_every_row_once(tmp_path, count):
    new, _ = drafted(tmp_path, sums(count))
    assert first_epoch(new, tmp_path) == sorted(
        ChatTemplate(new.measure.tokenizer).render(m).ids.tolist() for m in sums(count)
    )


@pytest.mark.parametrize(("count", "asked"), [(1000, {}), (100, {"val_share": 0.5})])
def test_rows_to_spare_are_held_out_from_all_through_the_file_and_counted(tmp_path, count, asked):
    new, said = drafted(tmp_path, sums(count), **asked)
    held_out = [span.start for span in new.record.data.held_out]
    assert [row * 50 // count for row in held_out] == list(range(50))
    assert f"50 of {count:,}" in said
    assert validation_conversations(RunFolder(tmp_path)) == [sums(count)[row] for row in held_out]
    rest = [messages for row, messages in enumerate(sums(count)) if row not in held_out]
    assert first_epoch(new, tmp_path) == sorted(
        ChatTemplate(new.measure.tokenizer).render(m).ids.tolist() for m in rest
    )


def test_a_long_last_row_does_not_keep_the_others_from_training(tmp_path):
    assert drafted(tmp_path, [*sums(20), chat("a", "b" * 9000)], context=128)[0].record.data.bytes_per_token


def test_eval_gives_the_loss_that_transformers_gives_on_the_answers(tmp_path, base):
    import transformers

    run = trained(
        init_from=base, data=file_of(tmp_path, sums(40)), steps=1, device="cpu", dtype="fp32", eval_batches=99
    )
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(base), llama()
    nats = count = 0
    for messages in sums(5):
        ids = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)])
        start = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False))
        labels = ids.where(torch.arange(ids.size(1)) >= start, -100)
        nats += model(ids, labels=labels).loss.item() * (ids.size(1) - start)
        count += ids.size(1) - start
    (tmp_path / "other").mkdir()
    _, theirs = score_run(RunFolder.named("run"), run, print, data=file_of(tmp_path / "other", sums(5)), against=base)
    size = sum(len(messages[1]["content"]) for messages in sums(5))
    assert (theirs.tokens, theirs.bytes) == (count, size)
    assert theirs.bits_per_byte == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    own, _ = score_run(RunFolder.named("run"), run, print)
    assert (own.loss, own.bits_per_byte) == pytest.approx((run.record.val_loss, run.record.val_bits_per_byte), rel=1e-5)


@pytest.mark.parametrize("origin", ["nothing", "a run", "a model"])
def test_a_base_with_no_template_gets_the_plain_one_and_stops_at_its_turn(tmp_path, origin):
    given = {"tokenizer": "bytes"}
    if origin == "a run":
        trained("first", steps=1, context=128, tokenizer="bytes")
        given = {"init_from": "first"}
    elif origin == "a model":
        given = {"init_from": str(save_model(tmp_path / "base", llama(vocab_size=257)))}
    folder = trained(data=file_of(tmp_path, sums(40)), steps=2, context=128, compile=False, **given).folder
    assert Tokenizer.load(folder).size == 259
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [256, 258]


def test_a_sample_answers_the_shortest_question(tmp_path):
    trained(data=file_of(tmp_path, sums(40)[::-1]), steps=1, context=128, tokenizer="bytes")
    assert rows()[0]["sample"].startswith("What is 9 plus one?")


@pytest.mark.parametrize("columns", [("Frage", "Antwort"), ("question", "answer")])
def test_a_run_that_is_fine_tuned_further_reads_by_its_columns_if_the_file_has_them(tmp_path, base, columns):
    (sheet := tmp_path / "sheet.csv").write_text("Frage,Antwort\nWer?,Ich.\nWo?,Hier.\n")
    named = {"prompt_column": "Frage", "response_column": "Antwort"}
    trained("first", init_from=base, data=str(sheet), steps=1, until=0, device="cpu", **named)
    sheet.write_text(f"{columns[1]},{columns[0]}\nJetzt.,Wann?\n")
    trained(init_from="first", data=str(sheet), steps=1, until=0, device="cpu")
    assert validation_conversations(RunFolder.named("run")) == [chat("Wann?", "Jetzt.")]


@pytest.mark.parametrize("for_assistant", [False, True])
def test_pairs_beside_a_text_column_are_conversations_when_an_assistant_is_wanted(tmp_path, for_assistant):
    (sheet := tmp_path / "a.csv").write_text("text,question,answer\n" + f"{'Some words. ' * 20},Who?,Me.\n" * 200)
    new = draft(NEW | {"data": str(sheet)}, Backend(), tmp_path / "data", print, for_assistant=for_assistant)
    assert new.record.task.takes_messages == for_assistant


def test_long_conversations_are_cut_or_left_out_and_counted(tmp_path):
    long = [chat("a", "b", "c", "d" * 200)] * 2 + [chat("a", "b" * 200)]
    _, said = drafted(tmp_path, long + sums(60), context=128)
    assert "2 are cut after the last answer that fits and 1 is left out" in said


@pytest.mark.parametrize(("count", "context", "cause"), [(1, 256, "too few"), (40, 16, "No conversation fits")])
def test_data_that_leaves_nothing_to_train_on_is_refused(tmp_path, count, context, cause):
    with pytest.raises(UserError, match=cause):
        drafted(tmp_path, sums(count), context=context, val_share=0.1)


@pytest.mark.parametrize(("count", "passes"), [(2, 50), (150, 16), (500, 6), (1500, 3)])
def test_fewer_rows_get_more_passes_and_never_under_50_steps(tmp_path, count, passes):
    new, said = drafted(tmp_path, sums(count))
    assert new.estimate.passes == pytest.approx(passes, rel=0.05)
    assert new.estimate.total_steps >= 50
    assert "memorise" not in said


def test_what_the_user_set_is_kept(tmp_path):
    asked = {"context": 100, "batch_size": 7, "steps": 9, "warmup_steps": 4}
    assert drafted(tmp_path, sums(150), **asked)[0].record.settings.model_dump(include=set(asked)) == asked


def test_the_epochs_win_over_a_budget_that_they_fit_in(tmp_path):
    record = drafted(tmp_path, sums(150), budget="5m")[0].record
    assert (record.settings.epochs, record.settings.budget) == (16, 300)
    assert reconcile(record, {"budget": "5m"}) == record  # the same command resumes it


def test_a_budget_wins_over_epochs_that_do_not_fit(tmp_path):
    settings = drafted(tmp_path, sums(150), budget=1, depth=8, width=512)[0].record.settings
    assert (settings.epochs, settings.budget) == (None, 1)
