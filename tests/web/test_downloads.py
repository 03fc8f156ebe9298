import gc
import html
import io
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import gradio as gr
import pytest
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.testclient import TestClient

from nanogpt import Run
from nanogpt.api.download import Weights
from nanogpt.web import worker
from nanogpt.web.downloads import better_than_latest
from tests.runs import latest, trained, weights
from tests.web.handlers import OWNER, VISITOR, Page


class InProcess:
    """The browser tests use the real worker."""

    def call(self, job, seconds):
        job(print)
        return ()

    def close(self):
        pass


@pytest.fixture
def page(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/space")
    monkeypatch.setattr(worker, "Worker", InProcess)
    return Page()


@pytest.fixture
def http(page):
    return TestClient(Starlette(routes=[Route("/download/{run}/{kind}", page.downloads.route)]))


def shown(page, user=OWNER):
    return page.shown("downloads", user)["downloads"]


def exported(page, key, kind):
    page.handler("downloads", "on_export")(OWNER, key, kind)
    page.downloads.latest.join()
    return shown(page)


def fetch(http, offers, folder):
    """Follows the link, and saves the file under the name that a browser would give it."""
    reply = http.get("/" + html.unescape(re.search('href="([^"]+)"', offers)[1]))
    file = folder / re.search('filename="(.+)"', reply.headers["content-disposition"])[1]
    file.write_bytes(reply.content)
    return file


def lines_of(offers):
    return [html.unescape(block) for block in re.findall("(?s)<pre>(.*?)</pre>", offers)]


def test_the_best_the_latest_and_a_finished_model_each_give_their_own_weights(http, page, tmp_path):
    (tmp_path / "unlike.txt").write_text("ЖЩЮ 字 " * 300)  # the more it learns, the worse it validates on this
    trained("default", steps=12, until=4, eval_every=4, val_data=str(tmp_path / "unlike.txt"))
    expected = {"best": (latest("default").folder / "model.safetensors").read_bytes()}
    expected["step-12"] = (trained("default").folder / "model.safetensors").read_bytes()
    expected["latest"] = (trained("default", more=4).folder / "model.safetensors").read_bytes()

    advice, *_, choice, _ = page.handler("downloads", "on_select")(OWNER).values()
    assert "step 4 " in advice
    assert choice["value"] == "latest"
    assert [key for _, key in choice["choices"]] == ["latest", "best", "step-12"]
    for key, content in expected.items():
        file = fetch(http, exported(page, key, "model"), tmp_path)
        assert zipfile.ZipFile(file).read(f"{file.stem}/model.safetensors") == content


@pytest.mark.parametrize("preset", ["tiny", "classic"])
def test_the_python_lines_run_beside_the_download_within_the_context(http, page, tmp_path, monkeypatch, capsys, preset):
    trained("default", steps=1, preset=preset, tokenizer="bytes")
    offers = exported(page, "latest", "model")
    shutil.unpack_archive(fetch(http, offers, tmp_path), tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(lines_of(offers)[0].replace("max_new_tokens", "eos_token_id=-1, max_new_tokens"), {})  # it may not stop early
    assert capsys.readouterr().out.startswith("Once upon a time")


@pytest.mark.slow
def test_the_whole_run_goes_on_exactly_by_its_lines_with_no_token(http, page, hub, token, home, tmp_path, monkeypatch):
    trained("default", steps=4, hub="owner/nanogpt-default")
    trained("default", more=4)
    shutil.rmtree(home / "default")  # after a restart, only the Hub has the model of step 4
    Run.open("default")
    offers, laptop = exported(page, "best", "run"), tmp_path / "laptop"
    laptop.mkdir()
    file = fetch(http, offers, laptop)
    trained("default", more=100)
    expected, head = weights("default"), hub.model("owner/nanogpt-default").head

    for name in ("HF_TOKEN", "SPACE_ID", "NANOGPT_HOME"):
        monkeypatch.delenv(name)
    monkeypatch.chdir(laptop)
    unzip, train = lines_of(offers)[-1].splitlines()
    assert unzip == f"unzip {file.name} -d checkpoints"
    shutil.unpack_archive(file, "checkpoints")
    subprocess.run([sys.executable, "-m", *train.split()], check=True)
    assert weights("default") == expected
    assert Path("checkpoints/default/stages/step-4/model.safetensors").exists()
    assert hub.model("owner/nanogpt-default").head == head


def test_the_link_comes_after_the_export_and_serves_it_without_exporting_again(http, page, home, tmp_path, monkeypatch):
    expected = (trained("default", steps=1).folder / "model.safetensors").read_bytes()
    may_end, on_export = threading.Event(), page.handler("downloads", "on_export")
    monkeypatch.setattr(InProcess, "call", lambda _, job, seconds: [may_end.wait(), job(print)])
    on_export(OWNER, "latest", "model")
    assert "<progress" in shown(page) and "href" not in shown(page)
    with pytest.raises(gr.Error):
        on_export(OWNER, "latest", "f16")
    may_end.set()
    page.downloads.latest.join()
    assert "warning" not in shown(page)
    trained("default", more=1)
    assert "warning" in shown(page)
    assert zipfile.ZipFile(fetch(http, shown(page), tmp_path)).read("default/model.safetensors") == expected

    exported(page, "latest", "f16")
    assert list(page.handler("downloads", "on_select")(OWNER).values())[-1]["value"] == "f16"
    gc.collect()
    assert len(list(home.glob("default/.scratch-*"))) == 1
    page.app.select(Run("other"))
    assert shown(page) == ""


def test_a_failed_export_gives_its_cause_and_no_link(page, home):
    trained("default", steps=1)
    assert "note error" in exported(page, "step-9", "model") and "href" not in shown(page)
    assert not list(home.glob("default/.scratch-*"))


def test_a_visitor_is_offered_nothing(page):
    trained("default", steps=1)
    assert exported(page, "latest", "run") and not shown(page, VISITOR)
    with pytest.raises(gr.Error):
        page.handler("downloads", "on_export")(VISITOR, "latest", "model")


@pytest.mark.parametrize(
    ("address", "cause"),
    [("model?weights=worst", "The weights are"), ("model?weights=step-9", "no finished model"), ("pdf", "downloads")],
)
def test_a_mistaken_address_gets_its_cause(http, address, cause):
    trained(steps=1)
    reply = http.get(f"/download/run/{address}")
    assert reply.status_code == 404
    assert cause in reply.text


def test_the_bare_gguf_of_the_first_release_is_still_served(http):
    trained(steps=1)
    assert http.get("/download/run/gguf").content[:4] == b"GGUF"
    assert set(zipfile.ZipFile(io.BytesIO(http.get("/download/run/f16").content)).namelist()) == {
        "run-f16/run.gguf",
        "run-f16/Modelfile",
    }


@pytest.mark.parametrize(("latest_bits", "is_told"), [(1.6, True), (1.5, False), (None, False)])
def test_a_model_that_validates_better_is_pointed_out(latest_bits, is_told):
    assert bool(better_than_latest([Weights("latest", 9, latest_bits), Weights("best", 5, 1.5)])) == is_told


def test_that_is_not_said_of_an_assistant(page, tmp_path, monkeypatch):
    (tmp_path / "pairs.csv").write_text("question,answer\n" + "".join(f"{n}?,Yes\n" for n in range(20)))
    trained("default", steps=1, context=64, data=str(tmp_path / "pairs.csv"))
    monkeypatch.setattr("nanogpt.web.downloads.better_than_latest", lambda _: "an earlier model")
    assert "an earlier model" not in next(iter(page.handler("downloads", "on_select")(OWNER).values()))
