"""Sends a run's newest checkpoint to the Hub: the private repo first, and then the commit that makes it the run."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nanogpt.errors import UserError
from nanogpt.hub import history
from nanogpt.hub.choice import Choice, choose, require_not_behind
from nanogpt.hub.pull import fetch_parts
from nanogpt.hub.remote import Remote, ensure_model_repo, ensure_private_repo, inspect
from nanogpt.hub.repos import SQUASH_MARK, SQUASH_NOTE, Repo
from nanogpt.store import checkpoint, inventory, last_start, metrics, privacy, scores, stages
from nanogpt.store.checkpoint import ALL_FILES, Checkpoint
from nanogpt.store.inventory import Files, Part, named
from nanogpt.store.live import Activity
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder

NOTES_INTERVAL = 600.0  # seconds between two commits of the log and the samples alone, while a Start goes on
CARD_INPUTS = ("README.md", "results.json", scores.FILE)  # the next card is made from the repo's last
_PRIVATE_CARD = """---
viewer: false
---
Keep this repo private. It holds the data, base model and log of the nanogpt run in `{}`,
so that the model's own repo is safe to make public. The run cannot be trained on an empty disk without it.
"""

# (folder, run name, record, the record that the repo holds) -> the names of the files written
CardWriter = Callable[[Path, str, Record, Record | None], list[str]]


class Pushed(NamedTuple):
    step: int
    is_public: bool
    exposure: str | None


def push(run: RunFolder, repo: str, write_card: CardWriter, ending: Activity | None = None) -> Pushed:
    """Upload whatever the Hub lacks. `ending` is how the Start ends, if this is its last push.

    Lineages are compared first, so a retry is safe after a commit that timed out but landed.
    """
    with checkpoint.snapshot(run) as newest:
        record, folder = newest.record, newest.folder
        remote = inspect(repo, record) or ensure_model_repo(run, repo, None)
        require_not_behind(repo, record, remote.record)
        remote = ensure_private_repo(remote, newest)
        model, parts = remote.model, inventory.parts(newest)

        model.download(CARD_INPUTS, folder)
        results = inventory.add_results(run, newest)
        public, withheld = privacy.divide(newest)
        card = named(folder, write_card(folder, run.name, public.record, remote.record))
        if sum(1 for _ in metrics.rows_after(folder / metrics.FILE, 0)) < record.step:
            card[metrics.FILE] = results.pop(metrics.FILE)  # with gaps, it is no reason to replace the repo's
        changed = _differing(model, named(folder, public.files) | results)
        changed |= _parts_to_send(run, newest, remote, model, [part for part in parts if not part.is_private])
        stale = _stale(model, public, parts)
        is_whole = not (changed or stale) and model.files.keys() >= card.keys()

        exposure = history.exposure(remote, record)
        if remote.private:
            files = _parts_to_send(run, newest, remote, remote.private, [part for part in parts if part.is_private])
            files |= _private_notes(run, newest, remote, withheld, ending, has_news=bool(files) or not is_whole)
            if exposure:
                files |= _differing(remote.private, history.write(exposure, folder))
            commit_private(remote, files, f"Step {record.progress}")
        if not is_whole:
            is_ahead = choose(record, remote.record) is Choice.PUSH
            reason = "" if is_ahead else ", scored" if changed.keys() == {scores.FILE} else ", repaired"
            model.commit({**changed, **card, **_mark(run, remote)}, stale, f"Step {record.progress}{reason}")
    return Pushed(record.step, not model.is_private, history.tidy(run, remote, exposure, f"Step {record.step:,}"))


def commit_private(remote: Remote, files: Files, message: str) -> None:
    if (private := remote.private) and files:
        card = {} if "README.md" in private.files else {"README.md": _PRIVATE_CARD.format(remote.model.id).encode()}
        private.commit({**files, **card}, [], message)
        history.squash_private(private, message)


def _differing(repo: Repo, files: Files) -> Files:
    return {name: path for name, path in files.items() if not repo.holds(name, path)}


def _parts_to_send(run: RunFolder, snapshot: Checkpoint, remote: Remote, repo: Repo, parts: list[Part]) -> Files:
    """One that this disk has lost may still be in the other repo, as after a change of `share_data`."""
    files: Files = {}
    for part in parts:
        is_there = bool(part.among(repo.files))
        if _differing(repo, part.files_in(run.folder)) or not is_there:
            if not fetch_parts(run, [part], [] if is_there else remote.repos):
                files |= part.files_in(run.folder)
            elif part.is_needed and not is_there:
                raise UserError(
                    f"The run's {part.title} is missing or damaged, here and on the Hub. Restore {part.name}."
                )
        if is_there or part.name in files:
            files |= part.companions_in(snapshot)
    return _differing(repo, files)


def _stale(model: Repo, public: Checkpoint, parts: list[Part]) -> list[str]:
    """Our own files in the model repo that the run no longer has, or that are private."""
    kept = {*public.files, *(name for part in parts for name in (part.name, *part.companions_in(public)))}
    private = {last_start.FILE, *(part.name for part in parts if part.is_private)}
    in_a_checkpoint = (name for name in model.files if re.sub(rf"^{stages.FOLDER}/step-\d+/", "", name) in ALL_FILES)
    return sorted({*in_a_checkpoint} - kept | private & model.files.keys())


def _private_notes(
    run: RunFolder, snapshot: Checkpoint, remote: Remote, withheld: Files, ending: Activity | None, *, has_news: bool
) -> Files:
    """What the record lacks goes at once. The log and the samples go with it, at a Start's end, and now and then."""
    private, status = remote.private, run.live.hub.read()
    assert private is not None
    last_start.write(run, snapshot.folder, ending)
    if snapshot.record.is_redacted:  # this disk never had them, so must not replace them
        withheld = {name: path for name, path in withheld.items() if name not in private.files}
    notes = _differing(private, withheld | named(snapshot.folder, [last_start.FILE]))
    is_due = ending or last_start.FILE not in private.files or time.time() - private.modified > NOTES_INTERVAL
    # A Start that had nothing to do leaves the repos alone.
    did_something = ending and ((status and status.owes_push) or ending.state in ("out_of_quota", "failed"))
    return notes if notes.keys() & {privacy.WITHHELD, privacy.SCORES} or (has_news and is_due) or did_something else {}


def _mark(run: RunFolder, remote: Remote) -> dict[str, bytes]:
    status = run.live.hub.read()
    is_ours = remote.record is None and status and status.created and status.repo == remote.model.id
    return {SQUASH_MARK: SQUASH_NOTE} if is_ours else {}
