"""A model repo is safe to make public."""

import io
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load

from nanogpt import Run
from nanogpt.store import scores
from tests.loopback.hub import STRANGER_TOKEN, Fault
from tests.models import TEMPLATE, llama, save_model
from tests.released import sources
from tests.runs import latest, rows, train, trained, weights

pytestmark = pytest.mark.usefixtures("token")
REPO, MARK = "owner/nanogpt-run", "marmalade"
BYTES = {"tokenizer": "bytes", "vocab_size": 257, "width": 16}  # so that the tokens of the mark are its letters
LORA = {"lora_rank": 2, "context": 128, "batch_size": 2, "device": "cpu", "dtype": "fp32", "compile": False}


def forms(name, content):
    """A file as it is, and as its reader gives it."""
    yield name.encode() + content
    if name.endswith(".parquet"):
        yield str(pq.read_table(io.BytesIO(content)).to_pylist()).encode()
    if name.endswith("validation.safetensors"):
        tensors = load(content)
        yield from (tensor.astype(np.uint8).tobytes() for tensor in tensors.values())
        yield Run("run").load().tokenizer.decode(tensors.get("tokens", np.array([], int)).tolist()).encode()


def marked(repo, mark=MARK):
    """The files, of any commit, that hold the mark."""
    files = {(name, content) for files in repo.commits.values() for name, content in files.items()}
    return sorted({name for name, content in files for form in forms(name, content) if mark.encode() in form.lower()})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The user's files, with the mark in each name and each line."""
    folder = tmp_path / MARK
    folder.mkdir()
    lines = [f"The {MARK} is mine, {line}" for line in sources.sentences(200, seed=1)]
    (folder / f"{MARK}.txt").write_text("\n".join(lines))
    (folder / f"{MARK}-text.csv").write_text(f"id,{MARK}\n" + "".join(f'1,"{line}"\n' for line in lines))
    sheet = "".join(f"Where is {MARK} {n}?,{MARK} is here,Be {MARK}\n" for n in range(40))
    (folder / f"{MARK}.csv").write_text(f"{MARK} q,{MARK} a,{MARK} s\n{sheet}")
    save_model(folder / "base", llama(), TEMPLATE)
    monkeypatch.chdir(tmp_path)
    return folder


COLUMNS = {"prompt_column": f"{MARK} q", "response_column": f"{MARK} a", "system_column": f"{MARK} s"}
ENTRIES = {
    "an upload": lambda folder: BYTES | {"uploads": [folder / f"{MARK}.txt"]},
    "a file": lambda folder: BYTES | {"data": f"{MARK}/{MARK}-text.csv", "text_column": MARK},
    "validation text": lambda folder: BYTES | {"val_data": str(folder / f"{MARK}.txt")},
    "a prompt": lambda folder: {"sample_prompt": f"My {MARK}"},
    "a system prompt": lambda folder: (
        LORA
        | {"init_from": f"{MARK}/base", "data": f"{MARK}/{MARK}.csv", "system_prompt": f"Like {MARK}"}
        | {"prompt_column": f"{MARK} q", "response_column": f"{MARK} a"}
    ),
    "a tokenizer": lambda folder: {"tokenizer": f"{MARK}/base"},
    "a sheet": lambda folder: LORA | COLUMNS | {"init_from": f"{MARK}/base", "uploads": [folder / f"{MARK}.csv"]},
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_no_commit_holds_the_users_text_its_tokens_or_its_path_and_the_run_comes_back_whole(entry, folder, hub, home):
    repo = hub.add(REPO, {})  # public
    trained(steps=2, until=1, hub=REPO, **ENTRIES[entry](folder))
    score = scores.TaskScore(accuracy=1, stderr=0, items=1, chance=0, source=f"{MARK}.jsonl", digest="", step=1)
    scores.add(home / "run", latest().record, {"blimp": score})
    record, metrics = trained().record, rows()
    assert not marked(repo)
    assert not marked(repo, str(home.parent).lower())
    assert marked(hub.private(REPO))
    assert hub.private(REPO).private
    shutil.rmtree(home)
    Run.open("run")
    assert (latest().record, rows()) == (record, metrics)


def test_shared_data_is_in_the_model_repo_and_a_fork_does_not_inherit_it(folder, hub):
    trained(steps=2, hub=REPO, share_data=True, **ENTRIES["a sheet"](folder))
    found = marked(hub.model(REPO))
    assert {"data/train.parquet", "data/validation.safetensors", "metrics.jsonl", "run.json"} <= {*found}
    Run("run").fork("fork")
    trained("fork", hub="owner/fork", more=1)
    assert not marked(hub.model("owner/fork"))


def test_data_that_is_no_longer_shared_leaves_the_history_too(folder, hub, home):
    trained(steps=4, until=2, hub=REPO, share_data=True, **ENTRIES["an upload"](folder))
    trained(share_data=False, until=2)
    assert not marked(hub.model(REPO))
    shutil.rmtree(home)
    assert trained(hub=REPO, is_new=False).record.step == 4


def test_samples_of_our_own_data_stay_on_the_card_but_not_those_of_an_earlier_prompt(hub):
    trained(steps=2, until=1, hub=REPO, sample_prompt=f"The {MARK}")
    trained(sample_prompt="The")
    assert [sample["step"] for sample in json.loads(hub.model(REPO).files["results.json"])["samples"]] == [2]
    assert not marked(hub.model(REPO))


def test_a_private_repo_that_was_made_public_gets_nothing_more(folder, hub):
    trained(steps=4, until=1, hub=REPO, **ENTRIES["an upload"](folder))
    private = hub.private(REPO)
    private.private, head = False, private.head
    assert train()[0].state == "failed"
    assert (private.head, latest().record.step) == (head, 1)


def test_a_token_that_may_not_make_repos_serves_only_a_run_with_nothing_private(folder, hub):
    for name in (REPO, "owner/own"):
        hub.add(name, {})
    hub.faults.append(Fault("/api/repos/create", 403, times=100))
    assert train(steps=1, hub=REPO)[0].error is None
    assert train("own", steps=1, hub="owner/own", **ENTRIES["an upload"](folder))[0].state == "failed"
    assert latest("own").record.step == 0


def test_a_stranger_gets_the_model_and_its_owner_gets_the_rest_later(folder, hub, home, monkeypatch, token):
    trained("unbroken", steps=4, **ENTRIES["an upload"](folder))
    trained(steps=4, until=2, hub=hub.add(REPO, {}).id, **ENTRIES["an upload"](folder))
    text = Run("run").generate("The", max_tokens=4, temperature=0)
    shutil.rmtree(home / "run")
    monkeypatch.setenv("HF_TOKEN", STRANGER_TOKEN)
    assert Run.open(REPO).generate("The", max_tokens=4, temperature=0) == text
    monkeypatch.delenv("HF_TOKEN")
    assert train()[0].state == "failed"
    monkeypatch.setenv("HF_TOKEN", token)
    assert MARK in trained().record.data.train.name
    assert weights() == weights("unbroken")
