"""What a push does about a repo that others have changed, or that does not answer."""

import os
import shutil
import sys
import threading
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import ModelCard

from nanogpt import Run
from nanogpt.cli.main import main
from nanogpt.errors import Unreachable, UserError
from nanogpt.io import hub_client
from nanogpt.store.live import SavePoint
from tests.loopback.hub import Fault
from tests.runs import PATIENCE, train, trained

pytestmark = pytest.mark.usefixtures("token")
REPO = "owner/run"


@pytest.mark.parametrize("call", ["model_info", "dataset_info", "list_repo_commits"])
def test_a_hub_that_hangs_is_given_up(hub, monkeypatch, call):
    monkeypatch.setattr(hub_client, "TIMEOUT", httpx2.Timeout(0.1))
    released = threading.Event()
    hub.on_call = lambda _: released.wait(PATIENCE)
    with pytest.raises(Unreachable, match="Timeout"), hub_client.hub_errors(REPO):
        getattr(hub_client.hub(), call)(REPO)
    released.set()


def test_a_last_push_that_fails_is_raised(hub):
    trained(steps=2, until=0, hub=REPO)
    hub.faults.append(Fault("POST .*/commit/", 500, times=100))
    with pytest.raises(UserError, match=REPO):
        Run("run").train(progress=False)
    saved = Run("run").files.live.activity.read().save_point
    assert (saved.step, saved.repo) == (2, REPO) and "HTTP 500" in saved.push_problem


def test_a_last_push_that_fails_makes_train_exit_with_1(hub, monkeypatch, capsys):
    trained(steps=2, until=0, hub=REPO)
    hub.faults.append(Fault("POST .*/commit/", 500, times=100))
    monkeypatch.setattr(sys, "argv", ["nanogpt", "train", "run"])
    monkeypatch.setattr(os, "_exit", sys.exit)
    monkeypatch.setattr("nanogpt.cli.main.hide_library_warnings", lambda: None)  # it would outlast this test
    with pytest.raises(SystemExit, match=r"^1$"):
        main()
    assert "HTTP 500" in capsys.readouterr().err


def test_each_file_that_is_deleted_or_changed_is_put_back(hub):
    trained(steps=2, hub=REPO)
    repo = hub.model(REPO)
    whole = repo.files
    for name in ("model.safetensors", "run.json", "manifest.json", "metrics.jsonl", "data/train.parquet"):
        for damaged in ({key: whole[key] for key in whole.keys() - {name}}, whole | {name: whole[name][::-1]}):
            repo.commit(damaged)
            assert train()[0].save_point == SavePoint(step=2, repo=REPO)
            assert repo.files == whole, name
    head = repo.head
    trained()
    assert repo.head == head


def test_a_damaged_local_file_never_replaces_a_sound_one(hub, home):
    trained(steps=2, hub=REPO)
    head = hub.model(REPO).head
    (home / "run" / "data" / "train.parquet").write_bytes(b"rot")
    (home / "run" / "metrics.jsonl").unlink()
    trained()
    assert hub.model(REPO).head == head


def test_a_damaged_repo_that_is_ahead_is_replaced_only_on_request(hub, home):
    trained(steps=9, until=1, hub=REPO)
    shutil.copytree(home / "run", home / "old")
    trained(until=3)
    repo = hub.model(REPO)
    repo.commit({name: data for name, data in repo.files.items() if name != "run.json"})
    assert train("old")[0].error.problem.remedy.names == ["keep_local"]
    kept = trained("old", keep="local", until=1)
    assert repo.files["run.json"] == (kept.folder / "run.json").read_bytes()


def edited(card):
    card = card.replace("library_name:", "license: mit  # mine\nlibrary_name:")
    return card.replace("## Load it", "My own words.\n\n## Load it").replace("truthful or safe", "nice") + "\nThanks.\n"


def test_the_owners_edits_to_the_card_survive_and_the_rest_is_brought_up_to_date(hub):
    trained(steps=9, until=0, hub=REPO)
    repo = hub.model(REPO)
    repo.commit(repo.files | {"README.md": edited(repo.files["README.md"].decode()).replace("\n", "\r\n").encode()})
    trained(until=2)
    trained(until=9, per_request=1)
    merged = repo.files["README.md"].decode()
    repo.commit({name: data for name, data in repo.files.items() if name != "README.md"})
    trained()
    assert merged == edited(repo.files["README.md"].decode())


def test_a_licence_chosen_on_the_hubs_website_stays(hub):
    repo = hub.add(REPO, {"README.md": b"---\nlicense: mit\n---\n"})
    trained(steps=1, hub=REPO)
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.license, card.data.library_name) == ("mit", "transformers")


def test_a_released_card_keeps_its_edits_and_gets_new_figures(hub, home):
    released = Path(__file__).parents[1] / "released"
    folder = shutil.copytree(released / "converted-csv", home / "run") / "checkpoint-00000001"
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    card = edited((Path(__file__).parent / "released_card.md").read_text())
    repo = hub.add(REPO, files | {"README.md": card.encode()}, private=True)
    trained(hub=REPO, until=9)
    text = repo.files["README.md"].decode()
    for words in ("license: mit  # mine", "My own words.", "Thanks.", "| Steps | 9 of", '"hub": "owner/run"'):
        assert text.count(words) == 1, words
