"""Listing, comparing, forking and deleting runs, on the disk and on the Hub."""

import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from nanogpt import Run, UserError, api
from nanogpt.cli.main import app
from nanogpt.store import lock
from tests.loopback.hub import OWNER_TOKEN, READ_TOKEN, Fault
from tests.runs import latest, rows, sample_text, train, trained, weights

REPO = "owner/nanogpt-run"


def nanogpt(*arguments, answer=""):
    return CliRunner().invoke(app, arguments, input=answer, catch_exceptions=False)


def names():
    return [run.run for run in api.list_runs().runs]


@pytest.fixture
def mirrored(hub, token):
    return trained(steps=6, until=3, per_request=1, hub=REPO).record


@pytest.fixture
def only_on_hub(mirrored, hub, home):
    shutil.rmtree(home / "run")
    hub.served.clear()
    return mirrored


def test_a_run_on_the_hub_is_listed_and_compared_without_its_weights(only_on_hub, hub, home):
    here = trained("here", steps=3, per_request=1).record
    listed = json.loads(nanogpt("list", "--json").stdout)["runs"]
    assert [(run["run"], run["is_on_disk"], run["step"], run["val_bits_per_byte"]) for run in listed] == [
        ("here", True, 3, here.val_bits_per_byte),
        ("run", False, 3, only_on_hub.val_bits_per_byte),
    ]
    compared = json.loads(nanogpt("compare", "run", "here", "--json").stdout)["runs"]
    assert [run["settings"] for run in compared] == [{"steps": 6}, {"steps": 3}]
    assert compared[0]["curves"]["validation"][-1] == [3, pytest.approx(only_on_hub.val_bits_per_byte, abs=1e-3)]
    assert {name for repo, name, _ in hub.served if repo == REPO} == {"manifest.json", "run.json", "results.json"}
    assert not (home / "run").exists()


def test_the_run_last_trained_comes_first_whatever_happened_since(mirrored, hub, home):
    trained("later", steps=2, hub="owner/later")
    Run("run").fork("fork")
    trained("untrained", steps=2, until=0)
    trained(until=3, sample_every=7)  # pushes a new record of the same step
    assert names()[:2] == ["later", "run"]
    shutil.rmtree(home)
    assert names() == ["later", "run"]
    Run.open("run")
    assert names() == ["later", "run"]


def test_an_outage_or_a_damaged_run_hides_no_other(mirrored, hub):
    hub.add("owner/broken", hub.model(REPO).files | {"run.json": b"{}"})
    (trained("future", steps=1, until=0).folder / "manifest.json").write_text('{"format": 99}')
    assert {run.run: run.state for run in api.list_runs().runs} == {
        "run": "paused",
        "broken": "failed",
        "future": "failed",
    }
    hub.faults.append(Fault("/api/", 503, times=100))
    assert "HTTP 503" in api.list_runs().hub_problem
    result = nanogpt("list")
    assert "3 of 6" in result.stdout
    assert "HTTP 503" in result.stderr


def test_a_run_on_the_hub_gets_a_number_if_another_has_its_name(only_on_hub):
    here = trained(steps=1, until=0)
    assert Run.open(REPO).name == "run-2"
    assert (latest().record.id, latest("run-2").record.id) == (here.record.id, only_on_hub.id)


def test_a_run_on_the_hub_is_resumed_sampled_and_fine_tuned_by_name(only_on_hub, home):
    assert Run("run").generate("The", max_tokens=1).startswith("The")
    pulled = weights()
    shutil.rmtree(home / "run")
    trained("tuned", init_from="run", data="sample", context=32, batch_size=4, steps=1, until=0)
    assert weights("tuned") == pulled
    shutil.rmtree(home / "run")
    assert Run("run").train(progress=False).hub_step == 6


def test_a_comparison_ranks_only_runs_that_validate_on_the_same_text(tmp_path):
    (tmp_path / "other.txt").write_text(sample_text()[:20_000])
    trained("short", steps=1)
    trained("long", steps=12, vocab_size=600)
    trained("other", steps=1, data=str(tmp_path / "other.txt"))
    for names, expected in [(["short", "long"], (True, "long")), (["short", "other"], (False, None))]:
        compared = api.compare(names)
        assert (compared.same_validation, compared.best) == expected
        assert compared.verdict() in nanogpt("compare", *names).stdout
    with pytest.raises(UserError, match=r"lung.*long, other, short"):
        api.compare(["short", "lung"])


def test_a_fork_goes_on_as_its_parent_would_have_after_the_parent_is_deleted(tmp_path):
    (tmp_path / "notes.txt").write_text(sample_text()[:20_000])
    trained(steps=6, until=3, data=str(tmp_path / "notes.txt"))
    assert "at step 3" in nanogpt("fork", "run", "fork").stderr
    trained()
    expected = weights(), [row["loss"] for row in rows()]
    nanogpt("delete", "run", "--yes")
    trained("fork")
    assert (weights("fork"), [row["loss"] for row in rows("fork")]) == expected


def test_a_fork_never_pushes_to_its_parents_repo(only_on_hub, hub):
    head = hub.model(REPO).head
    Run("run").fork("fork")
    assert trained("fork").record.step == 6
    assert REPO in train("fork", hub=REPO)[0].error.problem
    assert hub.model(REPO).head == head


def test_a_fork_takes_along_the_finished_models_that_only_the_hub_has(mirrored, hub, home, tmp_path):
    finished = (trained().folder / "model.safetensors").read_bytes()
    Run("run").train(more=2, progress=False)
    shutil.rmtree(home / "run")
    fork = Run("run").fork("fork")
    nanogpt("delete", "run", "--with-hub", "--yes")
    assert (fork.export(tmp_path / "out", stage=6) / "model.safetensors").read_bytes() == finished


@pytest.mark.parametrize(
    ("fatal", "call", "left"),
    [
        ("nanogpt.store.checkpoint.amend", "fork('fork')", ["fork", "run"]),
        ("shutil.rmtree", "deletion().carry_out()", []),
    ],
)
def test_a_fork_or_a_deletion_that_is_killed_leaves_nothing_behind(home, fatal, call, left):
    trained(steps=1, until=0)
    killer = (
        f"import os, nanogpt.runner.manage, shutil; {fatal} = lambda *_, **__: os._exit(9); nanogpt.Run('run').{call}"
    )
    assert subprocess.run([sys.executable, "-c", killer]).returncode == 9
    assert names() == left[1:]
    if left:
        Run("run").fork("fork")
    assert sorted(path.name for path in home.iterdir()) == left


def test_a_fork_overwrites_nothing(only_on_hub, home):
    trained("here", steps=1, until=0)
    (home / "notes").mkdir()
    (home / "notes" / "metrics.jsonl").write_text("mine")
    for name in ("here", "run", "notes", "../x"):
        with pytest.raises(UserError, match=name):
            Run("here").fork(name)
    with pytest.raises(UserError, match="absent"):
        Run("absent").fork("new")
    assert sorted(path.name for path in home.iterdir()) == ["here", "notes"]


def test_deleting_asks_first_and_leaves_the_repo(mirrored, hub, home):
    for answer in ("", "\n", "n\n"):
        with pytest.raises(UserError):
            nanogpt("delete", "run", answer=answer)
        assert latest()
    assert REPO in nanogpt("delete", "run", answer="y\n").stderr
    assert not list(home.iterdir())
    with pytest.raises(UserError, match="--with-hub"):
        nanogpt("delete", "run", "--yes")
    nanogpt("delete", "run", "--with-hub", "--yes")
    assert not [name for _, name in hub.repos if name.startswith("owner/")]


def test_a_run_that_is_training_is_not_deleted():
    trained(steps=1, until=0)
    agreed = Run("run").deletion()
    with lock.hold(Run("run").files, "a notebook"):
        for delete in (Run("run").deletion, agreed.carry_out):
            with pytest.raises(UserError, match="a notebook"):
                delete()
    assert latest()


def test_only_the_runs_own_repo_is_deleted_and_a_refusal_loses_nothing(mirrored, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    with pytest.raises(UserError) as refused:
        nanogpt("delete", "run", "--with-hub", "--yes")
    assert refused.value.problem.remedy.names == ["token"]
    monkeypatch.setenv("HF_TOKEN", OWNER_TOKEN)
    trained("other", steps=1, until=0, hub="owner/other")
    hub.add(REPO, hub.model("owner/other").files)
    with pytest.raises(UserError, match=REPO):
        nanogpt("delete", "run", "--with-hub", "--yes")
    assert latest() and ("model", REPO) in hub.repos


def test_deleting_follows_no_link_and_takes_no_folder_that_is_not_a_run(home, tmp_path):
    trained(steps=1, until=0)
    (home / "run").rename(tmp_path / "elsewhere")
    (home / "run").symlink_to(tmp_path / "elsewhere")
    (home / "notes").mkdir()
    assert str(tmp_path / "elsewhere") in nanogpt("delete", "run", answer="y\n").stderr
    with pytest.raises(UserError, match="notes"):
        nanogpt("delete", "notes", "--yes")
    assert list(home.iterdir()) == [home / "notes"]
    assert list(tmp_path.glob("elsewhere/checkpoint-*/model.safetensors"))
