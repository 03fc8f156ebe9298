"""Wrote the archives in this folder. It runs only in a checkout of commit 4da432a: `pytest write.py`.

Each archive holds a paused run as that release left it: `home/` is the disk, `files/` the user's own files, and
`hub/KIND/OWNER/NAME/N-SHA/` each commit of a repo. expected.json has what that release went on to.
"""

import json
import shutil
import tarfile
import zlib
from pathlib import Path

import pytest
import torch

from nanogpt import Run
from nanogpt.train.trainer import Trainer
from tests.models import TEMPLATE, llama, save_model
from tests.released import sources
from tests.runs import rows, trained

REPO = "owner/nanogpt-run"
LORA = {"lora_rank": 2, "context": 128, "batch_size": 2, "device": "cpu", "dtype": "fp32", "compile": False}
BYTES = {"width": 16, "vocab_size": 257, "tokenizer": "bytes"}


def sheet(folder):
    pairs = (f"Is the marmalade in jar {n}?,{text}\n" for n, text in enumerate(sources.sentences(40, seed=1)))
    (folder / "pantry.csv").write_text("question,answer\n" + "".join(pairs))
    return folder / "pantry.csv"


def diary(folder):
    (folder / "diary.txt").write_text("\n".join(f"Marmalade {line}" for line in sources.sentences(300, seed=2)))
    return str(folder / "diary.txt")


def lora_on_an_upload(hub, folder):
    save_model(folder / "base", llama(), TEMPLATE, hub)
    shutil.rmtree(folder / "base")
    trained(init_from="owner/base", uploads=[sheet(folder)], steps=12, until=2, hub=REPO, **LORA)


def lora_on_a_folder(hub, folder):
    base = save_model(folder / "base", llama(), TEMPLATE)
    trained(init_from=str(base), data=str(sheet(folder)), steps=12, until=2, hub=REPO, **LORA)


def lora_on_a_runs_repo(hub, folder):
    trained("parent", preset="classic", steps=4, until=2, hub="owner/nanogpt-parent", **BYTES, context=128)
    trained(init_from="owner/nanogpt-parent", uploads=[sheet(folder)], steps=12, until=2, hub=REPO, **LORA)


def ngram(hub, folder):
    sources.add_many_shards(hub)
    trained(architecture="ngram", ngram_rows=64, data="owner/shards", steps=12, until=2, hub=REPO, **BYTES)


def stages(hub, folder):
    hub.add(REPO, {})  # public, and made by its owner
    trained(val_data=diary(folder), steps=2, hub=REPO, **BYTES)
    trained(more=1)
    trained(more=9, until=4)


def open_ended(hub, folder):
    trained(open_ended=True, data=diary(folder), sample_prompt="Marmalade", until=2, hub=REPO, **BYTES)


@pytest.mark.parametrize("make", [lora_on_an_upload, lora_on_a_folder, lora_on_a_runs_repo, ngram, stages, open_ended])
def test_write(make, hub, token, monkeypatch):
    root = Path("/tmp/released-run")
    shutil.rmtree(root, ignore_errors=True)
    (root / "files").mkdir(parents=True)
    monkeypatch.setenv("NANOGPT_HOME", str(root / "home"))
    make(hub, root / "files")
    trained(until=5)

    out = shutil.copytree(root, root.with_suffix(".out"), ignore=shutil.ignore_patterns(".lock*", ".holder*"))
    repos = {key: repo for key, repo in hub.repos.items() if repo.id.startswith("owner/")}
    for (kind, name), repo in repos.items():
        for number, (sha, files) in enumerate(repo.commits.items()):
            for file, content in files.items():
                path = out / "hub" / kind / name / f"{number}-{sha}" / file
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

    crcs, step = [], Trainer.step

    def watched(trainer, batch, *arguments):
        crcs.append(zlib.crc32(torch.cat((batch.inputs, batch.labels), dim=1).numpy().astype("<i8").tobytes()))
        return step(trainer, batch, *arguments)

    text = Run("run").generate("The", max_tokens=8, temperature=0)
    monkeypatch.setattr(Trainer, "step", watched)
    trained(until=12)
    expected = {"private": [repo.id for repo in repos.values() if repo.private], "text": text, "token_crcs": crcs}
    expected |= {"rates": [row["lr"] for row in rows()[5:]], "losses": [row["loss"] for row in rows()[5:]]}
    (out / "expected.json").write_text(json.dumps(expected))
    with tarfile.open(Path(__file__).with_name(f"{make.__name__}.tar.xz"), "w:xz") as archive:
        archive.add(out, ".")
    shutil.rmtree(out)
