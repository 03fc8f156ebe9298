import os

import pytest

from nanogpt.backends.zerogpu.deploy import Deployment
from nanogpt.io.hub_client import hub as hub_api
from tests.loopback.fork_server import FRESH
from tests.loopback.hub import LOGIN_TOKEN
from tests.runs import ROOT, cli

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("token")]
SPACE_PYTHON = os.environ.get("TEST_SPACE_PYTHON")  # an environment built as the platform builds one


def test_a_dry_run_shows_everything_and_changes_nothing(hub, token):
    result = cli("deploy", "owner/gpt", "--dry-run", "--preset=tiny")
    assert all(words in result.stdout for words in ("zero-a10g", "app.py", "NANOGPT_PRESET=tiny", "owner/nanogpt-gpt"))
    assert not [line for line in hub.calls if line.startswith("POST")] and token not in result.stdout


def test_what_is_deployed_starts_and_trains(hub, launch, simulated_clock, token, tmp_path):
    from tests.loopback.scheduler import Scheduler
    from tests.loopback.space import HOSTED

    assert "--store-token" in cli("deploy", "owner/gpt", "--preset=tiny", "--data=sample", "--steps=3").stderr
    repo = hub.repos["space", "owner/gpt"]
    assert not repo.secrets and repo.hardware == "zero-a10g" and hub.model("owner/nanogpt-gpt").private
    repo.commit(repo.files | {"nanogpt/old.py": b"", "notes.txt": b""})
    cli("deploy", "owner/gpt", "--store-token")
    assert repo.secrets == {"HF_TOKEN": token} and "nanogpt/old.py" not in repo.files and "notes.txt" in repo.files
    assert repo.card["hf_oauth"] and repo.files["requirements.txt"] == (ROOT / "requirements.txt").read_bytes()

    for name, content in repo.files.items():
        (tmp_path / "space" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "space" / name).write_bytes(content)
    space = launch(
        Scheduler(clock=simulated_clock),
        app=tmp_path / "space" / "app.py",
        python=SPACE_PYTHON,
        **HOSTED | {"SPACE_ID": "owner/gpt"},
        **repo.variables | FRESH,
    )
    status = space.client(token).predict(10, api_name="/train")
    assert (status["state"], status["hub_repo"], status["hub_step"]) == ("finished", "owner/nanogpt-gpt", 3)


def test_a_token_that_expires_deploys_but_is_never_stored(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", LOGIN_TOKEN)
    assert "settings/tokens" in cli("deploy", "owner/gpt", "--store-token", ok=False).stderr
    assert ("space", "owner/gpt") not in hub.repos
    assert "settings/tokens" in cli("deploy", "owner/gpt").stderr
    assert "app.py" in hub.repos["space", "owner/gpt"].files
    assert not hub.repos["space", "owner/gpt"].secrets


def test_deploying_keeps_a_spaces_own_trainers_and_repo_and_removes_those_of_a_duplicate(hub, monkeypatch):
    def deploy(space, **variables):
        Deployment.plan(space, variables, is_private=False).apply(store_token=False)
        return hub.repos["space", space].variables

    def delete(_, space, key):  # the loopback Hub lacks this route
        del hub.repos["space", space].variables[key]

    monkeypatch.setattr(type(hub_api()), "delete_space_variable", delete)
    original = dict(deploy("owner/gpt", NANOGPT_TRAINERS="ann", NANOGPT_HUB_REPO="owner/model"))
    assert deploy("owner/gpt") == original
    assert original["NANOGPT_SPACE"] == "owner/gpt"
    hub.add("owner/copy", hub.repos["space", "owner/gpt"].files, "space")
    hub.repos["space", "owner/copy"].variables.update(original)
    assert deploy("owner/copy") == {"NANOGPT_SPACE": "owner/copy", "NANOGPT_RUN": "copy"}


def test_refusals_leave_nothing_half_made(hub):
    hub.may_host_zerogpu = False
    assert "needs a verified account" in cli("deploy", "owner/gpt", ok=False).stderr and len(hub.repos) == 1
    hub.add("owner/other", {"app.py": b"mine"}, "space")
    assert "owner/other" in cli("deploy", "owner/other", ok=False).stderr.splitlines()[-1]
    assert hub.repos["space", "owner/other"].files["app.py"] == b"mine"
