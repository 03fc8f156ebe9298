"""Assistants for documents, on a tiny model that is wired to write two questions, whatever it is shown."""

import itertools
import shutil
import subprocess
import sys

import pytest
import torch

from nanogpt import Run
from nanogpt.api import planning
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.data import questions
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers.passages import ROWS_PER_PASSAGE
from nanogpt.data.readers.records import conversations_in
from nanogpt.train import estimates
from tests.hub.test_privacy import MARK, marked
from tests.models import TEMPLATE, llama, save_model
from tests.runner.test_assistants import ROWS, adapter, own_rows, read, sheet
from tests.runs import PATIENCE, ROOT, cli, latest, train, trained

SETTINGS = {"device": "cpu", "dtype": "fp32", "compile": False, "objective": "documents", "replay": 0, "steps": 6}
DOGS, CUPS = "Dogs must be kept on a short lead.", f"Cups of tea come with {MARK} and bread."
TEXT = f"The ferry leaves at nine each morning. {DOGS}\n\n{CUPS}"
REPO = "owner/nanogpt-run"


def save_writer(folder, hub=None):
    """Its blocks add nothing, so each byte decides the next. After a line break: "Dogs? lead", or "Cups? lead"."""
    model = llama(hidden_size=64, initializer_range=0.2, max_position_embeddings=1024)
    chains = [*b"\nCups"], [*b"\nDogs? lead", 258]
    axes = {token: n for n, token in enumerate({*chains[0], *chains[1]})}
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        for strength, chain in zip((0.9, 1.0), chains, strict=True):
            for token, following in itertools.pairwise(chain):
                model.model.embed_tokens.weight[token] = torch.eye(64)[axes[token]]
                model.lm_head.weight[following, axes[token]] = strength
    return save_model(folder, model, TEMPLATE, hub)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_writer(tmp_path_factory.mktemp("models") / "base")


@pytest.fixture
def new(base, tmp_path):
    (tmp_path / "guide.txt").write_text(TEXT)
    return SETTINGS | {"init_from": str(base), "data": str(tmp_path / "guide.txt")}


def test_it_trains_on_written_questions_and_is_tested_on_others(new):
    trained(**new, until=0)
    assert Run("run").questions() == []
    assert trained(**new).record.data.unwritten == 0
    listed = Run("run").questions()
    assert {"question": "Cups?", "answer": CUPS, "source": "guide.txt, paragraph 2"} in listed
    assert {row["answer"] for row in listed if row["question"] in ("Cups?", "Dogs?")} == {CUPS}

    found = Run("run").last_report()
    assert (found.metric, found.items, found.unseen, found.is_model_written) == ("contains", 1, True, True)
    assert (found.rows[0].question, found.rows[0].wanted, found.open_book) == ("Dogs?", "lead", 1)
    assert "A model wrote them" in found.caveats[0]
    for model, is_said in ((0, True), (1, False)):
        assert ("does better than training" in " ".join(found.model_copy(update={"model": model}).caveats)) == is_said


def test_rows_are_corrected_in_their_table_and_a_document_is_added(new, tmp_path):
    trained(**new)
    cli("questions", "run", tmp_path / "out.csv")
    table = [[*row.values()] for row in read(tmp_path / "out.csv")]
    before = {(question, answer) for question, answer, _ in table}
    edited = [(question, "Mugs." if question == "Cups?" else answer, source) for question, answer, source in table]
    (tmp_path / "more.txt").write_text(f"{DOGS} The shop sells maps of the whole island.")
    files = sheet(tmp_path / "edited.csv", edited, ("question", "answer", "source")), tmp_path / "more.txt"
    Run("run").train(add=files, until_step=7, progress=False)

    assert {row for row in own_rows() if "maps" not in row[1]} == before - {("Cups?", CUPS)} | {("Cups?", "Mugs.")}
    sources = {row["answer"][:8]: row["source"] for row in Run("run").questions()}
    assert (sources["Dogs mus"], sources["The shop"]) == ("guide.txt, paragraph 1", "more.txt, paragraph 1")
    data = latest().record.data
    Run("run").train(add=files[1], until_step=7, progress=False)
    assert latest().record.data == data


def test_an_assistant_for_a_sheet_is_given_a_document(new, tmp_path):
    trained(**new | {"objective": None, "data": str(sheet(tmp_path / "rows.csv", ROWS))})
    Run("run").train(add=new["data"], until_step=7, progress=False)
    assert own_rows() > {*ROWS, ("Cups?", CUPS)}


def test_a_document_is_learnt_in_small_steps_on_a_gpu_too(new, tmp_path):
    (tmp_path / "guide.txt").write_text(" ".join(f"The room number {n} has a view of the sea." for n in range(200)))
    asked = {key: new[key] for key in ("init_from", "data", "objective")}
    s = planning.plan(asked, ZeroGPUBackend(), print, (), is_chat=True).record.settings
    assert (s.tokens_per_step, s.lr, s.replay) == (1024, 2e-3, 0.3)


def test_a_document_after_a_sheet_gets_its_own_rate_and_makes_up_for_large_steps(new, tmp_path):
    rows = {"objective": None, "data": str(sheet(tmp_path / "rows.csv", ROWS)), "context": 256, "batch_size": 16}
    assert trained(**new | rows | {"steps": 1}).record.settings.lr == 5e-4
    Run("run").train(add=new["data"], until_step=2, progress=False)
    record = latest().record
    answers = [
        row[-1]["content"] for row in conversations_in(Corpus(record.data.train, Run("run").files.data).pieces())
    ]
    assert (record.settings.lr, answers.count(CUPS)) == (2e-3, 2 * ROWS_PER_PASSAGE)


@pytest.mark.slow
def test_a_kill_while_questions_are_written_changes_nothing(new, monkeypatch):
    monkeypatch.setitem(estimates.BATCH_REPLIES, "cpu", questions.WORDINGS)
    trained("whole", **new)
    trained(**new, until=0)
    script = """
import os, nanogpt
from nanogpt.train import estimates, replies
estimates.BATCH_REPLIES["cpu"], greedy, calls = 10, replies.greedy, []
replies.greedy = lambda *a, **k: os.kill(os.getpid(), 9) if calls.append(1) or len(calls) == 2 else greedy(*a, **k)
nanogpt.Run("run").train()
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, timeout=PATIENCE).returncode == -9
    assert len(list(Run("run").path.glob(".replies/*/*.json"))) == 1
    trained(per_request=2)
    assert (Run("run").questions(), adapter()) == (Run("whole").questions(), adapter("whole"))


def test_an_instalment_of_questions_outlives_the_disk_and_stays_private(new, hub, token, home, monkeypatch):
    monkeypatch.setattr(questions, "INSTALMENT", 2)
    trained("whole", **new)
    fill = questions.with_questions
    with monkeypatch.context() as patch:
        patch.setattr(questions, "with_questions", lambda *given: Run("run").stop() or fill(*given))
        assert trained(**new, hub=REPO).record.data.unwritten == 1
    shutil.rmtree(home / "run")
    Run("run").train(progress=False)
    assert (Run("run").questions(), adapter()) == (Run("whole").questions(), adapter("whole"))
    assert not marked(hub.repos["model", REPO])
    assert marked(hub.private(REPO))


def test_a_long_document_is_given_the_days_that_it_needs(new, tmp_path, monkeypatch):
    monkeypatch.setattr(estimates, "step_seconds", lambda *_, **__: 10)
    (tmp_path / "guide.txt").write_text(" ".join(f"The room number {n} has a view of the sea." for n in range(200)))
    settings = {key: new[key] for key in ("init_from", "data", "objective")}
    planned = planning.plan(settings, backend := ZeroGPUBackend(), print, (), is_chat=True).estimate
    assert planned.passes > 1.9
    assert f"takes {planned.free_days} days" in planning.time_needed(planned, backend)


def test_what_is_no_document_is_refused(new, tmp_path):
    (tmp_path / "empty.txt").write_text(" ")
    cases = {sheet(tmp_path / "rows.csv", ROWS): "holds no document", tmp_path / "empty.txt": "no text"}
    for data, cause in (cases | {"sample": "holds no documents"}).items():
        ending, _ = train(**new | {"data": str(data)})
        assert cause in ending.message
