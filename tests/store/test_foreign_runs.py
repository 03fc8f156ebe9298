"""A run from elsewhere is data."""

import json
import os
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanogpt import Run
from nanogpt.data.source import digest
from nanogpt.errors import UserError
from nanogpt.export.chart import line_chart
from nanogpt.store import checkpoint, metrics
from nanogpt.store.run import RunFolder
from tests.runs import documents, latest, parquet, train, trained, weights

REPO = "owner/run"


@pytest.fixture
def diary(tmp_path):
    """Parquet is read in place, so the run has no copy of it."""
    (tmp_path / "diary.parquet").write_bytes(parquet(documents(300)))
    return str(tmp_path / "diary.parquet")


def rewrite_source(**changes):
    folder = latest().folder
    record, manifest = (json.loads((folder / name).read_text()) for name in ("run.json", "manifest.json"))
    record["data"]["train"] |= changes
    (folder / "run.json").write_text(json.dumps(record))
    manifest["files"]["run.json"] = digest(folder / "run.json")
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_pulled_run_reads_local_files_only_once_they_are_named(token, home, diary):
    trained("expected", steps=4, data=diary)
    trained(steps=4, until=1, data=diary, hub=REPO)
    shutil.rmtree(home / "run")
    assert train(hub=REPO, is_new=False)[0].error.problem.remedy.names == ["data"]
    trained(data=diary, until=2)
    trained()
    assert weights() == weights("expected")


def test_a_copied_folder_does_not_inherit_the_permission(home, diary):
    trained(steps=4, until=1, data=diary)
    shutil.copytree(home / "run", home / "copy")
    assert train("copy")[0].error.problem.remedy.names == ["data"]


def test_naming_one_file_does_not_open_another(tmp_path, diary):
    file = trained(steps=4, until=0, data=diary).record.data.train.files[0]
    other = shutil.copy2(diary, tmp_path / "other.parquet")
    rewrite_source(files=[file.model_dump() | {"path": str(other)}])
    assert train(data=diary)[0].error.problem.remedy.names == ["data"]


@pytest.mark.parametrize("is_as_recorded", [True, False])
def test_a_run_with_no_note_goes_on_unasked_only_with_the_very_files_that_it_pinned(diary, is_as_recorded):
    trained(steps=2, until=1, data=diary)
    RunFolder.named("run").live.named_data.path.unlink()
    if not is_as_recorded:
        os.utime(diary, (1, 1))
    assert train()[0].state == ("finished" if is_as_recorded else "failed")


@pytest.mark.parametrize("repo", ["{cwd}/my/notes", "../notes", "my/notes", "text"])
def test_a_local_folder_is_never_read_as_a_hub_dataset(tmp_path, home, monkeypatch, repo):
    (tmp_path / "my" / "notes").mkdir(parents=True)
    (tmp_path / "my" / "notes" / "train.txt").write_text("private words " * 2000)
    monkeypatch.chdir(tmp_path)
    trained(steps=2, until=0)
    split = {"repo": repo.format(cwd=tmp_path), "config": "default", "split": "train", "revision": "a" * 40}
    rewrite_source(hub=split, kept=False, files=[{"path": "train.txt", "size": 1}])
    (home / "run" / "data" / "train.parquet").unlink()
    assert isinstance(train()[0].error, UserError)
    assert not (home / "run" / "data" / "train.parquet").exists()


@pytest.mark.parametrize("name", ["metrics.jsonl", "log.txt", ".lock", ".stop", "data", "data/train.parquet"])
@pytest.mark.parametrize("exists", [True, False])
def test_a_link_in_a_run_is_refused_and_its_target_left_alone(tmp_path, name, exists):
    run, target = Run("run"), tmp_path / "precious"
    (run.path / name).parent.mkdir(parents=True)
    (run.path / name).symlink_to(target)
    if exists:
        target.write_text("precious")
    for action in (train, run.status, checkpoint.snapshot(run.files).__enter__):
        with pytest.raises(UserError, match=re.escape(str(run.path / name))):
            action()
    assert target.read_text() == "precious" if exists else not target.exists()


_VALUES = st.none() | st.integers() | st.floats() | st.just(10**400) | st.just("\ud800") | st.just("a") | st.just([])


@given(st.lists(st.dictionaries(st.sampled_from(["step", "loss", "val_loss", "sample"]), _VALUES), max_size=20))
def test_no_metrics_row_breaks_the_chart(tmp_path, rows):
    path = tmp_path / "metrics.jsonl"
    path.unlink(missing_ok=True)
    metrics.append(path, [{"step": 1, "loss": 2.0}, *({"step": 2} | row for row in rows)])
    history = metrics.History(path).refresh()
    assert b"step 1: 2.000" in (line_chart("Loss", history.curves) + "".join(t for _, t in history.samples)).encode()


def test_a_live_status_out_of_range_counts_as_absent(tmp_path):
    activity = RunFolder(tmp_path).live.activity
    activity.path.write_text('{"state": "paused", "message": "", "start_seconds": NaN}')
    assert activity.read() is None
