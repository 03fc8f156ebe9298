import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfFileSystem
from hypothesis import HealthCheck, settings

from nanogpt.data.tokenizer import trained_tokenizer
from nanogpt.hub import mirror
from tests import HUB, outer_environment
from tests.loopback import fork_server
from tests.loopback.hub import OWNER_TOKEN
from tests.loopback.simulated_clock import SimulatedClock
from tests.runs import sample_text, wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# File by file, because a mirror of the Hub may not list a repo at a commit, as `snapshot_download` asks it to.
DOWNLOAD = """
import fnmatch, sys, huggingface_hub as hub
name, *patterns = sys.argv[1:]
folder = hub.cached_assets_path("nanogpt", "tests", name)
for file in hub.list_repo_files(name):
    if "/" not in file and any(fnmatch.fnmatch(file, pattern) for pattern in patterns):
        hub.hf_hub_download(name, file, local_dir=folder)
print(folder)
"""


def pytest_collection():
    gc.disable()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Run the longest tests too, and at full length.")


def pytest_collection_finish():
    """The modules' million objects stay to the end, so the collector need not search them again and again."""
    gc.freeze()
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("needs --full")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def forks():
    with fork_server.serving():
        yield


@pytest.fixture(scope="session")
def ranked_files():
    """A BPE in the form of GPT-2's two files, learnt from the sample."""
    model = json.loads(trained_tokenizer([sample_text()], 4200).files["tokenizer.json"])["model"]
    vocabulary = model["vocab"] | {"<|endoftext|>": len(model["vocab"])}
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {"vocab.json": json.dumps(vocabulary).encode(), "merges.txt": merges.encode()}


@pytest.fixture(autouse=True)
def hub(ranked_files, tmp_path, monkeypatch):
    """Every test gets an empty home, and a Hub with only a tokenizer on it."""
    HUB.reset()
    HUB.add("openai-community/gpt2", ranked_files)
    HfFileSystem.clear_instance_cache()
    monkeypatch.setenv("NANOGPT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(mirror, "RETRY_WAITS", (0.01,) * 5)
    yield HUB
    for cache in ("hub", "datasets"):
        shutil.rmtree(Path(os.environ["HF_HOME"]) / cache, ignore_errors=True)


@pytest.fixture(autouse=True)
def default_signal_handlers():
    """A command that an earlier test ran in this process has left its own."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", OWNER_TOKEN)
    return OWNER_TOKEN


@pytest.fixture
def simulated_clock(tmp_path, monkeypatch):
    """For this process, and for any app that the test launches."""
    monkeypatch.setenv("TEST_CLOCK", str(tmp_path / "clock"))
    return SimulatedClock(tmp_path / "clock").install(monkeypatch.setattr)


@pytest.fixture
def real_model(hub):
    """Copies a model from the real Hub to the loopback one, and gives its folder."""

    def fetch(name, patterns=("*.json", "merges.txt", "model.safetensors")):
        command = [sys.executable, "-c", DOWNLOAD, name, *patterns]
        result = subprocess.run(command, env=outer_environment(), capture_output=True, text=True)
        if result.returncode:
            skip_outside_ci(f"{name} cannot be downloaded")
        folder = Path(result.stdout.strip())
        hub.add(name, {path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)})
        return folder

    return fetch


@pytest.fixture
def launch(tmp_path):
    """Starts app.py, on a loopback ZeroGPU if given a scheduler."""
    from tests.loopback.space import Space

    with ExitStack() as stack:

        def start(scheduler=None, **options):
            space = stack.enter_context(closing(Space(tmp_path / "app.log", scheduler, **options)))
            if scheduler:
                stack.enter_context(closing(scheduler))
            return space

        yield start
        if (tmp_path / "app.log").exists():
            print((tmp_path / "app.log").read_text()[-5000:])


@pytest.fixture
def chromium(tmp_path):
    """A Chromium of our own, and the address of its debugging port."""
    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if path is None:
        skip_outside_ci("Chromium is not on PATH, and CHROMIUM is not set")
    command = [path, "--headless", "--remote-debugging-port=0", f"--user-data-dir={tmp_path / 'chromium'}"]
    command += ["--no-first-run", "--disable-gpu", "--disable-quic", "--disable-background-networking"]
    command += ["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    with subprocess.Popen([*command, "about:blank"], stderr=subprocess.DEVNULL) as process:
        port = tmp_path / "chromium" / "DevToolsActivePort"
        try:
            yield f"http://127.0.0.1:{wait_until(lambda: port.exists() and port.read_text().split(), 600)[0]}"
        finally:
            process.terminate()


@pytest.fixture
def browser(chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.connect_over_cdp(chromium, timeout=600_000)
