"""Of two copies that were trained apart, the one that loses is kept in the run, under set-aside/."""

import shutil
import time
import uuid
from pathlib import Path

from nanogpt.hub.pull import fetch_parts, pull
from nanogpt.hub.remote import Remote
from nanogpt.store import checkpoint, inventory, metrics, stages
from nanogpt.store.checkpoint import ALL_FILES, MANIFEST, Checkpoint
from nanogpt.store.record import FinishedModel, Record
from nanogpt.store.run import RunFolder


def keep_hub(run: RunFolder, ours: Checkpoint, remote: Remote, start_id: str) -> tuple[Checkpoint, Path]:
    """Returns the run's new checkpoint, and where the disk's copy is."""
    assert remote.record is not None
    only_ours = [inventory.model_part(ours, model) for model in _only_in(ours.record, remote.record)]
    with checkpoint.scratch(run, "save") as staging:
        checkpoint.link(ours.folder, staging, ours.files)
        checkpoint.link_files(inventory.on_disk(run, ours, only_ours), staging)
        if run.metrics.exists():
            shutil.copyfile(run.metrics, staging / metrics.FILE)
        aside = _settle(run, staging, ours.record)
    try:
        theirs = pull(run, remote)
    except BaseException:
        shutil.rmtree(aside)
        raise
    stages.remove(run, _only_in(ours.record, theirs.record))
    record = _with_copy(theirs.record, ours.record, aside)
    return checkpoint.amend(run, theirs, record.saved_by(start_id)), aside


def keep_local(run: RunFolder, ours: Checkpoint, remote: Remote, start_id: str) -> tuple[Checkpoint, Path]:
    """As `keep_hub`. The disk's copy now counts as coming after the Hub's, which is taken as it is, even damaged."""
    here, there = ours.record, remote.record
    assert there is not None
    fetch_parts(run, inventory.parts(ours), remote.repos)  # the Hub's copy may have dropped or replaced some
    with checkpoint.scratch(run, "pull") as staging:
        only_theirs = [inventory.model_part(ours, model) for model in _only_in(there, here)]
        their_models = [name for part in only_theirs for name in (part.name, *part.companions_in(ours))]
        remote.model.download([MANIFEST, *ALL_FILES, metrics.FILE, *their_models], staging)
        shutil.rmtree(staging / ".cache", ignore_errors=True)
        aside = _settle(run, staging, there)
    both = {key: max(here.lineage.get(key, 0), there.lineage.get(key, 0)) for key in here.lineage | there.lineage}
    record = _with_copy(here, there, aside).replace(lineage=both)
    return checkpoint.amend(run, ours, record.saved_by(start_id)), aside


def _only_in(record: Record, other: Record) -> list[FinishedModel]:
    return [model for model in record.finished_models if model not in other.finished_models]


def _settle(run: RunFolder, staging: Path, loser: Record) -> Path:
    aside = run.folder / "set-aside" / f"step-{loser.step}-{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:4]}"
    aside.parent.mkdir(exist_ok=True)
    return staging.rename(aside)


def _with_copy(winner: Record, loser: Record, aside: Path) -> Record:
    new = {f"set-aside/{aside.name}": inventory.digest_of(aside)}
    return winner.replace(set_aside=winner.set_aside | loser.set_aside | new)
