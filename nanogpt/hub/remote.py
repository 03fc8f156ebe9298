"""A run on the Hub: a model repo that is safe to make public, and a private dataset repo for all that is not."""

import functools
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import errors, get_token

from nanogpt.errors import Unreachable, UserError
from nanogpt.hub.repos import MAX_COMMITS, SQUASH_MARK, Repo
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.store import inventory, privacy
from nanogpt.store.checkpoint import MANIFEST, OPTIMIZER, RECORD, Checkpoint, Damaged
from nanogpt.store.formats import FORMAT
from nanogpt.store.live import HubStatus
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder


@dataclass(frozen=True)
class Remote:
    model: Repo
    record: Record | None = None  # the last that was pushed, as the model repo has it; None while that is empty
    format: int = FORMAT
    private: Repo | None = None  # None until it is made, and for anyone but its owner

    @property
    def repos(self) -> list[Repo]:
        return [self.private, self.model] if self.private else [self.model]

    @property
    def is_readable(self) -> bool:
        """Whether `record` is the head's, and not that of an earlier commit."""
        with suppress(Damaged):
            return bool(checkpoint_at(self.model.id, self.model.head))
        return False

    def lacks(self, current: Checkpoint) -> list[str]:
        """The titles of the parts that the run needs, and that only this disk has."""
        names = [name for repo in self.repos for name in repo.files]
        return [part.title for part in inventory.parts(current) if part.is_needed and not part.among(names)]


def private_repo_id(repo: str, run_id: str) -> str:
    """With the run's id in it, it is never a dataset of the owner's own, nor what an earlier run has left."""
    owner, _, name = repo.partition("/")
    return f"{owner}/{name[:80].rstrip('.-')}-private-{re.sub(r'[^0-9a-z]', '', run_id)[:6] or 'run'}"


def inspect(repo: str, local: Record | None = None) -> Remote | None:
    """None if the Hub answers that there is no such repo. Raises if it holds anything but the run `local`."""
    if (model := Repo.look(repo)) is None:
        return None
    last = _last_checkpoint(model) if model.files.keys() & {MANIFEST, RECORD, OPTIMIZER} else None
    if last is None and {MANIFEST, RECORD} <= model.files.keys():
        raise UserError(f"The run in {repo} is damaged. Undo its last commit, or choose another repo.")
    others = model.files.keys() - {".gitattributes", SQUASH_MARK}
    if others == {"README.md"} and not _has_text(model.read("README.md")):  # as the Hub's website makes a repo
        others = set()
    if (last is None and others) or (last and local and last.record.id != local.id):
        holds = "another run" if last else f"something else ({min(others)})"
        raise UserError(f"{repo} already holds {holds}, and was left alone. Choose a new or empty repo.")
    known = last.record if last else local
    private = look_private(repo, known) if known else None
    return Remote(model, last.record, last.format, private) if last else Remote(model, private=private)


def look_private(repo: str, record: Record) -> Repo | None:
    return Repo.look(private_repo_id(repo, record.id), "dataset") if get_token() else None


def ensure_model_repo(run: RunFolder, repo: str, remote: Remote | None) -> Remote:
    """Make sure that it exists, and that the token may write to it."""
    if remote:
        remote.model.check_writable()
        return remote
    made = Repo.create(repo)
    run.live.hub.write(HubStatus(repo=repo, created=True))
    return Remote(made)


def ensure_private_repo(remote: Remote, current: Checkpoint) -> Remote:
    """A run that needs nothing private to go on does without one, if the token may not make it."""
    record, private = current.record, remote.private
    try:
        name = private_repo_id(remote.model.id, record.id)
        private = private or Repo.look(name, "dataset") or Repo.create(name, "dataset")
    except UserError as error:
        has_needed = any(part.is_private and part.is_needed for part in inventory.parts(current))
        if isinstance(error, Unreachable) or has_needed or record.set_aside or privacy.redact(record)[1]:
            raise
        return remote
    if not private.is_private:
        raise UserError(
            f"The dataset repo {private.id} is public, and it is where this run keeps your data and its log. "
            "Nothing was sent. Make it private again."
        )
    return replace(remote, private=private)


@functools.lru_cache(maxsize=256)
def checkpoint_at(repo: str, revision: str | None) -> Checkpoint:
    """Its record and manifest alone; its folder is gone."""
    with tempfile.TemporaryDirectory() as folder:
        with hub_errors(repo), suppress(errors.RemoteEntryNotFoundError):
            for name in (MANIFEST, RECORD):
                hub().hf_hub_download(repo, name, revision=revision, local_dir=folder)
        try:
            return Checkpoint.read(Path(folder))
        except Damaged:
            raise damaged(repo) from None


def damaged(repo: str) -> Damaged:
    return Damaged(f"The run in {repo} is damaged. Undo its last commit there.")


def _last_checkpoint(model: Repo) -> Checkpoint | None:
    """If the head's record is deleted or changed, an earlier one tells whose run this is, and how far it had come."""
    with suppress(Damaged):
        return checkpoint_at(model.id, model.head)
    for commit in model.commits()[1 : 2 * MAX_COMMITS]:
        with suppress(Damaged):
            return checkpoint_at(model.id, commit)
    return None


def _has_text(card: bytes) -> bool:
    """Whether it holds more than YAML front matter."""
    return bool(re.sub(rb"\A---.*?\n---", b"", card, flags=re.DOTALL).strip())
