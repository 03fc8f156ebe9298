"""An outage ends one call within a minute, on a clock that counts the library's waits."""

from types import SimpleNamespace

import httpx2
import pytest
from huggingface_hub import HfFileSystem, constants, file_download
from huggingface_hub.utils import _http

from nanogpt.errors import Unreachable
from nanogpt.io import hub_client
from tests.loopback.server import Reply

REPO = "owner/run"
REPLIES = {
    "silence": None,
    "down": (503, {"Retry-After": "300"}),
    "rate limit": (429, {"RateLimit": '"api";r=0;t=300'}),
}


@pytest.mark.parametrize("reply", REPLIES)
@pytest.mark.parametrize(
    ("method", "route"), [("POST", "/preupload/"), ("POST", "/commit/"), ("HEAD", "/resolve/"), ("GET", "/resolve/")]
)
def test_one_call_ends_within_a_minute(hub, token, tmp_path, monkeypatch, method, route, reply):
    hub.add(REPO, {})
    waits, send = [], httpx2.HTTPTransport.handle_request

    def send_or_fail(transport, request):
        if request.method != method or route not in request.url.path:
            return send(transport, request)
        if REPLIES[reply]:
            return httpx2.Response(REPLIES[reply][0], headers=REPLIES[reply][1])
        waits.append(request.extensions["timeout"]["read"])
        raise httpx2.ReadTimeout("silence")

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", send_or_fail)
    for module in (_http, file_download):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(module.time) | {"sleep": waits.append}))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)  # a user's own is kept
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", constants.DEFAULT_DOWNLOAD_TIMEOUT)
    with pytest.raises(Unreachable), hub_client.hub_errors(REPO):
        hub_client.hub().upload_file(path_or_fileobj=b"{}", path_in_repo="run.json", repo_id=REPO)
        hub_client.hub().hf_hub_download(REPO, "run.json", local_dir=tmp_path)
    assert sum(waits) < 50


def test_a_datasets_stream_waits_out_a_rate_limit(hub, monkeypatch):
    hub.add(REPO, {"rows.parquet": b"rows"}, "dataset")
    waits, answer = [], hub.answer
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=waits.append))
    with hub_client.hub_errors(REPO), HfFileSystem().open(f"datasets/{REPO}/rows.parquet") as file:
        limited = Reply(b"", *REPLIES["rate limit"])
        monkeypatch.setitem(vars(hub), "answer", lambda call: limited if len(waits) < 2 else answer(call))
        assert file.read(2) == b"ro"
    assert sum(waits) >= 600
