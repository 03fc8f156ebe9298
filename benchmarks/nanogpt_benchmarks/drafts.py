"""Throwaway runs for measuring. They keep their preset's shape on any data, with or without a network."""

from dataclasses import replace
from pathlib import Path

from nanogpt.backends.local import Backend
from nanogpt.config.settings import Overrides
from nanogpt.errors import Notify
from nanogpt.runner import create
from nanogpt.runner.create import Draft
from nanogpt.store import lock
from nanogpt.store.run import RunFolder
from nanogpt.train import estimates


def full_size_draft(overrides: Overrides, backend: Backend, folder: Path, notify: Notify) -> Draft:
    """A vocabulary that came out short is padded, since the head's size is a large part of a step's cost.

    It is short if GPT-2's tokenizer cannot be downloaded, or if a BPE is trained on little text.
    """
    rough, pretrained = create.plan_without_data(overrides, backend)
    wanted = rough.settings
    pinned = {} if pretrained else wanted.model_dump(include={"preset", "batch_size", "eval_every", "ngram_rows"})
    new = create.draft(pinned | dict(overrides), backend, folder, notify)
    got = new.record.settings
    if new.pretrained or got.tokenizer not in ("bytes", "bpe"):
        return new
    if wanted.tokenizer == "bytes" or got.vocab_size >= wanted.vocab_size:
        return new
    notify(f"The vocabulary is padded to {wanted.vocab_size:,}, so that a step costs what it usually does.")
    padded = got.changed(vocab_size=wanted.vocab_size)
    return replace(new, record=new.record.replace(settings=padded, parameters=estimates.count_parameters(padded)))


def save_draft(run: RunFolder, new: Draft) -> None:
    """Step 0 of `run`, whose data folder must hold the draft's files."""
    with lock.hold(run, "") as holder:
        create.create(run, new, holder.start_id)
