"""Pushes a run's newest checkpoint to the Hub. A Start does so from a thread, so that no outage stops training."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import get_token
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, stop_after_delay, wait_chain, wait_fixed

from nanogpt.errors import Unreachable, UserError, explain
from nanogpt.export import card
from nanogpt.hub import history, last_start
from nanogpt.hub.choice import Choice, Diverged, choose, require_not_behind
from nanogpt.hub.pull import fetch_parts, pull_notes
from nanogpt.hub.remote import Remote, account, ensure_model_repo, ensure_private_repo, inspect, look_private, peek
from nanogpt.hub.repos import SQUASH_MARK, SQUASH_NOTE, Repo
from nanogpt.store import checkpoint, inventory, lock, metrics, privacy, report, scores, stages
from nanogpt.store.checkpoint import ALL_FILES, Checkpoint
from nanogpt.store.inventory import Files, Part, named
from nanogpt.store.live import Activity, Elsewhere, HubStatus
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder

PUSH_INTERVAL = 60.0  # seconds; the Hub allows only a few hundred commits an hour
NOTES_INTERVAL = 600.0  # seconds between two commits of the log and the samples alone, while a Start goes on
RETRY_WAITS = (1, 2, 4, 8, 15, 30, 60)  # seconds; the last repeats
LAST_ATTEMPTS = 5  # once training has ended, or as many as begin within
LAST_SECONDS = 30.0
CHECK_SECONDS = 5.0  # how long a chunk waits for a look at the repo


def has_token() -> bool:
    """Without one, a run that exists goes on without its mirror."""
    return get_token() is not None


def update_status(run: RunFolder, repo: str, **changes: object) -> None:
    old = run.live.hub.read()
    base = old if old and old.repo == repo else HubStatus(repo=repo)
    run.live.hub.write(base.model_copy(update=changes))


def note_seen(run: RunFolder, remote: Remote) -> None:
    """Put what the Hub was found to hold into the live status."""
    if record := remote.record:
        repo, is_public = remote.model.id, not remote.model.is_private
        update_status(run, repo, step=record.step, is_public=is_public, problem=None, diverged=False)
        warning = history.unasked_exposure(remote)
        with suppress(UserError):
            if warning and repo.partition("/")[0] == account():
                update_status(run, repo, exposure=warning, is_outdated=True)
        if remote.private and history.FILE in remote.private.files:  # a push finds out whether that still holds
            update_status(run, repo, is_outdated=True)


def note_elsewhere(run: RunFolder, record: Record) -> bool:
    """Put into the live status whether another machine trains the run. Returns whether the Hub is ahead of the disk."""
    if not (record.settings.hub and has_token()):
        return False
    remote = peek(record.settings.hub, CHECK_SECONDS)
    if (theirs := remote.record) is None or theirs.id != record.id:
        return False
    remote = replace(remote, private=look_private(remote.model.id, record))
    if claim := last_start.live_claim(remote):
        until = time.time() + last_start.lease_left(remote)
        run.live.elsewhere.write(Elsewhere(place=claim.place, step=theirs.step, until=until))
    else:
        run.live.elsewhere.path.unlink(missing_ok=True)
    return choose(record, theirs) is Choice.PULL


def push(run: RunFolder, repo: str, ending: Activity | None = None) -> None:
    """One attempt, whose outcome goes into the live status. `ending` is how the Start ends, if this is its last.

    Lineages are compared first, so a retry is safe after a commit that timed out but landed.
    """
    settled = {"owes_push": False} if ending or not lock.holder(run) else {}
    try:
        with checkpoint.snapshot(run) as newest:
            record = newest.record
            remote = inspect(repo, record) or ensure_model_repo(run, repo, None)
            require_not_behind(repo, record, remote.record)
            remote = ensure_private_repo(remote, newest)
            exposed = history.exposure(remote, record)
            _upload(run, newest, remote, exposed, ending)
        warning = history.tidy(run, remote, exposed, f"Step {record.step:,}")
    except Exception as error:
        update_status(run, repo, problem=explain(error), diverged=isinstance(error, Diverged))
        raise
    settled |= {"is_public": not remote.model.is_private, "diverged": False, "is_outdated": False}
    update_status(run, repo, step=record.step, exposure=warning, problem=None, **settled)


def _upload(
    run: RunFolder, snapshot: Checkpoint, remote: Remote, exposed: history.Exposure | None, ending: Activity | None
) -> None:
    """Whatever the Hub lacks: to the private repo first, and then in the commit that makes it the run."""
    record, folder, model, parts = snapshot.record, snapshot.folder, remote.model, inventory.parts(snapshot)
    model.download(card.INPUTS, folder)
    pull_notes(run, remote)  # another machine's, which this push must not replace
    results = inventory.add_results(run, snapshot)
    public, withheld = privacy.divide(snapshot)
    results = {name: path for name, path in results.items() if name not in withheld}
    riders = named(folder, card.write(folder, run.name, public.record, remote.record))  # no reason for a commit
    if sum(1 for _ in metrics.rows_after(folder / metrics.FILE, 0)) < record.step:
        riders[metrics.FILE] = results.pop(metrics.FILE)  # it has gaps
    changed = _differing(model, named(folder, public.files) | results)
    changed |= _parts_to_send(run, snapshot, remote, model, [part for part in parts if not part.is_private])
    stale = _stale(model, public, parts)
    is_whole = not (changed or stale) and model.files.keys() >= riders.keys()

    if private := remote.private:
        files = _parts_to_send(run, snapshot, remote, private, [part for part in parts if part.is_private])
        notes = _private_notes(run, record, private, withheld, ending, has_news=bool(files) or not is_whole)
        if exposed and exposed.commit == model.head:  # the commit below removes the evidence from the head
            notes[history.FILE] = exposed.model_dump_json().encode()
        remote.commit_private({**files, **notes}, f"Step {record.progress}")
    if not is_whole:
        status = run.live.hub.read()
        is_ours = remote.record is None and status and status.created and status.repo == model.id
        mark = {SQUASH_MARK: SQUASH_NOTE} if is_ours else {}
        is_ahead = choose(record, remote.record) is Choice.PUSH
        reason = "" if is_ahead else ", scored" if changed.keys() <= {scores.FILE, report.FILE} else ", repaired"
        model.commit({**changed, **riders, **mark}, stale, f"Step {record.progress}{reason}")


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
    run: RunFolder, record: Record, private: Repo, withheld: Files, ending: Activity | None, *, has_news: bool
) -> dict[str, Path | bytes]:
    """What the record lacks goes at once. The log and the samples go with it, at a Start's end, and now and then."""
    if record.is_redacted:  # this disk never had them, so must not replace them
        withheld = {name: path for name, path in withheld.items() if name not in private.files}
    notes, status = _differing(private, withheld), run.live.hub.read()
    is_due = ending or last_start.FILE not in private.files or time.time() - private.modified > NOTES_INTERVAL
    # A Start that had nothing to do leaves the repos alone.
    did_something = ending and ((status and status.owes_push) or ending.state in ("out_of_quota", "failed"))
    if notes.keys() - {privacy.SAMPLES} or (has_news and is_due) or did_something:
        return {**notes, last_start.FILE: last_start.content(run, ending)}
    return {}


class Mirror:
    def __init__(self, run: RunFolder, repo: str) -> None:
        self.run, self.repo = run, repo
        self.problem: str | None = None  # why the last push failed
        self._is_outage = False
        self._ending: Activity | None = None
        self._pending, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._loop, name="hub mirror", daemon=True)
        self._thread.start()

    def offer(self) -> None:
        """Tell the thread that there is a new checkpoint."""
        self._pending.set()

    def check(self, record: Record) -> None:
        """Raise if another machine has pushed to the repo, so that no GPU time goes into a copy that has parted."""
        try:
            on_hub = None if self._is_outage else peek(self.repo, CHECK_SECONDS).record
        except UserError:
            return  # the next push reports it
        require_not_behind(self.repo, record, on_hub)

    def close(self, ending: Activity) -> None:
        """Push at once, with the Start's ending, and wait until that has worked or has been given up."""
        self._ending = ending
        self._closing.set()
        self._pending.set()
        self._thread.join()

    def _loop(self) -> None:
        def push_unless_closing() -> None:
            if not self._closing.is_set():
                self._push()

        while not self._closing.is_set():
            self._pending.wait()
            self._pending.clear()
            _retrying(sleep=self._closing.wait)(push_unless_closing)
            self._closing.wait(PUSH_INTERVAL)
        _retrying(stop=stop_after_attempt(LAST_ATTEMPTS) | stop_after_delay(LAST_SECONDS))(self._push)

    def _push(self) -> None:
        """Raises only a failure that is worth retrying."""
        try:
            push(self.run, self.repo, self._ending)
            self.problem, self._is_outage = None, False
        except Exception as error:
            self.problem, self._is_outage = explain(error), isinstance(error, Unreachable)
            if self._is_outage:
                raise


def _retrying(**options: Any) -> Retrying:
    wait = wait_chain(*map(wait_fixed, RETRY_WAITS))
    return Retrying(
        retry=retry_if_exception_type(Unreachable), wait=wait, retry_error_callback=lambda _: None, **options
    )
