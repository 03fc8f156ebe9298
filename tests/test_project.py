import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from types import SimpleNamespace

import pytest

import nanogpt
from nanogpt.cli.main import app
from tests.runs import MICRO, ROOT, flags, free_port, sample_text
from tests.web.tabs import button, expect_state, open_tab

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_space_installs_what_the_package_needs_and_pins_nothing_of_the_platforms():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ours = {line for line in needed if not line.startswith(("gradio", "spaces", "torch"))}
    assert set((ROOT / "requirements.txt").read_text().split()) == ours | {"gradio[oauth]"}


def test_the_settings_page_is_up_to_date():
    assert runpy.run_path(ROOT / "docs" / "make_settings.py")["page"]() == (ROOT / "docs" / "settings.md").read_text()


def test_the_architecture_page_matches_the_tree():
    listed = set(re.findall(r"`nanogpt/([\w.]+)/?`", (ROOT / "docs" / "architecture.md").read_text()))
    present = {path.name for path in (ROOT / "nanogpt").iterdir() if not path.name.startswith(("_", "."))}
    assert listed == present - {"py.typed"}


def test_every_command_is_in_the_manual():
    page = (ROOT / "docs" / "command-line.md").read_text()
    assert all(f"`{command.name or command.callback.__name__}" in page for command in app.registered_commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text())
            assert anchor in [re.sub("[,.]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.browser
def test_a_wheel_trains_serves_and_deploys_from_outside_the_checkout(tmp_path, token, browser, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(*command):
        result = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "checkpoints", "*.egg-info", "build")
    )
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir=.", "source")
    shutil.rmtree(tmp_path / "source")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    (next((tmp_path / "env").glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import nanogpt; print(nanogpt.__file__)").startswith(str(tmp_path))
    assert list((tmp_path / "env").glob("lib/*/site-packages/nanogpt/py.typed"))
    installed = {path.parent.name for path in (tmp_path / "env").glob("lib/*/site-packages/*/__init__.py")}
    assert installed == {"nanogpt", "nanogpt_benchmarks"}
    assert run("env/bin/nanogpt", "--version") == f"nanogpt {nanogpt.__version__}\n"

    (tmp_path / "notes.txt").write_text(sample_text()[:50_000])
    example = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text())[0]
    example = example.replace("steps=300", f"steps=3, **{MICRO}").replace('more="5m"', "more=2")
    assert run(python, "-c", example).count("'step'") == 3
    assert (tmp_path / "first-model" / "model.safetensors").exists()

    run("env/bin/nanogpt", "train", "default", "--data=sample", "--steps=4", "--until-step=2", *flags())
    port = free_port()
    command = ["env/bin/nanogpt", "serve", f"--port={port}"]
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any(f":{port}" in line for line in server.stdout)
            page = open_tab(browser, SimpleNamespace(url=f"http://127.0.0.1:{port}"))
            button(page, "Start").click()
            expect_state(page, "finished")
        finally:
            server.terminate()
    assert nanogpt.Run("default").status().step == 4
    assert "app.py" in run("env/bin/nanogpt", "deploy", "owner/space", "--dry-run")
