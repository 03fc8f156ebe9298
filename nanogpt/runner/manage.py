"""Forks and deletes runs."""

import shutil
import tempfile
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from nanogpt.errors import UserError
from nanogpt.hub import catalog
from nanogpt.hub import repos as hub
from nanogpt.hub.catalog import Entry
from nanogpt.hub_client import hub as hub_api
from nanogpt.hub_client import hub_errors
from nanogpt.model.adapter import Base
from nanogpt.store import checkpoint, lock, metrics, named_data, stages
from nanogpt.store.record import VALIDATION_FILE, Record
from nanogpt.store.run import RunFolder

_NOT_INHERITED = {"hub": None, "share_data": False}  # both were chosen for the parent's repo


def fork(name: str, child: RunFolder) -> None:
    """Copy a run's newest checkpoint, with its optimizer and its place in the data, to a run with no Hub repo."""
    home = child.folder.parent
    if checkpoint.folders(child) or catalog.repo_named(child.name, home):
        raise UserError(f"There is a run called {child.name} already. Choose another name.")
    if child.folder.is_file() or any(child.folder.glob("[!.]*")):
        raise UserError(f"{child.folder} holds something else, and was left alone. Choose another name.")
    parent = catalog.open_run(name, home)
    with checkpoint.snapshot(parent) as newest, lock.new_run(child) as holder:
        record = _forked(newest.record).saved_by(holder.start_id)
        sources = record.data.sources
        data = [f"{child.data.name}/{file}" for file in (VALIDATION_FILE, *(s.copy_name for s in sources)) if file]
        _copy(parent.folder, child.folder, [parent.metrics.name, *data])
        metrics.truncate(child.metrics, record.step)
        named_data.allow(child, [source for source in sources if named_data.may_read(parent, source)])
        if record.settings.lora_rank and (base := Base.of(newest.folder)).is_kept:
            frozen = base.locate(newest.folder)  # large, and never written to, so its files are shared
            checkpoint.link(frozen, base.kept_in(child.folder), [file.name for file in frozen.iterdir()])
        _copy(newest.folder, child.folder, stages.gather(newest, parent))
        with checkpoint.scratch(child, "save") as copy:  # last, because a folder with a checkpoint is a run
            _copy(newest.folder, copy, newest.files)
            checkpoint.amend(child, replace(newest, folder=copy, trained_at=None), record)
    child.log(f"Forked from {parent.name} at step {record.step:,}.")


def _forked(record: Record) -> Record:
    """With an id of its own, the parent's repo refuses it as another run."""
    asked = {key: value for key, value in record.asked.items() if key not in _NOT_INHERITED}
    settings = record.settings.changed(**_NOT_INHERITED)
    return record.replace(id=uuid.uuid4().hex, lineage={}, settings=settings, asked=asked)


def _copy(source: Path, target: Path, names: list[str]) -> None:
    for name in names:
        if (source / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)


class OnlyOnHub(UserError):
    """Each front end adds its own way to ask for the repo's deletion."""


@dataclass(frozen=True)
class Deletion:
    """What deleting a run would remove. It is worked out first, so that the user can be asked."""

    name: str
    folder: RunFolder | None
    repo: str | None  # None if it is left alone
    has_repo: bool
    question: str

    @classmethod
    def of(cls, name: str, home: Path | None = None, *, with_hub: bool = False) -> "Deletion":
        [entry] = catalog.find([name], home)
        name, run = entry.summary.run, entry.folder
        if run and (holder := lock.holder(run)):
            raise UserError(f"{name} is being trained by {holder.who}, so it was not deleted. Stop it first.")
        if not (run or with_hub):
            raise OnlyOnHub(f"{name} is only on the Hub, in {entry.summary.hub_repo}.")
        repo = _own_repo(entry) if with_hub else None
        return cls(name, run, repo, entry.summary.hub_repo is not None, _question(entry, repo))

    @property
    def report(self) -> str:
        return f"Deleted {self.name} and {self.repo}." if self.repo else f"Deleted {self.name} from this disk."

    def carry_out(self) -> None:
        """The repo goes first: if the Hub refuses, nothing is lost."""
        if self.folder is None:
            self._delete_repo()
            return
        folder = self.folder.folder
        with lock.hold(self.folder, ""), tempfile.TemporaryDirectory(dir=folder.parent, prefix=".deleted-") as trash:
            self._delete_repo()
            folder.rename(Path(trash, folder.name))  # no reader sees half of it, and a link is not followed

    def _delete_repo(self) -> None:
        if self.repo:
            with hub_errors(f"the deletion of {self.repo}"):
                hub_api().delete_repo(self.repo)


def _own_repo(entry: Entry) -> str | None:
    """A record can name any repo, so the repo itself must show that it holds this run."""
    name, repo = entry.summary.run, entry.summary.hub_repo
    if entry.record is None:
        raise UserError(f"{name} cannot be read, so no repo is deleted for it. Do that on the Hub's website.")
    if repo is None:
        return None
    remote = hub.inspect_repo(repo, None)
    if not (remote and remote.record and remote.record.id == entry.record.id):
        raise UserError(
            f"The Hub does not show {name} in {repo}, so nothing was deleted. Delete it from this disk alone."
        )
    return repo


def _question(entry: Entry, deleted_repo: str | None) -> str:
    facts, run = entry.summary, entry.folder
    what = f"{facts.run} (step {facts.step:,})" if entry.record else facts.run
    if deleted_repo:
        places = f"from this disk, and its Hub repo {deleted_repo}" if run else f"and its Hub repo {deleted_repo}"
        return f"Delete {what} {places}? This cannot be undone."
    if run and run.folder.is_symlink():
        then = f"It is a link, and its files stay in {run.folder.resolve()}."
    elif facts.hub_repo and facts.hub_step is not None:
        lost = f", which has only step {facts.hub_step:,}" * (facts.hub_step < facts.step)
        then = f"It stays in the Hub repo {facts.hub_repo}{lost}."
    else:
        then = "No copy on the Hub is known, so this cannot be undone."
    return f"Delete {what} from this disk? {then}"
