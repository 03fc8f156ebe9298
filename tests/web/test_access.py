import os
import re
from pathlib import Path

import httpx
import psutil
import pytest
from gradio_client.exceptions import AppError

from nanogpt.backends.local import Backend
from nanogpt.web import access
from nanogpt.web.new_run_form import ASSISTANT, SCRATCH, Form
from nanogpt.web.state import AppState
from tests.loopback.hub import STRANGER_TOKEN
from tests.loopback.scheduler import Scheduler
from tests.loopback.space import HOSTED, session_cookie
from tests.runs import latest, trained, wait_until
from tests.web.handlers import owners_view
from tests.web.patience import LIMITS, SECONDS

SECRET = "words from the owner's diary"


def everything_in(folder, but=()):
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)  # rglob fails if one goes
    return {path: path.read_bytes() for path in paths if not any(map(path.is_relative_to, but))}


def call(http, index, data):
    """An event, as the page would send it. Returns all that the server says to it."""
    body = {"fn_index": index, "data": data, "session_hash": f"s{index}"}
    joined = http.post("/gradio_api/queue/join", json=body)
    text = joined.text + http.post("/gradio_api/run/predict", json=body).text
    return text + (
        http.get("/gradio_api/queue/data", params={"session_hash": f"s{index}"}).text if joined.is_success else ""
    )


def visitor(space, user):
    return httpx.Client(
        base_url=space.url, headers={"cookie": f"session={session_cookie(user)}"} if user else {}, timeout=SECONDS
    )


@pytest.mark.slow
def test_visitors_change_nothing_and_get_no_file(launch, simulated_clock, hub, home, token, tmp_path):
    current = trained("default", steps=10**6, until=5, sample_prompt=SECRET, hub="owner/run")
    scheduler = Scheduler(clock=simulated_clock)
    space = launch(scheduler, token_life=100 * SECONDS, constants=LIMITS, **HOSTED)
    owner = visitor(space, "owner")
    uploaded = owner.post("/gradio_api/upload", files={"files": ("diary.txt", SECRET)}).json()[0]
    config = owner.get("/config").json()
    components = {component["id"]: component for component in config["components"]}

    def values(event):
        samples = {
            "textbox": "other",
            "dropdown": "default",
            "file": [{"path": uploaded, "meta": {"_type": "gradio.FileData"}}],
        }
        inputs = [components[number] for number in event["inputs"]]
        return [item["props"].get("value") or samples.get(item["type"], 10) for item in inputs]

    events = [event for event in config["dependencies"] if event["backend_fn"]]
    refresh = max(events, key=lambda event: len(event["outputs"]))
    assert len(events) > 15 and "words from the owner" in call(owner, refresh["id"], values(refresh))
    assert owner.get("/download/default/model").content[:2] == b"PK"

    sent = list(home.glob("default/.scratch-*"))  # the owner's export goes a moment after its last byte
    before = everything_in(home, but=sent), everything_in(tmp_path / "gradio"), hub.model("owner/run").head
    paths = [f"/download/default/{kind}" for kind in ("model", "run", "gguf", "q8_0")] + [
        "/gradio_api/deep_link?session_hash=s1"
    ]
    for file in (uploaded, current.folder / "run.json", home / "default" / "metrics.jsonl"):
        paths += [f"/gradio_api/file={file}", f"/gradio_api/file/{file}", f"/static/{file}", f"/assets/{file}"]
    for user in (None, "stranger"):
        http = visitor(space, user)
        said = "".join(call(http, event["id"], values(event)) for event in events)
        assert "may do that" in said and "words from" not in said + http.get("/config").text and token not in said
        assert not [path for path in paths if http.get(path).is_success]
        for event in events:
            data = [{"path": f"{hub.url}/a.txt", "meta": {"_type": "gradio.FileData"}}] * max(1, len(event["inputs"]))
            assert http.post("/gradio_api/queue/join", json={"fn_index": event["id"], "data": data}).status_code == 403
        assert http.post("/gradio_api/upload", files={"files": ("a.txt", "a")}).status_code == 403
    for claim in (None, STRANGER_TOKEN, "forged"):
        client = space.client(claim)
        assert client.predict(api_name="/status")["step"] == 5
        with pytest.raises(AppError, match="may do that"):
            client.predict(10, api_name="/train")
    assert before == (everything_in(home, but=sent), everything_in(tmp_path / "gradio"), hub.model("owner/run").head)
    assert not scheduler.grants

    job = space.client(token).submit(10, api_name="/train")
    wait_until(lambda: latest("default").record.step > 5)
    for event in events:
        call(visitor(space, "stranger"), event["id"], values(event))
    step = latest("default").record.step
    wait_until(lambda: latest("default").record.step >= step + 30)
    with pytest.raises(AppError, match="already being trained by owner"):
        space.client(token).predict(10, api_name="/train")
    space.client(token).predict(api_name="/stop")
    assert job.result()["state"] == "paused"


@pytest.mark.slow
def test_locally_it_binds_to_loopback_asks_no_login_and_takes_no_path(launch, tmp_path):
    (tmp_path / "private.txt").write_text(SECRET * 1000)
    space = launch()
    sockets = psutil.Process(space.process.pid).net_connections()
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
    assert space.status()["state"] == "new"
    http, path = visitor(space, None), str(tmp_path / "private.txt")
    events = http.get("/config").json()["dependencies"]
    plan = next(event for event in events if len(event["inputs"]) == len(Form._fields))
    chosen = {"goal": SCRATCH, "name": "name", "source": "Built-in sample", "budget": "1m", "preset": "tiny"}
    form = Form(**dict.fromkeys(Form._fields) | chosen | {"model": "Another model", "chat_source": "smol-smoltalk"})
    assert "Parameters" in call(http, plan["id"], form)
    for changes in (
        {"source": "A Hub dataset", "dataset": path},
        {"source": "Your files", "files": [{"path": path, "meta": {"_type": "gradio.FileData"}}]},
        {"origin": str(tmp_path)},
        {"goal": ASSISTANT, "other_model": str(tmp_path)},
        *({"more": f"{key}={path}"} for key in ("data", "val_data", "tokenizer", "init_from")),
    ):
        said = call(http, plan["id"], form._replace(**changes))
        assert re.search('not a name on the Hub|"success":false', said) and "words from" not in said, changes


def test_who_is_a_trainer(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "Lab/space")
    monkeypatch.setenv("NANOGPT_SPACE", "lab/space")
    monkeypatch.setenv("NANOGPT_TRAINERS", "first, Second")

    def may(name, role=None):
        return bool(
            access.authorized_user(
                {"preferred_username": name, "orgs": [{"preferred_username": "lab", "roleInOrg": role}]}
            )
        )

    assert may("lab") and may("second") and may("member", "admin") and may("member", "write")
    assert not (may("member", "read") or may("firs") or may("") or access.authorized_user(None))


@pytest.mark.parametrize(
    ("space", "meant_for", "ann_may_train", "repo"),
    [
        ("lab/gpt", "lab/gpt", True, "lab/model"),
        ("lab/gpt", "", False, "lab/model"),
        ("eve/gpt", "lab/gpt", False, "eve/nanogpt-gpt"),
        ("eve/gpt", "", False, "eve/nanogpt-gpt"),
        ("lab/copy", "lab/gpt", False, "lab/nanogpt-copy"),
    ],
)
def test_a_duplicate_has_neither_the_originals_trainers_nor_its_repo(
    monkeypatch, token, space, meant_for, ann_may_train, repo
):
    monkeypatch.setenv("SPACE_ID", space)
    for name, value in {"SPACE": meant_for, "TRAINERS": "ann", "HUB_REPO": "lab/model", "RUN": "gpt"}.items():
        monkeypatch.setenv(f"NANOGPT_{name}", value)
    app = AppState(Backend())
    assert app.repo_for(app.run) == repo
    assert bool(access.authorized_user({"preferred_username": "ann"})) == ann_may_train
    assert ("NANOGPT_SPACE" in owners_view()["summary"]) != ann_may_train
