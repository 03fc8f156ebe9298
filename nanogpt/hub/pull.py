"""Brings a run, or the parts of it that this disk lacks, from the Hub."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nanogpt.errors import UserError
from nanogpt.hub import last_start
from nanogpt.hub.remote import Remote, damaged, look_private
from nanogpt.hub.repos import Repo
from nanogpt.store import checkpoint, corrections, inventory, metrics, named_data, privacy, report, scores, stages
from nanogpt.store.checkpoint import ALL_FILES, MANIFEST, Checkpoint, Damaged
from nanogpt.store.inventory import Part
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder


def pull(run: RunFolder, remote: Remote) -> Checkpoint:
    """The checkpoint comes last, so the run is whole once it is there."""
    assert remote.record is not None
    model, pushed_as = remote.model, remote.record.settings.hub
    named_data.allow(run, [])  # once there is a note, no path in what is pulled is taken on trust
    if remote.private is None and pushed_as and pushed_as != model.id:  # the model repo has been renamed
        remote = replace(remote, private=look_private(pushed_as, remote.record))
    with checkpoint.scratch(run, "pull") as staging, checkpoint.scratch(run, "pull") as results:
        model.download([MANIFEST, *ALL_FILES], staging)
        try:
            pulled = Checkpoint.read(staging).verify()
        except Damaged:
            raise damaged(model.id) from None
        if (record := with_withheld(pulled.record, remote)) != pulled.record:
            pulled = checkpoint.rewrite(pulled, record)
        run.data.mkdir(exist_ok=True)
        fetch_parts(run, (part for part in inventory.parts(pulled) if not part.is_lazy), remote.repos)
        _pull_results(run, remote, results)
        return checkpoint.install(run, pulled)


def with_withheld(record: Record, remote: Remote) -> Record:
    """The whole record, if the private repo gives what it lacks."""
    if record.is_redacted and remote.private:
        with suppress(ValueError):
            return privacy.restore(record, privacy.Withheld.model_validate_json(remote.private.read(privacy.WITHHELD)))
    return record


def _pull_results(run: RunFolder, remote: Remote, folder: Path) -> None:
    if metrics.FILE in remote.model.download([metrics.FILE, scores.FILE], folder):
        if remote.private and remote.private.download([privacy.SAMPLES], folder):
            metrics.put_samples(folder / metrics.FILE, folder / privacy.SAMPLES)
        (folder / metrics.FILE).replace(run.metrics)
    scores.merge(folder, run.folder)
    if remote.private and remote.private.download([privacy.SCORES], folder):
        (folder / privacy.SCORES).replace(folder / scores.FILE)
        scores.merge(folder, run.folder)
    pull_notes(run, remote)
    last_start.restore(run, remote)


def pull_notes(run: RunFolder, remote: Remote) -> None:
    """The report and the corrections. They change without a checkpoint, so they are merged with this disk's."""
    with checkpoint.scratch(run, "snapshot") as folder:
        for repo in remote.repos:
            for name in repo.download([report.FILE, privacy.REPORT], folder):
                report.merge(report.file_in(folder, name), run.folder)
        if remote.private and remote.private.download([corrections.FILE], folder):
            corrections.merge(folder, run.folder)


def fetch_parts(run: RunFolder, parts: Iterable[Part], repos: Sequence[Repo]) -> list[Part]:
    """Fetch those that the run's folder lacks. Returns the ones that no repo has undamaged."""

    def fetch(part: Part, repo: Repo) -> bool:
        with checkpoint.scratch(run, "snapshot") as staging:  # a Start in another process leaves it alone
            repo.download(part.among(repo.files), staging)
            if not part.is_sound(staging):
                return False
            target = run.folder / part.name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(target, ignore_errors=True)
            (staging / part.name).replace(target)
            return True

    return [part for part in parts if not (part.is_sound(run.folder) or any(fetch(part, repo) for repo in repos))]


def complete(run: RunFolder, record: Record, parts: Iterable[Part]) -> list[Part]:
    """As `fetch_parts`, from the run's own repos. The Hub is asked only if this disk lacks a part."""
    lacking, repo = [part for part in parts if not part.is_sound(run.folder)], record.settings.hub
    if not (lacking and repo):
        return lacking
    return fetch_parts(run, lacking, [each for each in (look_private(repo, record), Repo.look(repo)) if each])


def whole_files(run: RunFolder, snapshot: Checkpoint) -> inventory.Files:
    """The results and every part of the run that this disk or the Hub has."""
    parts = inventory.parts(snapshot)
    complete(run, snapshot.record, (part for part in parts if part.is_needed or part.is_lazy))
    return inventory.add_results(run, snapshot) | inventory.on_disk(run, snapshot, parts)


def rewind(run: RunFolder, snapshot: Checkpoint, step: int) -> Checkpoint:
    """Put the weights that were finished at `step` in a snapshot, in place of the latest. It cannot be trained on."""
    record, weights = snapshot.record, snapshot.weights_file
    if step == record.step:
        return snapshot
    model = stages.at_step(run, record, step)
    if complete(run, record, [inventory.model_part(snapshot, model)]):
        where = f" and in {record.settings.hub}" if record.settings.hub else ""
        raise UserError(f"The model of step {step:,} is missing or damaged on this disk{where}. The latest is safe.")
    (snapshot.folder / weights).unlink()
    checkpoint.link(run.folder / stages.folder_of(model), snapshot.folder, [weights])
    if step <= record.grown_at:
        record.shape_at(step).write_config(snapshot.folder, snapshot.folder)
        record = record.replace(settings=record.settings.changed(**dict(record.shape_at(step))))
    return replace(snapshot, record=record.replace(step=step, val_loss=model.val_loss, best=None))
