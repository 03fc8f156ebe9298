"""The code that goes on with a run on another machine, as a notebook for Colab and Kaggle or as one script.

It carries the source of this very package, because no index is sure to have that, and because a run's repo is data.
"""

import base64
import io
import json
import re
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

import nanogpt
from nanogpt.errors import Remedy, UserError
from nanogpt.hub.last_start import PLACE_VARIABLE
from nanogpt.store.record import Record

_PACKAGE = Path(nanogpt.__file__).parent
_NOT_FOR_TRAINING = ("gradio", "spaces", "torch", "lm-eval")  # a notebook has a torch that suits its GPU

_INTRODUCTION = """# Go on training `{name}`
This trains the run in `{repo}`, and saves it there about once a minute. If the notebook dies, run it again, or press
Start on your Space. Either goes on from the last save.

1. Choose a GPU. On Colab that is under **Runtime**. On Kaggle it is under **Settings**, where you also turn on the
   internet.
2. Add a Hugging Face token that may write as the secret `HF_TOKEN`, and let this notebook use it. On Colab that is the
   key at the left. On Kaggle it is under **Add-ons**.
3. Set `TIME` below, and run all cells.
"""
_TOKEN = """import os

if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:  # first, since Kaggle has Colab's modules too
    from kaggle_secrets import UserSecretsClient

    os.environ.update(HF_TOKEN=UserSecretsClient().get_secret("HF_TOKEN"), {place}="Kaggle")
elif "COLAB_RELEASE_TAG" in os.environ:
    from google.colab import userdata

    os.environ.update(HF_TOKEN=userdata.get("HF_TOKEN"), {place}="Colab")
"""
_INSTALL = """import subprocess, sys

subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *{requirements!r}], check=True)
"""
_UNPACK = """# @title The source of nanogpt {version}, as a zip file
import base64, io, pathlib, tempfile, zipfile

# Not the working folder, which Kaggle publishes with a notebook: the run's data is private.
folder = pathlib.Path(tempfile.gettempdir(), "nanogpt-{run_id}")
zipfile.ZipFile(io.BytesIO(base64.b64decode("{source}"))).extractall(folder)
"""
_TRAIN = """import math, subprocess, sys, torch

if not torch.cuda.is_available():
    print("There is no GPU here, so this will be slow.")
gpus = math.gcd({batch_size}, torch.cuda.device_count() or 1)  # they share a batch
launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={{gpus}}"] if gpus > 1 else []
command = [sys.executable, *launcher, "-m", "nanogpt", "train", *{arguments!r}, "--for", TIME]
options = dict(cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)
with subprocess.Popen(command, **options) as training:
    try:
        for line in training.stdout:
            print(line, end="", flush=True)
    except KeyboardInterrupt:
        training.terminate()  # it saves and pushes first
        print(training.stdout.read())
        raise
if training.returncode:
    raise SystemExit("It has failed. The lines above say why.")
"""


def package_files() -> dict[str, bytes]:
    sources = [path for path in sorted(_PACKAGE.rglob("*")) if path.suffix in (".py", ".css", ".js", ".csv", ".txt")]
    return {f"nanogpt/{path.relative_to(_PACKAGE).as_posix()}": path.read_bytes() for path in sources}


def requirements() -> list[str]:
    """On a Space this package is not installed, and they are in a file beside it."""
    try:
        lines = [line for line in metadata.requires("nanogpt") or () if "extra ==" not in line]
    except metadata.PackageNotFoundError:
        lines = (_PACKAGE.parent / "requirements.txt").read_text(encoding="utf-8").split()
    return [line for line in lines if not line.startswith(_NOT_FOR_TRAINING)]


def repo_to_go_on_from(record: Record) -> str:
    """Raises if another machine could not train the run from its repo alone."""
    if not record.settings.hub:
        raise UserError("A run moves through its Hub repo, and this one has none.", Remedy("Give it one with $hub."))
    if not all(source.hub or source.kept for source in record.data.sources):
        raise UserError(
            "This run reads files of the machine that it was made on, which are not in its repo.",
            Remedy("Put them in a Hub dataset, and start a new run on that from this one with $init_from."),
        )
    return record.settings.hub


def notebook(name: str, record: Record) -> str:
    introduction = _INTRODUCTION.format(name=name, repo=repo_to_go_on_from(record))
    setting_up = [_TOKEN.format(place=PLACE_VARIABLE), _INSTALL.format(requirements=requirements())]
    unpack, train = _cells(name, record)
    code = ['TIME = "1h"  # of training, at most', *setting_up, unpack, train]
    folded = {"cellView": "form", "jupyter": {"source_hidden": True}, "_kg_hide-input": True}
    blank: dict[str, Any] = {"cell_type": "code", "execution_count": None, "outputs": []}
    cells: list[dict[str, Any]] = [{"cell_type": "markdown", "metadata": {}, "source": introduction}]
    cells += [blank | {"metadata": folded if each is unpack else {}, "source": each.rstrip()} for each in code]
    about = {"accelerator": "GPU", "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    return json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": about, "cells": cells}, indent=1)


def script(name: str, record: Record, seconds: int) -> str:
    """It expects its requirements, torch and HF_TOKEN."""
    return "\n".join([f'TIME = "{seconds:d}s"', *_cells(name, record)])


def _cells(name: str, record: Record) -> tuple[str, str]:
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for path, content in package_files().items():
            file.writestr(path, content)
    source, run_id = base64.b64encode(archive.getvalue()).decode(), re.sub(r"\W", "", record.id)
    # What was chosen for another machine may not suit this one: a T4 has less memory, and no bf16.
    arguments = [name, f"--hub={repo_to_go_on_from(record)}", "--device=auto", "--set=micro_batch=none"]
    arguments += ["--dtype=auto"] * (record.settings.dtype == "bf16")
    return (
        _UNPACK.format(version=nanogpt.__version__, run_id=run_id, source=source),
        _TRAIN.format(batch_size=record.settings.batch_size, arguments=arguments),
    )
