"""What commit 4da432a saved, on disk and on the Hub. format_2/write.py describes the archives."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from nanogpt import Run, UserError, api
from nanogpt.hub import repos
from tests.hub.test_privacy import marked
from tests.hub.test_whole import wipe
from tests.loopback.hub import Repo
from tests.runs import rows, train, trained

pytestmark = pytest.mark.usefixtures("token")
REPO = "owner/nanogpt-run"
ON_THE_HUB = ["lora_on_an_upload", "lora_on_a_runs_repo", "ngram", "stages", "open_ended"]
PLACES = {  # local files are named again after a move
    "lora_on_a_folder": {"data": "pantry.csv"},
    "stages": {"val_data": "diary.txt"},
    "open_ended": {"data": "diary.txt"},
}


@pytest.fixture
def released(hub, tmp_path):
    """Puts an archive on the disk and the Hub. Returns what is expected, and the settings that name its files."""

    def unpack(name):
        with tarfile.open(Path(__file__).parent / "format_2" / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        expected = json.loads((tmp_path / "expected.json").read_text())
        for folder in tmp_path.glob("hub/*/*/*"):
            repo_id = f"{folder.parent.name}/{folder.name}"
            repo = hub.repos[folder.parent.parent.name, repo_id] = Repo(repo_id, repo_id in expected["private"])
            for commit in sorted(folder.iterdir()):
                files = (path for path in commit.rglob("*") if path.is_file())
                repo.commits[commit.name.split("-")[1]] = {str(f.relative_to(commit)): f.read_bytes() for f in files}
        return expected, {key: str(tmp_path / "files" / file) for key, file in PLACES.get(name, {}).items()}

    return unpack


@pytest.fixture
def token_crcs(watch_tokens):
    return watch_tokens(lambda batch: batch.inputs)


def goes_on(expected, token_crcs, **given):
    assert Run("run").generate("The", max_tokens=8, temperature=0) == expected["text"]
    trained(until=12, **given)
    assert token_crcs == expected["token_crcs"]
    assert [row["lr"] for row in rows()[5:]] == expected["rates"]
    assert [row["loss"] for row in rows()[5:]] == pytest.approx(expected["losses"], abs=2e-4)


@pytest.mark.parametrize("name", [*ON_THE_HUB, "lora_on_a_folder"])
def test_a_released_run_migrates_from_its_disk_and_then_goes_on_from_the_hub(name, released, home, token_crcs):
    expected, places = released(name)
    trained(until=0, **places)
    wipe(home)
    goes_on(expected, token_crcs, **places)


@pytest.mark.parametrize("name", ON_THE_HUB)
def test_a_released_repo_goes_on_and_no_longer_holds_the_users_text(name, released, hub, home, token_crcs):
    expected, places = released(name)
    repo = hub.model(REPO)
    wipe(home)
    assert next(run for run in api.list_runs().runs if run.run == "run").warning
    assert bool(marked(repo)) == (name != "ngram")
    goes_on(expected, token_crcs, **places)
    assert bool(marked(repo)) == bool(Run("run").files.live.hub.read().exposure) == (name == "stages")


def test_the_owner_is_told_of_a_history_that_we_may_not_rewrite_until_it_is_gone(released, hub, home, tmp_path):
    released("stages")
    repo = hub.model(REPO)
    assert "validation text" in train(until=0)[1]
    assert "data/validation.safetensors" not in repo.files
    wipe(home)
    assert "validation text" in train(hub=REPO, is_new=False, until=0, val_data=str(tmp_path / "files/diary.txt"))[1]
    repo.commit(repo.files | {repos.SQUASH_MARK: b""})
    assert "validation text" not in train(until=0)[1]
    assert not marked(repo)
    assert Run("run").export(tmp_path / "out", stage=2).exists()


@pytest.mark.parametrize("child_is_on_disk", [True, False])
def test_a_repo_is_neither_squashed_nor_deleted_while_a_released_run_pins_it(released, hub, home, child_is_on_disk):
    expected, _ = released("lora_on_a_runs_repo")
    parent = hub.model("owner/nanogpt-parent")
    commits = set(parent.commits)
    if not child_is_on_disk:
        shutil.rmtree(home / "run")
    trained("parent")
    assert commits < set(parent.commits)
    with pytest.raises(UserError, match="only copy of the base"):
        Run("parent").deletion(with_hub=True)
    Run("run").train(until_step=0, progress=False)
    trained("parent")
    assert not commits & set(parent.commits)
    wipe(home)
    assert Run("run").generate("The", max_tokens=8, temperature=0) == expected["text"]
