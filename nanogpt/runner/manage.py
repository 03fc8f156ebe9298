"""Forks and deletes runs."""

import shutil
import uuid
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from nanogpt.errors import Unreachable, UserError
from nanogpt.hub import catalog, history, mirror
from nanogpt.hub.catalog import Entry
from nanogpt.hub.choice import Choice, choose
from nanogpt.hub.pull import whole_files
from nanogpt.hub.remote import inspect, look_private
from nanogpt.hub.repos import Repo
from nanogpt.store import checkpoint, inventory, lock, named_data, report, scores
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder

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
        files = whole_files(parent, replace(newest, record=newest.record.replace(set_aside={})))
        files = {name: path for name, path in files.items() if name not in (scores.FILE, report.FILE)}
        if base := inventory.base_part(newest):  # large, and never written to
            checkpoint.link_files({name: files.pop(name) for name in base.among(files)}, new.folder)
        converted = (f"{parent.data.name}/{source.copy_name}" for source in record.data.sources if not source.kept)
        _copy(files | inventory.named(parent.folder, converted), new.folder)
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
    has_repo: bool
    question: str
    repos: tuple[Repo, ...] = field(compare=False)  # the private one first, because it is found through the other

    @classmethod
    def of(cls, name: str, home: Path, *, with_hub: bool = False) -> "Deletion":
        checkpoint.sweep(home)
        [entry] = catalog.find([name], home)
        name, run = entry.summary.run, entry.folder
        if run and (holder := lock.holder(run)):
            raise UserError(f"{name} is being trained by {holder.who}, so it was not deleted. Stop it first.")
        if not (run or with_hub):
            raise OnlyOnHub(f"{name} is only on the Hub, in {entry.summary.hub_repo}.")
        repos, hub_step = _own_repos(entry, home) if with_hub else ((), None)
        return cls(name, run, entry.summary.hub_repo is not None, _question(entry, repos, hub_step), repos)

    @property
    def report(self) -> str:
        deleted = " and ".join([self.name, *(repo.id for repo in reversed(self.repos))])
        return f"Deleted {deleted}{'' if self.repos else ' from this disk'}."

    def carry_out(self) -> None:
        """The repos go first: if the Hub refuses, the disk's copy is not lost."""
        with lock.hold(self.folder, "") if self.folder else nullcontext():
            for repo in self.repos:
                repo.check_writable()
            for repo in self.repos:
                repo.delete()
            if self.folder:
                with checkpoint.scratch_beside(self.folder) as trash:
                    self.folder.folder.rename(trash.folder)  # no reader sees half of it, and a link is not followed


def _own_repos(entry: Entry, home: Path) -> tuple[tuple[Repo, ...], int | None]:
    """And the step that they hold. A record can name any repo, so the repo itself must show that it holds this run."""
    name, repo = entry.summary.run, entry.summary.hub_repo
    if entry.record is None:
        raise UserError(f"{name} cannot be read, so no repo is deleted for it. Do that on the Hub's website.")
    if repo is None:
        return (), None
    remote = inspect(repo)
    if remote is None and mirror.has_token():  # as after a deletion that was killed
        return tuple(filter(None, [look_private(repo, entry.record)])), None
    if not (remote and remote.record and remote.record.id == entry.record.id):
        raise UserError(
            f"The Hub does not show {name} in {repo}, so nothing was deleted. Delete it from this disk alone."
        )
    if children := history.runs_that_pin(repo, home):
        raise UserError(
            f"{repo} holds the only copy of the base model of {', '.join(children)}, so nothing was deleted. "
            "Start that once, which gives it a copy of its own."
        )
    return tuple(remote.repos), remote.record.step


def _question(entry: Entry, deleted: tuple[Repo, ...], hub_step: int | None) -> str:
    facts, run = entry.summary, entry.folder
    what = f"{facts.run} (step {facts.step:,})" if entry.record else facts.run
    if deleted:
        step = "" if hub_step is None else f" (step {hub_step:,})"
        repos = " and ".join(repo.id + (step if repo.kind == "model" else "") for repo in reversed(deleted))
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
