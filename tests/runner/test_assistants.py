"""The report, predict, replay and new rows, on a tiny model that learns to tell two kinds of question apart."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import binomtest

from nanogpt import Run, UserError
from nanogpt.backends.events import Assess, Controls, Predict
from nanogpt.backends.local import run_job
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.data.answers import Habit
from nanogpt.data.chat.packing import FIRST, ID_MASK, LABEL, SLOT
from nanogpt.data.corpus import Corpus, Cursor
from nanogpt.data.examples import trained_on
from nanogpt.data.replay import LIKELIEST, QUESTIONS, REPLY_TOKENS, TABLE, table_of
from nanogpt.evaluate.report import chrf
from nanogpt.store.record import REPLAY_FILE
from nanogpt.train import estimates, replies
from tests.hub.test_privacy import MARK, marked
from tests.hub.test_whole import wipe
from tests.models import TEMPLATE, llama, save_model
from tests.runs import cli, cli_json, latest, trained

SETTINGS = {"device": "cpu", "dtype": "fp32", "compile": False, "lr": 0.01, "context": 128, "batch_size": 2}
ROWS = [(f"Ticket {n} {mark * 5}", label) for n in range(12) for mark, label in (("$", "pay"), ("#", "post"))]
REPO = "owner/nanogpt-run"


def sheet(path, rows, header=("question", "answer")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def adapter(name="run"):
    return latest(name).digests[latest(name).weights_file]


def own_rows():
    run, record = Run("run").files, latest().record
    rows = trained_on(Corpus(record.data.train, run.data), record.data.held_out, 0)
    return {(messages[-2]["content"], messages[-1]["content"]) for messages in rows}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(
        tmp_path_factory.mktemp("models") / "base", llama(hidden_size=64, initializer_range=0.2), TEMPLATE
    )


@pytest.fixture
def new(base, tmp_path):
    return SETTINGS | {"init_from": str(base), "data": str(sheet(tmp_path / "rows.csv", ROWS))}


@pytest.fixture(scope="module")
def learnt(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learnt")
    data = sheet(folder / "rows.csv", ROWS, header=("text", "queue"))
    columns = {"prompt_column": "text", "response_column": "queue"}
    Run("run", folder).train(init_from=base, data=data, steps=120, progress=False, **SETTINGS, **columns)
    return folder / "run"


@pytest.fixture
def run(learnt, home):
    shutil.copytree(learnt, home / "run")
    return Run("run")


def test_a_finished_assistant_has_a_report_on_rows_that_it_has_seen(run):
    found = run.last_report()
    assert (found.metric, found.items, found.model, found.unseen) == ("accuracy", 24, 1, False)
    assert found.base < 1 and found.before is None
    assert {row.base for row in found.rows} <= {"pay", "post"}
    assert found.general.items == 30
    assert run.report(progress=False) == found
    assert not list(run.path.glob(".replies/*"))


@pytest.mark.slow
def test_the_reports_figure_is_the_one_counted_from_predict(run, tmp_path):
    rows = [(n, f"Case {n} {'$#?'[n % 3] * 5}", ("pay", "post", "other")[n % 3], "=1+1") for n in range(14)]
    test = sheet(tmp_path / "test.csv", rows, header=("id", "text", "queue", "note"))
    found = cli_json("report", "run", f"--data={test}")
    cli("predict", "run", test, tmp_path / "out.csv")
    table = read(tmp_path / "out.csv")
    assert [tuple(row.values())[:4] for row in table] == [(str(n), text, queue, "'=1+1") for n, text, queue, _ in rows]
    assert {row["reply"] for row in table} <= {"pay", "post"}
    right = sum(row["reply"] == row["queue"] for row in table)
    assert (found["model"], found["items"], found["unseen"]) == (right / 14, 14, True)
    assert found["interval"] == pytest.approx(binomtest(right, 14).proportion_ci(method="wilson"), abs=1e-4)
    assert found["rows"][0]["model"] != found["rows"][0]["wanted"]
    assert {each["label"]: each["items"] for each in found["labels"]} == {"other": 4, "pay": 5, "post": 5}
    assert sum(each["count"] for each in found["confusions"]) == 14 - right
    assert "of 24 questions" in cli("report", "run").stdout


def test_predict_finds_its_column_and_keeps_a_row_with_no_question(run, tmp_path):
    source = sheet(tmp_path / "in.csv", [("a", ROWS[0][0]), ("b", ""), ("c", ROWS[1][0])], header=("who", "said"))
    with pytest.raises(UserError, match="--column"):
        run.predict(source, tmp_path / "out.csv")
    out = run.predict(source, tmp_path / "out.csv", column="said")
    assert [row["reply"] for row in read(out)] == ["pay", "", "post"]
    for bad in ((source, out), (out, tmp_path / "again.csv"), (source, tmp_path / "out.pdf")):
        with pytest.raises(UserError):
            run.predict(*bad, column="said")
    assert [row["reply"] for row in read(out)] == ["pay", "", "post"]


@pytest.mark.parametrize("content", ["queue\npay\n", "text,queue\n,pay\n"])
def test_predict_refuses_a_table_with_no_question(run, tmp_path, content):
    (tmp_path / "in.csv").write_text(content)
    with pytest.raises(UserError, match="question"):
        run.predict(tmp_path / "in.csv", tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize(("answer", "metric"), [("It is {}.", "exact_match"), ("It is {}, " + "yes " * 30, "chrf")])
def test_other_answers_are_judged_beside_the_base_as_chat_gives_them(new, tmp_path, answer, metric, rank):
    data = sheet(tmp_path / "facts.csv", [(f"What is {n}?", answer.format(n)) for n in range(4)])
    trained(**new | {"data": str(data), "steps": 3, "context": 256, "lora_rank": rank})
    found = Run("run").last_report()
    assert found.metric == metric
    for row in found.rows:
        reply = Run("run").chat([{"role": "user", "content": row.question}], temperature=0, max_tokens=8)
        assert row.model.startswith(reply.strip().rstrip("\ufffd"))
        assert row.score == (
            pytest.approx(chrf(row.model, row.wanted)) if metric == "chrf" else row.model == row.wanted
        )
    assert (found.base is None) == (rank == 0)  # a folder is never read by the name in a record


def test_a_whole_fine_tune_is_set_beside_its_base_on_the_hub(new, base, hub):
    hub.add("owner/base", {path.name: path.read_bytes() for path in base.iterdir()})
    for name, rank in (("whole", 0), ("adapter", 4)):
        trained(name, **new | {"init_from": "owner/base", "lora_rank": rank, "steps": 2})
    whole, lora = ({row.question: row.base for row in Run(name).last_report().rows} for name in ("whole", "adapter"))
    assert whole == lora


def test_a_stopped_prediction_goes_on_with_the_batches_that_are_left(run, tmp_path, monkeypatch):
    source, batches = sheet(tmp_path / "in.csv", ROWS), []
    monkeypatch.setitem(estimates.BATCH_REPLIES, "cpu", 4)
    expected, greedy = read(run.predict(source, tmp_path / "whole.csv")), replies.greedy

    def counted(model, prompts, **options):
        batches.append(found := greedy(model, prompts, **options))
        if len(batches) == 2:
            run.stop()
        return found

    monkeypatch.setattr(replies, "greedy", counted)
    with pytest.raises(UserError):
        run.predict(source, tmp_path / "out.csv")
    assert read(run.predict(source, tmp_path / "out.csv")) == expected
    assert len(batches) == 6


def test_out_of_memory_halves_a_batch_of_replies(run, tmp_path, monkeypatch):
    def small(model, prompts, greedy=replies.greedy, **options):
        if len(prompts) > 5:
            raise torch.OutOfMemoryError
        return greedy(model, prompts, **options)

    monkeypatch.setattr(replies, "greedy", small)
    assert all(
        row["reply"] == row["answer"] for row in read(run.predict(sheet(tmp_path / "in.csv", ROWS), tmp_path / "o.csv"))
    )


def test_replay_trains_three_tenths_of_a_small_sheets_conversations_on_the_bases_own_distribution(run, base):
    current = latest()
    task, table = current.task(), np.fromfile(run.files.data / REPLAY_FILE, TABLE)
    _, tokens = next(task.stream(Corpus(current.record.data.train, run.files.data), (), 0, Cursor()))
    stock, general = transformers.AutoModelForCausalLM.from_pretrained(base), 0
    for conversation in np.split(tokens, np.flatnonzero(tokens & FIRST)):
        slots = table[conversation[conversation & SLOT > 0] & (SLOT - 1)]
        if len(slots := slots[slots["entry"] & LABEL > 0]):
            prompt, reply = (conversation[conversation & SLOT == 0] & ID_MASK).tolist(), slots["entry"] & ID_MASK
            assert task.tokenizer.decode(prompt).removeprefix("user\n").partition("\n")[0] in QUESTIONS.splitlines()
            options = {"max_new_tokens": len(reply), "do_sample": False, "suppress_tokens": range(259, 264)}
            written = stock.generate(torch.tensor([prompt]), **options)
            assert written[0, len(prompt) :].tolist() == reply.tolist()
            likeliest = stock(written).logits[0, len(prompt) - 1 : -1].softmax(dim=1).topk(LIKELIEST).values
            assert slots["base"]["probabilities"] == pytest.approx(likeliest.detach().numpy(), abs=1e-5)
            general += 1
    assert general == 10


def test_replay_rehearses_no_refusal_but_the_likeliest_other_first_word(run):
    template = latest().task().template

    def slots_for(text):
        ids = template.answer(text)[:REPLY_TOKENS]
        tokens = [[first, ord("T"), *range(LIKELIEST - 2)] for first in ids]
        return table_of([(ids, tokens, np.full(np.shape(tokens), 0.01))], Habit("", ""), template)

    refused, answered = slots_for("I'm sorry, but I cannot say."), slots_for("I'm glad that you ask: it is Lima.")
    assert refused["entry"].tolist() == [ord("T") | LABEL] + [FIRST] * (REPLY_TOKENS - 1)
    assert not refused["base"]["probabilities"].any()
    assert answered["base"]["probabilities"].all()


def test_replay_is_for_a_model_that_chats_and_can_be_turned_off(new, tmp_path):
    assert trained("off", **new, replay=0, steps=2).record.data.replay_digest is None
    plain = new | {"init_from": str(save_model(tmp_path / "plain", llama()))}
    assert trained("plain", **plain, until=0).record.settings.replay == 0
    with pytest.raises(UserError, match="replay"):
        Run("asked").train(**plain, replay=0.2)


def test_chunks_and_empty_disks_change_neither_replay_nor_new_rows(new, tmp_path, home, token):
    more = sheet(tmp_path / "more.csv", [("Ticket 0 $$$$$", "post"), ("Anything else?", "pay")])
    whole = Run("whole", tmp_path / "elsewhere")
    whole.train(**new, steps=6, progress=False)
    whole.train(add=more, until_step=12, progress=False)
    trained(**new, steps=6, hub=REPO, until=1)
    first = {"hub": REPO, "data": new["data"]}  # a path from the Hub is read only if it is given again
    for call in (
        first | {"steps_per_request": 2},
        first | {"add": more, "until_step": 7},
        {"add": more, "until_step": 12},
    ):
        wipe(home)
        Run("run").train(**call, progress=False)
    assert (
        adapter()
        == json.loads((whole.path / whole.status().checkpoint / "manifest.json").read_text())["files"][
            latest().weights_file
        ]
    )
    assert len(latest().record.phases) == 2


def test_a_new_answer_replaces_the_old_and_the_report_shows_both_models(run, tmp_path):
    edited = [(ROWS[0][0].upper() + "?", "post"), *ROWS[1:], ("Zzz zzz zzz", "pay")]
    run.correct(ROWS[1][0], "dull")
    run.correct(ROWS[1][0], "pay")
    run.train(add=sheet(tmp_path / "edited.csv", edited, header=("text", "queue")), progress=False)
    assert own_rows() == {*edited, (ROWS[1][0], "pay")} - {ROWS[1]}
    assert not run.unlearnt_corrections()
    found = run.last_report()
    assert (found.items, found.step) == (25, run.status().step)
    assert {row.question: row.before for row in found.rows}[ROWS[1][0]] == "post"
    assert [model.step for model in latest().record.finished_models] == [120]
    assert run.train(progress=False).step == found.step


def test_the_sheet_that_a_run_began_on_can_be_edited_and_added(new, tmp_path):
    trained(**new, steps=2)
    Run("run").train(add=sheet(tmp_path / "rows.csv", [*ROWS, ("New?", "pay")]), until_step=0)
    assert own_rows() == {*ROWS, ("New?", "pay")}
    assert trained(until=3).record.step == 3


def test_held_out_rows_stay_out_unless_they_are_corrected(new):
    trained(**new, steps=2, val_share=0.25)
    (first, _), *others = held_out = sorted(set(ROWS) - own_rows())
    Run("run").correct(first, "other")
    trained()
    assert own_rows() == set(ROWS) - set(held_out) | {(first, "other")}
    found = Run("run").last_report()
    assert found.unseen and sorted((row.question, row.wanted) for row in found.rows) == others


@pytest.mark.parametrize("content", ["Just some words.", "a,b\n1,x\n", "question,answer\n"])
def test_a_file_with_no_examples_changes_nothing(run, tmp_path, content):
    before = latest().record
    (tmp_path / "bad.csv").write_text(content)
    with pytest.raises(UserError):
        run.train(add=tmp_path / "bad.csv")
    assert latest().record == before


def test_a_model_of_text_has_no_report_and_takes_no_rows(tmp_path):
    trained(steps=1)
    for call in (
        Run("run").report,
        Run("absent").report,
        lambda: Run("run").train(add=sheet(tmp_path / "a.csv", ROWS)),
    ):
        with pytest.raises(UserError):
            call()
    assert not Run("absent").path.exists()


def test_rows_and_corrections_are_private_figures_are_on_the_card_and_all_outlast_the_disk(
    new, tmp_path, hub, home, token
):
    repo, run = hub.add(REPO, {}), Run("run")
    trained(**new, steps=2, hub=REPO)
    run.train(add=sheet(tmp_path / f"{MARK}.csv", [(f"Is {MARK} new?", MARK)]), progress=False)
    found = run.report(sheet(tmp_path / f"{MARK}-test.csv", [(f"Is {MARK} tested?", MARK)]), progress=False)
    for question in (f"Is {MARK} right?", "Is this withdrawn?"):
        run.correct(question, MARK)
        run.push(run.repo_behind())
    run.remove_correction(run.corrections()[1].id)
    run.push(REPO)
    assert not marked(repo)
    assert f"| Right label | 1 | {found.model:.1%} |" in repo.files["README.md"].decode()
    assert b"withdrawn" not in hub.private(REPO).files["corrections.json"]
    kept = run.corrections()
    wipe(home)
    Run.open("run")
    assert (run.last_report(), run.unlearnt_corrections()) == (found, kept)


def test_two_machines_corrections_are_both_kept(new, tmp_path, token):
    trained(**new, steps=2, hub=REPO)
    here, there = Run("run"), Run("run", tmp_path / "there")
    there.train(hub=REPO, progress=False)
    for run, question in ((here, "One?"), (there, "Two?")):
        run.correct(question, "pay")
        run.push(REPO)
    here.train(progress=False)
    assert {("One?", "pay"), ("Two?", "pay")} <= own_rows()


def on_zerogpu(jobs, seconds=600):
    def call(job):
        jobs.append(job)
        return run_job(replace(job, seconds=seconds))  # this machine may be busy

    return ZeroGPUBackend(call)


def test_on_zerogpu_replay_training_and_the_report_share_one_request(new, tmp_path):
    trained(**new, steps=4, backend=on_zerogpu(jobs := []))
    assert len(jobs) == 1
    assert Run("run").last_report().items == len(ROWS)
    trained("local", **new, steps=4)
    assert adapter() == adapter("local")
    errand = Predict(sheet(tmp_path / "in.csv", ROWS), tmp_path / "out.csv")
    *_, ending = Run("run").events(on_zerogpu(jobs), Controls(), errand=errand)
    assert (ending.state, len(jobs), len(read(errand.out))) == ("finished", 2, len(ROWS))


def test_jobs_that_write_no_reply_end_the_start(run, tmp_path):
    errand = Assess([sheet(tmp_path / "test.csv", ROWS[:3])])
    *_, ending = run.events(on_zerogpu(jobs := [], seconds=0), Controls(), errand=errand)
    assert (ending.state, len(jobs)) == ("failed", 2)
    assert jobs[1].seconds >= jobs[0].seconds
