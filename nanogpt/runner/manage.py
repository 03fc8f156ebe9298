"""Forks and deletes runs."""

import shutil
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path

from nanogpt.errors import Unreachable, UserError
from nanogpt.hub import catalog, history, mirror
from nanogpt.hub.catalog import Entry
from nanogpt.hub.choice import Choice, choose
from nanogpt.hub.pull import complete
from nanogpt.hub.remote import inspect, look_private
from nanogpt.hub.repos import Repo
from nanogpt.store import checkpoint, inventory, lock, metrics, named_data
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder
from nanogpt.store.run import home as default_home

_NOT_INHERITED = {"hub": None, "share_data": False}  # both were chosen for the parent's repo
_LIVE_FILES = (".lock*", ".*.json", ".stop", ".scratch-*", ".partial-*")  # all that a Start leaves which made nothing


def fork(name: str, child: RunFolder) -> None:
    """Copy a run's newest checkpoint, with its optimizer and its place in the data, to a run with no Hub repo."""
    home = child.folder.parent
    checkpoint.sweep(home)
    if checkpoint.folders(child) or lock.holder(child) or catalog.repo_named(child.name, home):
        raise UserError(f"There is a run called {child.name} already. Choose another name.")
    if child.folder.is_file() or not all(any(map(path.match, _LIVE_FILES)) for path in child.folder.glob("*")):
        raise UserError(f"{child.folder} holds something else, and was left alone. Choose another name.")
    parent = catalog.open_run(name, home)
    with checkpoint.snapshot(parent) as newest, checkpoint.scratch_beside(child) as new:
        record = _forked(newest.record)
        parts = inventory.parts(replace(newest, record=record))
        complete(parent, newest.record, (part for part in parts if part.is_needed or part.is_lazy))
        shared = [part for part in parts if part == inventory.base_part(newest)]  # large, and never written to
        checkpoint.link_files(inventory.on_disk(parent, newest, shared), new.folder)
        _copy(inventory.on_disk(parent, newest, (part for part in parts if part not in shared)), new.folder)
        converted = (f"{parent.data.name}/{source.copy_name}" for source in record.data.sources if not source.kept)
        _copy(inventory.named(parent.folder, [metrics.FILE, *converted]), new.folder)
        metrics.truncate(new.metrics, record.step)
        named_data.allow(new, [source for source in record.data.sources if named_data.may_read(parent, source)])
        with checkpoint.scratch(new, "save") as copy:
            _copy(inventory.named(newest.folder, newest.files), copy)
            checkpoint.amend(new, replace(newest, folder=copy, trained_at=None), record)
        new.log(f"Forked from {parent.name} at step {record.step:,}.")
        shutil.rmtree(child.folder, ignore_errors=True)
        new.folder.rename(child.folder)


def _forked(record: Record) -> Record:
    """With an id of its own, the parent's repo refuses it as another run."""
    asked = {key: value for key, value in record.asked.items() if key not in _NOT_INHERITED}
    settings = record.settings.changed(**_NOT_INHERITED)
    own = record.replace(
        id=uuid.uuid4().hex, lineage={}, settings=settings, asked=asked, set_aside={}, is_redacted=False
    )
    return own.saved_by(uuid.uuid4().hex[:12])


def _copy(files: inventory.Files, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name, path in files.items():
        if path.exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / name)


class OnlyOnHub(UserError):
    """Each front end adds its own way to ask for the repo's deletion."""


@dataclass(frozen=True)
class Deletion:
    """What deleting a run would remove. It is worked out first, so that the user can be asked."""

    name: str
    folder: RunFolder | None
    repos: tuple[str, ...]  # the model repo and then the private one; none if the Hub is left alone
    has_repo: bool
    question: str
    _found: tuple[Repo, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, name: str, home: Path | None = None, *, with_hub: bool = False) -> "Deletion":
        checkpoint.sweep(home or default_home())
        [entry] = catalog.find([name], home)
        name, run = entry.summary.run, entry.folder
        if run and (holder := lock.holder(run)):
            raise UserError(f"{name} is being trained by {holder.who}, so it was not deleted. Stop it first.")
        if not (run or with_hub):
            raise OnlyOnHub(f"{name} is only on the Hub, in {entry.summary.hub_repo}.")
        found = _own_repos(entry, home or default_home()) if with_hub else ()
        repos = tuple(repo.id for repo in found)
        return cls(name, run, repos, entry.summary.hub_repo is not None, _question(entry, repos), found)

    @property
    def report(self) -> str:
        return f"Deleted {' and '.join([self.name, *self.repos])}{'' if self.repos else ' from this disk'}."

    def carry_out(self) -> None:
        """The repos go first: if the Hub refuses, the disk's copy is not lost."""
        if self.folder is None:
            self._delete_repos()
            return
        with lock.hold(self.folder, ""), checkpoint.scratch_beside(self.folder) as trash:
            self._delete_repos()
            self.folder.folder.rename(trash.folder)  # no reader sees half of it, and a link is not followed

    def _delete_repos(self) -> None:
        """The private one first, because it is found through the other."""
        for repo in self._found:
            repo.check_writable()
        for repo in reversed(self._found):
            repo.delete()


def _own_repos(entry: Entry, home: Path) -> tuple[Repo, ...]:
    """A record can name any repo, so the repo itself must show that it holds this run."""
    name, repo = entry.summary.run, entry.summary.hub_repo
    if entry.record is None:
        raise UserError(f"{name} cannot be read, so no repo is deleted for it. Do that on the Hub's website.")
    if repo is None:
        return ()
    remote = inspect(repo)
    if remote is None and mirror.has_token():  # as after a deletion that was killed
        return tuple(filter(None, [look_private(repo, entry.record)]))
    if not (remote and remote.is_of(entry.record.id)):
        raise UserError(
            f"The Hub does not show {name} in {repo}, so nothing was deleted. Delete it from this disk alone."
        )
    if children := history.runs_that_pin(repo, home):
        raise UserError(
            f"{repo} holds the only copy of the base model of {', '.join(children)}, so nothing was deleted. "
            "Start that once, which gives it a copy of its own."
        )
    return tuple(reversed(remote.repos))


def _question(entry: Entry, deleted: tuple[str, ...]) -> str:
    facts, run = entry.summary, entry.folder
    what = f"{facts.run} (step {facts.step:,})" if entry.record else facts.run
    if deleted:
        on_hub = inspect(deleted[0])
        step = f" (step {on_hub.record.step:,})" if on_hub and on_hub.record else ""
        repos = " and ".join([f"{deleted[0]}{step}", *deleted[1:]])
        return f"Delete {what} {'from this disk, and' if run else 'and'} its Hub repo {repos}? This cannot be undone."
    if run and run.folder.is_symlink():
        return f"Delete {what} from this disk? It is a link, and its files stay in {run.folder.resolve()}."
    return f"Delete {what} from this disk? {_what_stays(run, facts.hub_repo)}"


def _what_stays(run: RunFolder | None, repo: str | None) -> str:
    """As the Hub tells it now. Another machine may have pushed since this one last did."""
    current = checkpoint.latest(run) if run and repo else None
    if not (current and repo):
        return "No copy on the Hub is known, so this cannot be undone."
    try:
        remote = inspect(repo, current.record)
    except Unreachable:
        return f"The Hub cannot be reached, so it is not known what {repo} holds, and this may not be undone."
    except UserError:
        remote = None
    if not (remote and remote.record and remote.is_readable):
        return f"The Hub does not show it in {repo}, so this cannot be undone."
    choice, step = choose(current.record, remote.record), remote.record.step
    if lacking := remote.lacks(current):
        return f"The Hub repo {repo} has step {step:,}, but not the run's {lacking[0]}, so that is lost."
    if choice is Choice.ASK:
        return f"The Hub repo {repo} has step {step:,}, which was trained apart from it, so this disk's model is lost."
    differs = f", which has {'only ' * (step < current.record.step)}step {step:,}" * (step != current.record.step)
    return f"It stays in the Hub repo {repo}{differs}."
