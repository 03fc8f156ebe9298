"""Large files go through the real `hf_xet`, as they do to the real Hub."""

import gc
import math
import multiprocessing
import os
import queue
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants
from huggingface_hub.utils._xet import abort_xet_session

from nanogpt import Run, UserError
from nanogpt.errors import Unreachable
from nanogpt.io import hub_client
from tests.loopback.hub import Fault, refusal
from tests.loopback.server import Reply
from tests.loopback.xet import XetHub
from tests.runs import MICRO, PATIENCE, latest, wait_until, weights

REPO, FILE = "owner/run", "weights.safetensors"


@pytest.fixture(autouse=True)
def xet(hub, token, monkeypatch):
    hub_client.hub()
    for kind in ("model", "dataset"):
        hub.add(REPO, {}, kind, private=True)
    monkeypatch.setattr(hub, "__class__", XetHub)  # the libraries have this server's address already
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_DATA_DEFAULT_CAS_ENDPOINT", f"{hub.url}/xet")
    yield
    abort_xet_session()  # a session reads the variables once


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")


@pytest.fixture
def replace_reply(hub, monkeypatch):
    def replace(route, change):
        answer = hub.answer
        monkeypatch.setitem(
            vars(hub), "answer", lambda call: change(answer(call)) if route in call.path else answer(call)
        )

    return replace


def upload(kind="model", size=200_000):
    content = os.urandom(size)
    with hub_client.hub_errors(REPO):
        hub_client.hub().upload_file(path_or_fileobj=content, path_in_repo=FILE, repo_id=REPO, repo_type=kind)
    return content


def download(folder, kind="model"):
    with hub_client.hub_errors(REPO):
        hub_client.hub().hf_hub_download(REPO, FILE, repo_type=kind, local_dir=folder)
    return (folder / FILE).read_bytes()


def count(hub, route):
    return sum(route in line for line in hub.calls)


def test_a_run_is_pushed_and_goes_on_from_an_empty_disk(hub, home):
    Run("run").train(hub=REPO, data="sample", steps=4, until_step=2, compile=False, progress=False, **MICRO)
    assert hub.model(REPO).files["model.safetensors"] == (latest().folder / "model.safetensors").read_bytes()
    shutil.rmtree(home)
    assert Run("run").train(hub=REPO, progress=False).hub_step == 4
    Run("unbroken").train(data="sample", steps=4, compile=False, progress=False, **MICRO)
    assert weights() == weights("unbroken")
    assert count(hub, "/xet/v1/xorbs/") and count(hub, "/xet/content/") and not count(hub, "/lfs/")


def test_a_dataset_repo_gives_back_what_it_was_sent(hub, tmp_path):
    assert upload("dataset") == download(tmp_path, "dataset")
    assert count(hub, "/xet/v1/xorbs/") and count(hub, "/xet/content/")


@pytest.mark.parametrize(
    ("status", "kind"), [(400, UserError), (403, UserError), (429, Unreachable), (503, Unreachable), (0, Unreachable)]
)
def test_a_refusal_is_told_from_an_outage(hub, tmp_path, quick_retries, status, kind):
    """Status 0 drops the connection."""
    upload()
    for route in ("xet-write-token", "/xet/v1/xorbs", "/xet/v1/shards", "/xet/v1/reconstructions", "/xet/content"):
        hub.faults[:] = [Fault(route, status, times=math.inf)]
        with pytest.raises(UserError) as raised:
            upload(), download(tmp_path)
        assert raised.type is kind, route


def test_a_full_storage_quota_is_a_refusal_with_the_hubs_reason(replace_reply):
    reason = "Private repository storage limit reached"
    replace_reply("xet-write-token", lambda _: refusal(403, reason))
    with pytest.raises(UserError, match=reason) as raised:
        upload()
    assert raised.type is UserError and "HF_TOKEN" not in str(raised.value)


def test_a_download_that_is_cut_short_is_an_outage(tmp_path, quick_retries, replace_reply):
    upload()
    replace_reply("/xet/content/", lambda _: Reply(iter([]), 206, {"Content-Length": 1000}))
    with pytest.raises(Unreachable):
        download(tmp_path)


@pytest.mark.parametrize("route", ["/xet/v1/xorbs", "/xet/v1/shards", "/xet/content"])
def test_a_server_that_falls_silent_is_given_up(hub, tmp_path, monkeypatch, route):
    upload()
    is_silent, released = threading.Event(), threading.Event()
    hub.on_call = lambda call: route in call.path and (is_silent.set(), released.wait(PATIENCE))
    monkeypatch.setattr(hub_client, "sleep", lambda _: is_silent.wait(PATIENCE) and time.sleep(0.001))
    with pytest.raises(Unreachable):
        upload(), download(tmp_path)
    released.set()


def test_a_slow_download_is_not_cut_while_data_arrives(tmp_path, monkeypatch, replace_reply):
    """Each second of the watch brings one piece, for twice as long as a stall may last."""
    content, transfers, seconds = upload(size=8_000_000), [], queue.Queue()
    watch, size = hub_client._abort_if_stalled, 1_000_000

    def in_pieces(body):
        for start in range(0, len(body), size):
            seconds.get(timeout=PATIENCE)
            yield body[start : start + size]

    def received():
        return transfers[-1].progress().total_transfer_bytes_completed, transfers[-1].status()

    def one_second(_):
        before = received()
        seconds.put(1)
        wait_until(lambda: received() != before)

    monkeypatch.setattr(hub_client, "_XET_STALL_SECONDS", 3)
    monkeypatch.setattr(hub_client, "_abort_if_stalled", lambda transfer: (transfers.append(transfer), watch(transfer)))
    monkeypatch.setattr(hub_client, "sleep", one_second)
    replace_reply("/xet/content/", lambda whole: Reply(in_pieces(whole.body), 206, {"Content-Length": len(whole.body)}))
    assert download(tmp_path) == content


def test_an_outage_is_left_to_the_caller_after_seconds_of_retries(hub):
    from hf_xet import XetConfig

    hub.faults.append(Fault("/xet/v1/xorbs", 503, times=math.inf))
    with pytest.raises(Unreachable):
        upload()
    assert count(hub, "/xet/v1/xorbs") == 4
    assert XetConfig()["client.retry_base_delay"].total_seconds() == 1  # from 2 s on, each wait is longer than the last


def test_a_worker_forked_during_an_upload_neither_hangs_nor_disturbs_it(hub):
    is_uploading, has_forked = threading.Event(), threading.Event()
    hub.on_call = lambda call: "/xet/v1/xorbs/" in call.path and (is_uploading.set(), has_forked.wait(PATIENCE))
    worker = multiprocessing.get_context("fork").Process(target=gc.collect, daemon=True)
    with ThreadPoolExecutor(1) as mirror:
        content = mirror.submit(upload)
        assert is_uploading.wait(PATIENCE)
        worker.start()
        worker.join(PATIENCE)
        exit_code = worker.exitcode
        worker.kill()
        has_forked.set()
    assert exit_code == 0
    assert hub.model(REPO).files[FILE] == content.result()
    assert count(hub, "/xet/v1/xorbs/") == 1
