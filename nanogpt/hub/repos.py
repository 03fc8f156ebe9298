"""A run's Hub repo: inspect, pull and push. Nothing here retries."""

import hashlib
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, errors, get_token
from huggingface_hub.hf_api import RepoSibling

from nanogpt.data.source import digest
from nanogpt.errors import Unreachable, UserError
from nanogpt.hub_client import hub, hub_errors
from nanogpt.store import checkpoint, last_start, metrics, scores, stages
from nanogpt.store.checkpoint import ALL_FILES, MANIFEST, OPTIMIZER, RECORD, Checkpoint, Damaged
from nanogpt.store.live import Activity, HubStatus
from nanogpt.store.record import VALIDATION_FILE, Record, descends
from nanogpt.store.run import RunFolder

warnings.filterwarnings("ignore", "It seems that you are about to commit a data file")  # a resume needs data/

MAX_COMMITS = 10  # then the history is squashed: each commit keeps a whole checkpoint in storage
SQUASH_MARK = "SQUASH_HISTORY"
RUN_TAG = "nanogpt-run"  # in the model card; a restarted Space finds its owner's runs by it
CARD_INPUTS = ("README.md", "results.json", scores.FILE)  # the next card is made from the repo's last

# (folder, run name, record, the record that the repo holds) -> the names of the files written
CardWriter = Callable[[Path, str, Record, Record | None], list[str]]


class SyncState(Enum):
    """How the local copy compares with the Hub's."""

    SAME = auto()
    AHEAD = auto()
    BEHIND = auto()
    DIVERGED = auto()


class Diverged(UserError):
    def __init__(self, repo: str, local: Record, on_hub: Record) -> None:
        super().__init__(
            f"The copy on this disk (step {local.step:,}) and the one in {repo} (step {on_hub.step:,}) were trained "
            "apart. Both are untouched. Choose one: on the page, or with --keep local or --keep hub."
        )


@dataclass(frozen=True)
class Remote:
    repo: str
    head: str | None
    files: Mapping[str, RepoSibling]
    is_private: bool
    record: Record | None  # the last that was pushed; None while the repo is empty

    def holds(self, folder: Path, name: str) -> bool:
        """Whether the repo's file equals the folder's, by the hash that the Hub lists for it."""
        listed, size = self.files.get(name), (folder / name).stat().st_size
        if listed is None or listed.size != size:
            return False
        hasher = hashlib.sha256() if listed.lfs else hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
        with (folder / name).open("rb") as file:
            found = hashlib.file_digest(file, lambda: hasher).hexdigest()
        return found == (listed.lfs.sha256 if listed.lfs else listed.blob_id)


def sync_state(local: Record | None, on_hub: Record | None) -> SyncState:
    if local is None or on_hub is None:
        return SyncState.AHEAD if local else SyncState.BEHIND if on_hub else SyncState.SAME
    if descends(local.lineage, on_hub.lineage):
        return SyncState.SAME if local.lineage == on_hub.lineage else SyncState.AHEAD
    return SyncState.BEHIND if descends(on_hub.lineage, local.lineage) else SyncState.DIVERGED


def inspect_repo(repo: str, local: Record | None) -> Remote | None:
    """None if the Hub answers that there is no such repo. Raises if it holds anything but this run."""
    with hub_errors(repo), tempfile.TemporaryDirectory() as folder:
        try:
            info = hub().model_info(repo, files_metadata=True)
        except errors.RepositoryNotFoundError:
            return None
        files = {file.rfilename: file for file in info.siblings or []}
        record = _last_record(repo, info.sha) if files.keys() & {MANIFEST, RECORD, OPTIMIZER} else None
        if record is None and {MANIFEST, RECORD} <= files.keys():
            raise UserError(f"The run in {repo} is damaged. Undo its last commit, or choose another repo.")
        others = files.keys() - {".gitattributes", SQUASH_MARK}
        if others == {"README.md"}:  # a repo made on the Hub's website starts with an empty card
            _download(repo, info.sha, ["README.md"], Path(folder))
            others = others if _has_text(Path(folder) / "README.md") else set()
    if (record is None and others) or (record and local and record.id != local.id):
        holds = "another run" if record else f"something else ({min(others)})"
        raise UserError(f"{repo} already holds {holds}, and was left alone. Choose a new or empty repo.")
    return Remote(repo, info.sha, files, bool(info.private), record)


def _last_record(repo: str, head: str | None) -> Record | None:
    """If the head's is deleted or changed, an earlier commit tells whose run this is, and how far it had come."""

    def record_at(revision: str | None) -> Record | None:
        with tempfile.TemporaryDirectory() as folder, suppress(errors.RemoteEntryNotFoundError, Damaged):
            _download(repo, revision, [MANIFEST, RECORD], Path(folder))
            return Checkpoint.read(Path(folder)).record
        return None

    if record := record_at(head):
        return record
    earlier = hub().list_repo_commits(repo)[1 : 2 * MAX_COMMITS]
    return next(filter(None, (record_at(commit.commit_id) for commit in earlier)), None)


def ensure_writable(run: RunFolder, repo: str, remote: Remote | None) -> None:
    """Make sure that the repo exists and that the token may write to it."""
    try:
        if get_token() is None:
            raise UserError("There is no token.")
        with hub_errors(repo):
            if remote is not None:
                hub().auth_check(repo, write=True)
                return
            hub().create_repo(repo, private=True)
    except Unreachable:
        raise
    except UserError as error:
        raise UserError(f"{repo} cannot be written to. Set HF_TOKEN to a token with write access. {error}") from None
    run.live.hub.write(HubStatus(repo=repo, created=True))


def check_privacy(record: Record, remote: Remote | None) -> None:
    if remote and not remote.is_private and record.data.train.is_upload and not record.settings.share_data:
        raise UserError(
            f"{remote.repo} is public, and this run needs its uploaded data there to resume. Nothing was sent. "
            "Make the repo private, or allow it with the setting share_data=true."
        )


def pull(run: RunFolder, remote: Remote) -> Checkpoint:
    assert remote.record is not None
    extras = [
        name
        for name in [run.metrics.name, last_start.FILE, scores.FILE, *_data_files(remote.record)]
        if name in remote.files
    ]
    names = [name for name in (MANIFEST, *ALL_FILES) if name in remote.files]
    with checkpoint.scratch(run, "pull") as staging:
        with hub_errors(remote.repo):
            _download(remote.repo, remote.head, [*names, *extras], staging)
        try:
            pulled = Checkpoint.read(staging).verify()
        except Damaged:
            raise Damaged(f"The run in {remote.repo} is damaged. Undo its last commit there.") from None
        run.data.mkdir(exist_ok=True)
        for name in [run.metrics.name, *_sound_data(staging, pulled.record)]:
            if name in extras:
                (staging / name).replace(run.folder / name)
        last_start.restore(run, staging)
        scores.merge(staging, run.folder)
        (staging / scores.FILE).unlink(missing_ok=True)
        for leftover in (".cache", run.data.name):
            shutil.rmtree(staging / leftover, ignore_errors=True)
        return checkpoint.install(run, pulled)


def push(run: RunFolder, repo: str, write_card: CardWriter, ending: Activity | None = None) -> tuple[Record, Remote]:
    """Upload the newest checkpoint unless the repo has it whole. Returns its record, and the repo as it was found.

    Lineages are compared first, so a retry is safe after a commit that timed out but landed.
    `ending` is how the Start ends, if this is its last push.
    """
    with checkpoint.snapshot(run) as newest:
        record = newest.record
        remote = inspect_repo(repo, record)
        if remote is None:
            ensure_writable(run, repo, None)
            remote = inspect_repo(repo, record)
        if remote is None:
            raise Unreachable(f"The Hub does not show {repo} yet.")
        if remote.record and sync_state(record, remote.record) in (SyncState.BEHIND, SyncState.DIVERGED):
            raise Diverged(repo, record, remote.record)
        names = _files_to_push(remote, run, newest, write_card)
        is_ahead = sync_state(record, remote.record) is SyncState.AHEAD
        is_whole = not is_ahead and _is_whole(remote, run, newest, names)
        if remote.is_private:
            last_start.write(run, newest.folder, ending)
            names.append(last_start.FILE)
        if is_whole and _is_news(ending, remote, newest):
            with hub_errors(repo):
                note = CommitOperationAdd(last_start.FILE, newest.folder / last_start.FILE)
                hub().create_commit(
                    repo, [note], commit_message=f"Step {record.progress}, ended", parent_commit=remote.head
                )
        elif not is_whole:
            check_privacy(record, remote)
            with hub_errors(repo):
                has_new_scores = scores.FILE in names and not remote.holds(newest.folder, scores.FILE)
                message = f"Step {record.progress}{'' if is_ahead else ', scored' if has_new_scores else ', repaired'}"
                operations = _operations(run, newest, remote, names)
                hub().create_commit(repo, operations, commit_message=message, parent_commit=remote.head)
    if SQUASH_MARK in remote.files:
        with suppress(UserError), hub_errors(repo):  # the checkpoint is saved, and the next push tries this again
            if len(hub().list_repo_commits(repo)) > MAX_COMMITS:
                hub().super_squash_history(repo, commit_message=f"Step {record.step:,}")
    return record, remote


def complete_snapshot(
    run: RunFolder, snapshot: Checkpoint, write_card: CardWriter, *, with_data: bool, published: Record | None = None
) -> list[str]:
    """Add the metrics, data, scores and model card to a snapshot's folder, and return the names of all its files."""
    copy = snapshot.folder / run.metrics.name
    if run.metrics.exists():
        shutil.copyfile(run.metrics, copy)
    copy.touch()
    metrics.truncate(copy, snapshot.record.step)
    data = _sound_data(run.folder, snapshot.record) if with_data else []
    checkpoint.link(run.folder, snapshot.folder, data)
    added = [copy.name, *data, *scores.merge(run.folder, snapshot.folder)]
    return [*snapshot.files, *added, *write_card(snapshot.folder, run.name, snapshot.record, published)]


def _files_to_push(remote: Remote, run: RunFolder, newest: Checkpoint, write_card: CardWriter) -> list[str]:
    record = newest.record
    with hub_errors(remote.repo):
        _download(remote.repo, remote.head, [name for name in CARD_INPUTS if name in remote.files], newest.folder)
    with_data = remote.is_private or record.settings.share_data or record.data.train.is_sample
    names = complete_snapshot(run, newest, write_card, with_data=with_data, published=remote.record)
    lost = _data_files(record).keys() - {*names, *remote.files, f"data/{VALIDATION_FILE}"}
    if with_data and lost:
        raise UserError(f"The run's {min(lost)} is missing or damaged, here and in the repo. Restore it.")
    for stage in record.finished_models:
        is_known = remote.record and stage in remote.record.finished_models
        if not (is_known and remote.files.keys() >= set(stages.file_names(newest, stage))):
            names += stages.link_into(newest, run, stage)
    return names


def _is_whole(remote: Remote, run: RunFolder, snapshot: Checkpoint, names: list[str]) -> bool:
    """The card's files need only be there. So need the metrics, if this disk's have gaps."""
    exact = [*snapshot.files, *(name for name in names if name in (*_data_files(snapshot.record), scores.FILE))]
    if sum(1 for _ in metrics.rows_after(snapshot.folder / run.metrics.name, 0)) == snapshot.record.step:
        exact.append(run.metrics.name)
    return remote.files.keys() >= set(names) and all(remote.holds(snapshot.folder, name) for name in exact)


def _is_news(ending: Activity | None, remote: Remote, snapshot: Checkpoint) -> bool:
    """Whether an ending is worth a commit of its own. A Start that had nothing to do leaves the repo alone."""
    if ending is None or not remote.is_private:
        return False
    did_something = ending.start_seconds > 0 or ending.state in ("out_of_quota", "failed")
    return did_something and not remote.holds(snapshot.folder, last_start.FILE)


def _operations(run: RunFolder, snapshot: Checkpoint, remote: Remote, names: list[str]) -> list[CommitOperation]:
    status = run.live.hub.read()
    dropped = set(remote.record.finished_models if remote.record else ()) - set(snapshot.record.finished_models)
    replaced = [
        *ALL_FILES,
        last_start.FILE,
        *(name for stage in dropped for name in stages.file_names(snapshot, stage)),
    ]
    operations: list[CommitOperation] = [
        *(CommitOperationAdd(name, snapshot.folder / name) for name in names),
        *(CommitOperationDelete(name) for name in replaced if name in remote.files and name not in names),
    ]
    if remote.record is None and status and status.created and status.repo == remote.repo:
        operations.append(squash_mark())
    return operations


def squash_mark() -> CommitOperationAdd:
    text = "nanogpt created this repo, and squashes its history to bound storage. Delete this file to stop that.\n"
    return CommitOperationAdd(SQUASH_MARK, text.encode())


def _data_files(record: Record) -> dict[str, str]:
    """Digests of uploaded data, which has no other source, and of the validation tokens, which are slow to fetch."""
    kept = {f"data/{source.copy_name}": source.files[0].digest for source in record.data.sources if source.kept}
    return {f"data/{VALIDATION_FILE}": record.data.validation_digest} | kept


def _sound_data(folder: Path, record: Record) -> list[str]:
    """A damaged file must never replace a sound one, in either direction."""
    files = _data_files(record)
    return [name for name in files if (folder / name).is_file() and digest(folder / name) == files[name]]


def _download(repo: str, revision: str | None, names: list[str], folder: Path) -> None:
    for name in names:
        hub().hf_hub_download(repo, name, revision=revision, local_dir=folder)


def _has_text(card: Path) -> bool:
    """Whether it holds more than YAML front matter."""
    return bool(re.sub(r"\A---.*?\n---", "", card.read_text(errors="replace"), flags=re.DOTALL).strip())
