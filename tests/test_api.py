import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from transformers import pipeline

from nanogpt import Run, UserError
from nanogpt.api.download import Download
from nanogpt.config.settings import Sampling
from nanogpt.io.terminal import show
from nanogpt.store import metrics
from nanogpt.web import worker
from tests.runs import MICRO, rows, sample_text, wait_until

SETTINGS = MICRO | {"data": "sample", "compile": False}
ENDLESS = SETTINGS | {"steps": 10**6, "steps_per_request": 5000}


def handlers():
    return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)


def test_a_run_in_another_home_trains_scores_generates_exports_and_is_fine_tuned(tmp_path, home):
    (tmp_path / "notes.txt").write_text(sample_text()[:50_000])
    run = Run("first", home=tmp_path / "elsewhere")
    assert run.train(**SETTINGS | {"data": tmp_path / "notes.txt"}, steps=20).state == "finished"
    assert "finished, step 20 of 20" in repr(run)
    assert run.evaluate().bits_per_byte == pytest.approx(run.status().val_bits_per_byte, rel=0.1)
    stock = pipeline("text-generation", model=str(run.export(tmp_path / "model")), device="cpu")
    expected = stock("The", max_new_tokens=9, do_sample=False)[0]["generated_text"]
    assert run.generate("The", max_tokens=9, temperature=0) == expected

    tuned = Run("tuned", home=tmp_path / "elsewhere")
    tuned.train(init_from="first", data="sample", device="cpu", until_step=0)
    ours, theirs = tuned.evaluate_against("first")
    assert ours.bits_per_byte == pytest.approx(theirs.bits_per_byte, rel=0.01)
    with pytest.raises(UserError, match="The runs there: first, tuned"):
        Run("third", home=tmp_path / "elsewhere").generate()
    assert not home.exists()


def test_on_metrics_gets_each_step_once_across_chunks_and_calls():
    run, seen = Run("run"), []
    run.train(**SETTINGS, steps=12, until_step=5, steps_per_request=2, on_metrics=seen.append)
    metrics.append(run.files.metrics, [{"step": 6, "loss": 0.0}])  # as a killed process leaves it
    run.train(steps_per_request=3, on_metrics=seen.append)
    run.train(on_metrics=seen.append)
    assert [row["step"] for row in seen] == list(range(1, 13))
    assert seen == rows()


def test_an_interrupt_in_the_middle_of_a_chunk_saves_and_restores_the_handlers():
    run, before, saved_steps = Run("run"), handlers(), []

    def interrupt(row):
        saved_steps.append(run.status().step)
        if row["step"] == 1:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run.train(**ENDLESS, on_metrics=interrupt)
    assert saved_steps[0] == 0  # the first row came before the chunk's end
    assert run.status().step == len(saved_steps)
    assert handlers() == before
    assert run.train(until_step=len(saved_steps) + 1).step == len(saved_steps) + 1


def test_an_exception_in_on_metrics_is_raised_after_a_save():
    with pytest.raises(ZeroDivisionError):
        Run("run").train(**ENDLESS, on_metrics=lambda _: 1 / 0)
    assert Run("run").status().step == len(rows()) > 0


def test_it_trains_off_the_main_thread_until_it_is_stopped(capsys):
    run = Run("run")
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(run.train, **ENDLESS, progress=False)
        wait_until(lambda: training.done() or run.status().live_step, 600)
        run.stop()
    assert training.result().state == "paused"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"dpeth": 2}, "Did you mean 'depth'"),
        ({"data": "nothing.txt"}, "no file or folder"),
        ({"steps_per_request": 0}, "1 or more"),
        ({"keep": "disk"}, "local"),
    ],
    ids=str,
)
def test_a_failure_raises_and_leaves_nothing(settings, words, home):
    before = handlers()
    with pytest.raises(UserError, match=words):
        Run("run").train(**SETTINGS | settings)
    assert handlers() == before
    assert not list(home.glob("*"))


@pytest.mark.slow
def test_the_pages_worker_streams_the_same_text_and_passes_errors_on(tmp_path):
    run = Run("run", home=tmp_path / "elsewhere")
    run.train(**SETTINGS, steps=3)
    job = worker.Background(partial(worker.generate, run, "é\0", Sampling(9, 0.8, 0, 1.0, 1), best=False), 600)
    job.join()
    assert len(job.news) > 1
    assert "".join(job.news) == run.generate("é\0", max_tokens=9, seed=1)
    job = worker.Background(partial(worker.export, Download(run, "model", "step-77"), tmp_path), 600)
    job.join()
    assert "77" in job.error


def test_a_table_keeps_long_lines_whole_and_markup_as_text(capsys):
    facts = {"step": 1200, "hub_repo": None, "the_path": "[bold]:smile: " + "x" * 300 + "\x1b"}
    show(facts)
    assert capsys.readouterr().out == f"step      1,200\nthe path  [bold]:smile: {'x' * 300}\\x1b\n"
    show(facts, as_json=True)
    assert json.loads(capsys.readouterr().out) == facts
