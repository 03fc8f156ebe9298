"""Brings a run to where it can train: from the disk, from the Hub, or from nothing."""

import shutil
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

from nanogpt import units
from nanogpt.backends import events
from nanogpt.backends.events import TrainRequest, Waiting
from nanogpt.backends.local import Backend
from nanogpt.errors import Notify, Remedy, UserError
from nanogpt.hub import last_start, mirror
from nanogpt.hub.choice import Choice, choose
from nanogpt.hub.pretrained import fetch_base
from nanogpt.hub.pull import complete
from nanogpt.hub.remote import Remote, ensure_model_repo, inspect
from nanogpt.plan import growth
from nanogpt.plan.phases import More, describe_more
from nanogpt.runner import create
from nanogpt.runner.additions import with_additions
from nanogpt.runner.changes import lengthened, save_changes
from nanogpt.runner.overrides import reconcile
from nanogpt.runner.recovery import Recovered, recover, through_an_outage
from nanogpt.store import checkpoint, corrections, inventory, lock, metrics, named_data
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.live import SavePoint
from nanogpt.store.record import PRIVATE, Record
from nanogpt.store.run import RunFolder
from nanogpt.store.validation import check_data, readable_data
from nanogpt.train.compiler import Stopped

WATCH_SECONDS = 10.0  # between two looks at a run that another machine may be training


class Opened(NamedTuple):
    current: Checkpoint
    repo: str | None  # to push to


def open_run(
    request: TrainRequest, backend: Backend, start_id: str, notify: Notify
) -> Generator[Waiting, None, Opened]:
    run = request.run
    more = None if request.more is None else More.parse(request.more)
    found = yield from recover(request, start_id, notify)
    current, repo, remote = found.current, found.repo, found.remote
    overrides = {**request.overrides, "hub": repo} if repo else request.overrides
    if current and request.must_be_new:
        raise UserError(f"{repo} holds a run called {run.name} already. Choose another name, or open it under Runs.")
    if current:
        record = reconcile(current.record, overrides)
        if request.time and record.finished:
            more = More(None, request.time)
        elif request.time:  # a limit in seconds may be another device's, and would cut the schedule short
            record = record.with_phase(seconds=None, is_estimate=False)
        # To ask for growth brings the first one forward. Later ones follow the rule, however often it is repeated.
        must_grow = bool(overrides.get("grow") and record.settings.grow and record.step and not record.growths)
        if more and _repeats_unpushed_phase(run, record, more):
            notify(f"The last {more} are trained, but had not reached {repo}. They are pushed now, and none are added.")
            more = None
        elif more:
            record = lengthened(record, more, backend, must_grow=must_grow)
        elif must_grow and record.phase.end is None and not current.record.settings.grow:
            record = growth.with_shape(record, growth.next_rung(record, backend.machine(record.settings.device)))
    elif more or request.add or request.errand:
        raise checkpoint.missing(run)
    else:
        yield Waiting("Reading the data")
        home, uploads = run.folder.parent, request.uploads
        new = create.draft(overrides, backend, run.data, notify, uploads, home, for_assistant=request.for_assistant)
        if new.pretrained:
            yield Waiting(f"Loading {new.pretrained.name}")
        new = create.with_weights_checked(new, notify)
        record = new.record
    backend.kind(record.settings.device)  # a device that is not there is named now
    if record.settings.grow:
        growth.require_possible(record.settings)
    if record.settings.tensorboard:
        metrics.require_tensorboard()

    may_train = not request.errand and (request.until_step is None or request.until_step > record.step)
    has_news = bool(current and (request.add or (may_train and corrections.unlearnt(run.folder, record))))
    will_train = may_train and (has_news or not record.finished)
    if repo and current and not mirror.has_token():
        notify(f"There is no Hub token, so new steps stay on this disk. With one, the next start pushes to {repo}.")
        mirror.update_status(run, repo, problem="There is no Hub token.")
        repo = None
    elif repo and found.hub_answered:
        is_done = not will_train and (record.finished or request.errand) and current and record == current.record
        try:
            with through_an_outage(run, repo, notify):
                remote = ensure_model_repo(run, repo, remote)
        except UserError:
            if not (is_done and remote and choose(record, remote.record) is Choice.SAME):
                raise
            repo = None  # a finished run of someone else's
    if repo and remote and will_train:
        with through_an_outage(run, repo, notify):
            yield from _wait_for_turn(request, remote)

    if current is None:
        named_data.allow(run, record.data.sources)
        current = create.create(run, new, start_id)
        record = current.record
    else:
        named_data.allow_named(run, record, request.overrides)
    if record.settings.lora_rank:
        yield Waiting("Fetching the base model")
        record = record.replace(base_digest=fetch_base(run, current, request.overrides.get("init_from")))
    if found.current and not request.errand and (has_news or not record.finished):
        yield Waiting("Checking the data")
        _require_private_data(run, current)
        record = (readable_data if has_news else check_data)(run, replace(current, record=record), notify)
    if has_news:
        yield Waiting("Reading the new rows")
        record = with_additions(run, replace(current, record=record), request.add, notify)
    elif more:
        notify(describe_more(current.record, record, more))
        if overrides.get("grow") and record.settings.grow and record.grown_at != record.phase.start:
            notify("The model keeps its shape, since a larger one would need more training or more data than that.")
    elif record.total_steps != current.record.total_steps:
        notify(f"The run is now {record.total_steps:,} steps long, and its rate follows the new schedule.")
    current = save_changes(run, current, record, start_id, notify)
    metrics.truncate(run.metrics, record.step)
    if repo and will_train:
        mirror.update_status(run, repo, owes_push=True)
        if remote:
            with through_an_outage(run, repo, notify):
                last_start.claim(run, remote, current)
    return Opened(current, repo)


def _repeats_unpushed_phase(run: RunFolder, record: Record, more: More) -> bool:
    """Whether this is the command of a Start that trained to its end, but failed or was killed in its last push."""
    note = run.live.hub.read()
    is_owed = note and note.owes_push and note.repo == record.settings.hub and mirror.has_token()
    return bool(is_owed and record.finished and more.made(record.phase))


def _wait_for_turn(request: TrainRequest, remote: Remote) -> Iterator[Waiting]:
    """Another machine's claim may outlive it. A commit shows that it is alive, and a long silence that it is not."""
    run, repo, heads = request.run, remote.model.id, [each.head for each in remote.repos]
    doubt, claim = last_start.seconds_in_doubt(run, remote), last_start.live_claim(remote)
    end = time.monotonic() + (0 if request.keep else doubt)
    next_look = time.monotonic() + WATCH_SECONDS
    while (left := end - time.monotonic()) > 0:
        yield Waiting(f"Waiting up to {units.duration(left)} to see whether another machine still trains this run")
        time.sleep(events.POLL_SECONDS)
        if run.live.stop_requested():
            raise Stopped
        if time.monotonic() >= min(next_look, end):
            now, next_look = inspect(repo, remote.record), time.monotonic() + WATCH_SECONDS
            if now and [each.head for each in now.repos] != heads:
                raise last_start.TrainedElsewhere(repo, f"on {claim.place if claim else 'another machine'}")


def _require_private_data(run: RunFolder, current: Checkpoint) -> None:
    record = current.record
    lacking = complete(run, record, [part for part in inventory.data_parts(record) if part.is_needed])
    if (lacking and record.is_redacted) or record.settings.system_prompt == PRIVATE:
        raise UserError(
            "This run's data is private, and only its owner's token can fetch it. The run is untouched.",
            Remedy("Use that as $token, or start a new run from this one with $init_from."),
        )


def fetch(request: TrainRequest) -> bool:
    """Bring the disk up to the Hub, and return whether the Hub answered. Creates nothing, and needs no write access."""
    run = request.run
    with lock.hold(run, request.who) as holder:
        try:
            found = _result_of(recover(request, holder.start_id, run.log))
            if current := found.current:
                save_changes(run, current, reconcile(current.record, request.overrides), holder.start_id, run.log)
        finally:
            remove_if_empty(run)
    return found.hub_answered


def _result_of(steps: Generator[Waiting, None, Recovered]) -> Recovered:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def push_again(run: RunFolder, repo: str) -> None:
    """One more attempt after a Start whose last push failed."""
    ending = None
    if (activity := run.live.activity.read()) and (saved := activity.save_point) and saved.push_problem:
        ending = activity.model_copy(update={"save_point": SavePoint(step=saved.step, repo=repo)})
    mirror.push(run, repo, ending)
    run.log(f"{repo} has caught up.")
    if ending:
        run.live.activity.write(ending)


def remove_if_empty(run: RunFolder) -> None:
    """A run that could not be made leaves no folder. One with anything of the user's in it stays."""
    ours = {run.data.name, run.log_file.name}
    if all(path.name in ours or path.name.startswith(".") for path in run.folder.iterdir()):
        for name in ("train.parquet", "validation.parquet", "validation.safetensors"):
            (run.data / name).unlink(missing_ok=True)
        if not any(run.data.glob("*")):
            shutil.rmtree(run.folder, ignore_errors=True)
