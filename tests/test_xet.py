"""Large files go through the real `hf_xet`, as they do to the real Hub."""

import gc
import math
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants
from huggingface_hub.utils._xet import abort_xet_session

from nanogpt import Run, UserError, hub_client
from nanogpt.errors import Unreachable
from tests.loopback.hub import Fault
from tests.loopback.server import Reply
from tests.loopback.xet import XetHub
from tests.runs import MICRO, latest, weights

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


def upload(kind="model"):
    content = os.urandom(200_000)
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


def test_a_download_that_is_cut_short_is_an_outage(hub, tmp_path, quick_retries, monkeypatch):
    upload()
    route, cut = hub.route, Reply(iter([]), 206, {"Content-Length": 1000})
    monkeypatch.setitem(vars(hub), "route", lambda call: cut if "/xet/content/" in call.path else route(call))
    with pytest.raises(Unreachable):
        download(tmp_path)


def test_an_outage_is_left_to_the_caller_after_seconds_of_retries(hub):
    from hf_xet import XetConfig

    hub.faults.append(Fault("/xet/v1/xorbs", 503, times=math.inf))
    with pytest.raises(Unreachable):
        upload()
    assert count(hub, "/xet/v1/xorbs") == 4
    assert XetConfig()["client.retry_base_delay"].total_seconds() == 1  # from 2 s on, each wait is longer than the last


def test_a_worker_forked_during_an_upload_neither_hangs_nor_disturbs_it(hub):
    is_uploading, has_forked = threading.Event(), threading.Event()
    hub.on_call = lambda call: "/xet/v1/xorbs/" in call.path and (is_uploading.set(), has_forked.wait(120))
    worker = multiprocessing.get_context("fork").Process(target=gc.collect, daemon=True)
    with ThreadPoolExecutor(1) as mirror:
        content = mirror.submit(upload)
        assert is_uploading.wait(120)
        worker.start()
        worker.join(60)
        exit_code = worker.exitcode
        worker.kill()
        has_forked.set()
    assert exit_code == 0
    assert hub.model(REPO).files[FILE] == content.result()
    assert count(hub, "/xet/v1/xorbs/") == 1
