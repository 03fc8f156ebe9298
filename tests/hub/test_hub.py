import json
import shutil
import xml.etree.ElementTree as ElementTree

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from nanogpt.backends.local import Backend, run_job
from nanogpt.errors import Unreachable
from nanogpt.hub import mirror, repos
from nanogpt.hub.choice import Diverged
from nanogpt.hub.remote import hub_runs
from nanogpt.store.live import SavePoint
from nanogpt.store.run import RunFolder
from nanogpt.store.status import status
from tests.loopback.hub import READ_TOKEN, Fault
from tests.runs import add_fineweb, documents, latest, rows, train, trained, wait_until, weights

pytestmark = pytest.mark.usefixtures("token")
REPO, COMMIT = "owner/run", "POST .*/commit/"
NO_CHUNKS = Backend(lambda request: pytest.fail("GPU time was spent"))


def hub_step(hub):
    return json.loads(hub.model(REPO).files["run.json"])["step"]


def test_a_wiped_disk_goes_on_from_the_hub(hub, home):
    trained("expected", steps=9)
    trained(steps=9, until=4, hub=REPO)
    assert hub.model(REPO).private and hub_step(hub) == status(RunFolder.named("run")).hub_step == 4
    shutil.rmtree(home / "run")
    trained(hub=REPO, is_new=False)
    assert weights() == weights("expected") and [row["step"] for row in rows()] == list(range(1, 10))


def test_a_disk_that_is_behind_is_brought_up(hub, home):
    trained(steps=9, until=2, hub=REPO)
    shutil.copytree(home / "run", home / "old")
    trained(until=6)
    assert trained("old", until=6, backend=NO_CHUNKS).record.step == 6 and weights("old") == weights()


@pytest.mark.parametrize("keep", ["local", "hub"])
def test_diverged_copies_are_never_overwritten_until_the_user_chooses(hub, home, keep):
    trained(steps=20, until=2, hub=REPO)
    shutil.copytree(home / "run", home / "other")
    hub.faults.append(Fault(COMMIT, 500, times=100))
    mine = trained(until=8)
    hub.faults.clear()
    theirs = trained("other", until=5)
    head = hub.model(REPO).head
    ending, _ = train(backend=NO_CHUNKS)
    assert isinstance(ending.error, Diverged) and ending.error.problem.remedy.names == ["keep_local", "keep_hub"]
    assert (hub.model(REPO).head, latest()) == (head, mine)

    kept = trained(keep=keep, until=0)
    assert kept.record.step == hub_step(hub) == len(rows()) == (mine if keep == "local" else theirs).record.step
    assert len(list(home.glob("run/set-aside/*/model.safetensors"))) == 1


def test_a_commit_that_comes_in_between_is_not_overwritten(hub):
    trained(steps=9, until=2, hub=REPO)
    repo = hub.model(REPO)

    def intrude(call):
        if call.path.startswith(f"/api/models/{REPO}/commit/") and "run.json" in repo.files:
            repo.commit({"theirs.txt": b"someone else's"})

    hub.on_call = intrude
    ending, _ = train()
    assert ending.save_point.push_problem and list(repo.files) == ["theirs.txt"]


@pytest.mark.parametrize("status_code", [429, 500, 504, 0])
def test_an_outage_does_not_stop_training_and_the_hub_catches_up(hub, monkeypatch, status_code):
    monkeypatch.setattr(mirror, "PUSH_INTERVAL", 0)
    trained(steps=9, until=3, hub=REPO)
    hub.faults.append(Fault("/api/", status_code, times=10**6))

    def call(request):
        if latest().record.step == 6:
            assert status(RunFolder.named("run")).hub_step == 3
            hub.faults.clear()
            wait_until(lambda: hub_step(hub) == 6)
        return run_job(request)

    ending, notices = train(per_request=3, backend=Backend(call))
    assert REPO in notices and ending.state == "finished" and hub_step(hub) == 9


def test_a_commit_that_landed_though_it_timed_out_is_recognised(hub):
    hub.faults.append(Fault(COMMIT, 504, lands=True))
    ending, _ = train(steps=9, until=0, hub=REPO)
    assert ending.save_point == SavePoint(step=0, repo=REPO) and len(hub.model(REPO).commits) == 2


@pytest.mark.parametrize("status_code", [429, 500, 0])
def test_an_unreachable_hub_is_not_taken_for_an_empty_one(hub, home, status_code):
    hub.faults.append(Fault("/api/", status_code, times=100))
    ending, _ = train(steps=9, hub=REPO, backend=NO_CHUNKS)
    assert isinstance(ending.error, Unreachable) and not (home / "run").exists()


def test_a_repo_that_holds_something_else_is_refused(hub):
    for files in ({"model.safetensors": b"precious"}, {"README.md": b"# My notes"}):
        head = hub.add(REPO, files).head
        assert min(files) in train(hub=REPO, backend=NO_CHUNKS)[0].error.problem and hub.model(REPO).head == head
    hub.add(REPO, {"README.md": b"---\nlicense: mit\n---\n"})
    trained(steps=1, hub=REPO)
    trained("other", steps=2, until=0)
    head = hub.model(REPO).head
    assert REPO in train("other", hub=REPO, backend=NO_CHUNKS)[0].error.problem and hub.model(REPO).head == head


@pytest.mark.parametrize("exists", [True, False])
def test_a_read_only_token_is_reported_before_any_gpu_time(hub, monkeypatch, exists):
    if exists:
        trained(steps=9, until=1, hub=REPO)
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    assert train(hub=REPO, backend=NO_CHUNKS)[0].error.problem.remedy.names == ["token"]


@pytest.mark.parametrize("is_ours", [True, False])
def test_history_is_squashed_only_in_a_repo_that_the_run_created(hub, home, monkeypatch, is_ours):
    monkeypatch.setattr(repos, "MAX_COMMITS", 3)
    if not is_ours:
        hub.add(REPO, {})
    trained(steps=9, until=1, hub=REPO)
    for step in range(2, 7):
        shutil.rmtree(home / "run")
        trained(hub=REPO, until=step, is_new=False)
    assert hub_step(hub) == 6 and (len(hub.model(REPO).commits) <= 3) == is_ours


def test_many_chunks_make_few_commits(hub):
    trained(steps=12, per_request=1, hub=REPO)
    assert len(hub.model(REPO).commits) <= 3 and hub_step(hub) == 12


def test_the_model_card_is_true_and_keeps_text_as_text(hub, token):
    add_fineweb(hub, documents(200))
    hostile = "````\n<script>alert(1)</script>\n# Owned"
    record = trained(
        steps=4, hub=REPO, data="HuggingFaceFW/fineweb-edu:sample-10BT", sample_prompt=hostile, share_data=True
    ).record
    files = hub.model(REPO).files
    card = ModelCard(files["README.md"].decode())
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", "text-generation")
    assert card.data.datasets == ["HuggingFaceFW/fineweb-edu"] and list(hub_runs()) == [REPO]
    html = MarkdownIt().render(card.text)
    assert "<script>" not in html and "<h1>Owned" not in html and "&lt;script&gt;" in html
    assert all(text in html for text in ("odc-by", f"{record.val_bits_per_byte:.3f}", "--hub owner/run"))
    assert "transformers 5" in html
    assert len(ElementTree.fromstring(files["loss.svg"]).findall(".//{*}polyline")[0].get("points").split()) == 4
    assert not any(token.encode() in content for content in files.values())
