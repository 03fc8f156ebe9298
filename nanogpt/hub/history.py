"""A model repo's earlier commits: squashed to bound storage, and to be rid of private files that they hold."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from nanogpt.config.settings import FINEWEB_EDU
from nanogpt.data.source import FrozenModel
from nanogpt.errors import Problem, Remedy, UserError
from nanogpt.hub import repos
from nanogpt.hub.remote import Remote, hub_runs
from nanogpt.hub.repos import SQUASH_MARK
from nanogpt.store import checkpoint, inventory, privacy
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder

FILE = "exposed.json"  # in the private repo


class Exposure(FrozenModel):
    """What a model repo holds of the user's, in `commit` and those before it."""

    commit: str | None
    holds: tuple[str, ...]

    def warning(self, repo: str, way_out: Problem) -> Problem:
        return way_out.after(f"Commits of {repo} may hold your {', '.join(self.holds)}, so it is not safe in public.")


def held_by(record: Record) -> tuple[str, ...]:
    """What a model repo holds of a run whose private files are not kept apart."""
    record = record.replace(settings=record.settings.model_copy(update={"share_data": False}))
    is_ours = all(source.is_sample or source.name == FINEWEB_EDU for source in record.data.sources)
    data = [part.title for part in inventory.data_parts(record) if part.is_private and not is_ours]
    samples = ["samples"] * (not privacy.has_public_samples(record))
    paths = ["file names"] * bool(privacy.redact(record)[1])
    return (*dict.fromkeys(data), *samples, *paths, "log")


def exposure(remote: Remote, record: Record) -> Exposure | None:
    """`record` is the one about to be pushed."""
    last = remote.last
    if last is None or record.settings.share_data:
        return None
    if last.record.settings.share_data or last.is_pushed_whole:
        return Exposure(commit=remote.model.head, holds=held_by(last.record))
    with suppress(ValidationError):
        return Exposure.model_validate_json(remote.private.read(FILE) if remote.private else b"")
    return None


def unasked_exposure(remote: Remote) -> Problem | None:
    """A warning, if the model repo holds private files that its owner never chose to share."""
    last = remote.last
    if not (last and last.is_pushed_whole) or last.record.settings.share_data:
        return None
    way_out = Problem(
        "To move that to a private repo, open the run on your Space, or train it once.",
        Remedy("$until_step can end that before its first step."),
    )
    return Exposure(commit=None, holds=held_by(last.record)).warning(remote.model.id, way_out)


def tidy(run: RunFolder, remote: Remote, exposed: Exposure | None, message: str) -> Problem | None:
    """Squash the model repo if that is due and allowed. Returns a warning, if its history stays exposed."""
    model = remote.model
    way_out = Problem(
        f"nanogpt rewrites the history only of a repo that has a file {SQUASH_MARK}: add one, and start the run again."
    )
    try:
        commits = model.commits() if exposed or SQUASH_MARK in model.files else []
        if exposed and exposed.commit not in commits:
            exposed = None
        if SQUASH_MARK in model.files and (exposed or len(commits) > repos.MAX_COMMITS):
            if not (children := runs_that_pin(model.id, run.folder.parent)):
                model.squash(message)
                return None
            way_out = Problem(
                f"Its history stays while it is the base of {', '.join(children)}. Start that once, then this."
            )
    except UserError as error:  # the checkpoint is saved
        way_out = error.problem.after("The next push tries again to remove them.")
    return exposed.warning(model.id, way_out) if exposed else None


def runs_that_pin(repo: str, home: Path) -> list[str]:
    """Adapters, on this disk or in the account's repos, whose only copy of their base is a commit of `repo`."""
    here = {}
    for run in checkpoint.local_runs(home):
        with suppress(UserError):
            here[run.name] = checkpoint.latest(run)
    there = {name: each.last for name, each in hub_runs().items() if isinstance(each, Remote)}
    records = {name: last.record for name, last in (here | there).items() if last}
    pinned = {name: each.settings for name, each in records.items() if each.settings.lora_rank and not each.base_digest}
    return [name for name, settings in pinned.items() if str(settings.init_from).lower() == repo.lower()]
