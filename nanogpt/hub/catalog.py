"""Every run that has a name: those on this disk, and those that only the Hub holds."""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import SkipValidation

from nanogpt.config.settings import REPO_ID
from nanogpt.data.source import FrozenModel
from nanogpt.errors import Problem, UserError, explain
from nanogpt.hub import mirror
from nanogpt.hub.history import unasked_exposure
from nanogpt.hub.pull import pull
from nanogpt.hub.remote import Remote, hub_runs, inspect, peek
from nanogpt.store import checkpoint, lock
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.live import State
from nanogpt.store.record import Record, bits_per_byte
from nanogpt.store.run import RunFolder
from nanogpt.store.run import home as default_home
from nanogpt.store.status import status


class Summary(FrozenModel):
    """An item of `nanogpt list --json`."""

    run: str
    state: State
    is_on_disk: bool
    step: int = 0
    total_steps: int | None = None
    tokens: int = 0
    parameters: int | None = None
    val_bits_per_byte: float | None = None
    best_step: int | None = None
    best_bits_per_byte: float | None = None
    held_seconds: float = 0
    trained_at: float | None = None  # Unix time
    hub_repo: str | None = None
    hub_step: int | None = None
    # Validation would make a plain string of a `Problem`, and lose its remedy.
    problem: SkipValidation[str | None] = None  # why it cannot be read
    warning: SkipValidation[str | None] = None  # why its repo is not safe to make public


@dataclass(frozen=True)
class Entry:
    summary: Summary
    record: Record | None = None  # None if it cannot be read
    folder: RunFolder | None = None
    remote: Remote | None = None
    modified: float = 0  # orders the runs that have no `trained_at`


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]  # the last trained first
    hub_problem: Problem | None = None  # why the Hub's runs are missing

    @property
    def runs(self) -> list[Summary]:
        return [entry.summary for entry in self.entries]


def list_runs(home: Path | None = None, *, with_hub: bool = True) -> Listing:
    """It downloads no weights, and an outage of the Hub leaves the disk's runs."""
    checkpoint.sweep(home or default_home())
    try:
        return Listing(_entries(home, hub_runs() if with_hub else {}))
    except UserError as error:
        return Listing(_entries(home, {}), explain(error))


def find(names: Iterable[str], home: Path | None = None) -> Iterator[Entry]:
    """Runs by name, or by repo as OWNER/NAME. The Hub is searched only if the disk lacks one, and then once."""
    everything = functools.cache(lambda: list_runs(home))
    for name in names:
        if re.fullmatch(REPO_ID, name):
            yield next(entry for entry in _entries(home, {name: peek(name)}) if entry.remote)
        elif checkpoint.folders(run := RunFolder.named(name, home)):
            yield _on_disk(run, {})
        elif name in (known := {entry.summary.run: entry for entry in everything().entries}):
            yield known[name]
        else:
            unknown = f"There is no run {name}. The runs are: {', '.join(sorted(known)) or 'none'}."
            outage = everything().hub_problem
            raise UserError(outage.after(f"{unknown} The Hub may hold it.") if outage else unknown)


def repo_named(name: str, home: Path | None = None) -> str | None:
    """The repo of the run of that name, if only the Hub holds it."""
    runs = [] if "/" in name else list_runs(home).runs
    return next((each.hub_repo for each in runs if each.run == name and not each.is_on_disk), None)


def is_run(name: str, home: Path | None = None) -> bool:
    """On this disk, or only on the Hub."""
    return any(run.name == name for run in checkpoint.local_runs(home)) or repo_named(name, home) is not None


def open_run(name: str, home: Path | None = None) -> RunFolder:
    """The run on this disk, downloaded first if only the Hub holds it. This needs no write access."""
    [entry] = find([name], home)
    if entry.folder:
        return entry.folder
    repo, run = entry.summary.hub_repo, RunFolder.named(entry.summary.run, home)
    remote = inspect(repo) if repo else None
    if remote is None or remote.record is None:
        raise UserError(entry.summary.problem or f"There is no run in {repo}.")
    with lock.new_run(run) as holder:
        pulled = pull(run, remote)
        if (record := pulled.record).settings.hub != repo:  # the repo was renamed or duplicated
            record = record.replace(settings=record.settings.changed(hub=repo))
            checkpoint.amend(run, pulled, record.saved_by(holder.start_id))
        mirror.note_seen(run, remote)
        run.log(f"Restored step {record.step:,} from {repo}.")
    return run


def _entries(home: Path | None, remotes: dict[str, Remote | UserError]) -> list[Entry]:
    entries = [_on_disk(run, remotes) for run in checkpoint.local_runs(home)]
    mirrors = {entry.remote.model.id for entry in entries if entry.remote}
    for repo in sorted(remotes.keys() - mirrors, key=lambda repo: ("/nanogpt-" not in repo, repo)):
        name, remote = _name_for(repo, {entry.summary.run for entry in entries}), remotes[repo]
        place = {"run": name, "is_on_disk": False, "hub_repo": repo}
        if isinstance(remote, UserError):
            entries.append(Entry(Summary(**place, state="failed", problem=explain(remote))))
        elif last := remote.last:
            summary = _summary(last, remote, **place, state="finished" if last.record.finished else "paused")
            entries.append(Entry(summary, last.record, None, remote, remote.model.modified))
    return sorted(entries, key=lambda entry: (entry.summary.trained_at or 0, entry.modified), reverse=True)


def _on_disk(run: RunFolder, remotes: dict[str, Remote | UserError]) -> Entry:
    try:
        now, current = status(run), checkpoint.latest(run)
        if current is None:
            raise checkpoint.missing(run)
        modified = run.folder.stat().st_mtime
    except (UserError, OSError) as error:
        return Entry(Summary(run=run.name, state="failed", is_on_disk=True, problem=explain(error)), folder=run)
    found, note = remotes.get(now.hub_repo or ""), run.live.hub.read()
    remote = found if isinstance(found, Remote) and found.is_of(current.record.id) else None
    exposure = note.exposure if note and note.repo == now.hub_repo else None
    place = {"run": run.name, "is_on_disk": True, "hub_repo": now.hub_repo}
    summary = _summary(current, remote, **place, state=now.state, hub_step=now.hub_step, warning=exposure)
    return Entry(summary, current.record, run, remote, remote.model.modified if remote else modified)


def _summary(current: Checkpoint, remote: Remote | None, **known: Any) -> Summary:
    """What the Hub holds now overrules what is `known` of it."""
    record, trained_at = current.record, current.trained_at
    if remote and remote.last:
        trained_at = max(trained_at or 0, remote.last.trained_at or 0) or None
        known |= {"hub_step": remote.last.record.step, "warning": unasked_exposure(remote) or known.get("warning")}
    return Summary(
        step=record.step,
        total_steps=record.phase.end,
        tokens=record.tokens,
        parameters=record.parameters,
        val_bits_per_byte=record.val_bits_per_byte,
        best_step=record.best.step if record.best else None,
        best_bits_per_byte=bits_per_byte(record.best.loss, record.data.bytes_per_token) if record.best else None,
        held_seconds=record.held_seconds,
        trained_at=trained_at,
        **known,
    )


def _name_for(repo: str, taken: Collection[str]) -> str:
    """The repo's name without `nanogpt-`, and with a number if another run has that."""
    name = re.sub(r"[._-]{2,}", "-", repo.partition("/")[2].removeprefix("nanogpt-"))[:64].strip("._-") or "run"
    numbered = (f"{name[:58].rstrip('._-')}-{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)
