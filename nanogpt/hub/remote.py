"""A run on the Hub: a model repo that is safe to make public, and a private dataset repo for all that is not."""

import functools
import os
import re
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import errors, get_session, get_token
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from nanogpt.errors import Remedy, Unreachable, UserError
from nanogpt.export.card import RUN_TAG
from nanogpt.hub import repos
from nanogpt.hub.repos import LOOK_SECONDS, SQUASH_MARK, Repo
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.store import inventory, privacy
from nanogpt.store.checkpoint import MANIFEST, OPTIMIZER, RECORD, Checkpoint, Damaged
from nanogpt.store.live import HubStatus
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder

_THREADS = 8
_PRIVATE_CARD = """---
viewer: false
---
Keep this repo private. It holds the data, base model and log of the nanogpt run in `{}`,
so that the model's own repo is safe to make public. The run cannot be trained on an empty disk without it.
"""


@dataclass(frozen=True)
class Remote:
    model: Repo
    last: Checkpoint | None = None  # the record and manifest that were pushed last; None while the repo is empty
    private: Repo | None = None  # None until it is made, and for anyone but its owner

    @property
    def record(self) -> Record | None:
        return self.last.record if self.last else None

    @property
    def repos(self) -> list[Repo]:
        return [self.private, self.model] if self.private else [self.model]

    @property
    def is_readable(self) -> bool:
        """Whether `record` is the head's, and not that of an earlier commit."""
        with suppress(Damaged):
            return bool(checkpoint_at(self.model.id, self.model.head))
        return False

    def is_of(self, run_id: str | None) -> bool:
        return self.record is not None and self.record.id == run_id

    def lacks(self, current: Checkpoint) -> list[str]:
        """The titles of the parts that the run needs, and that only this disk has."""
        names = [name for repo in self.repos for name in repo.files]
        return [part.title for part in inventory.parts(current) if part.is_needed and not part.among(names)]

    def commit_private(self, files: Mapping[str, Path | bytes], message: str) -> None:
        if (private := self.private) and files:
            card = {} if "README.md" in private.files else {"README.md": _PRIVATE_CARD.format(self.model.id).encode()}
            private.commit({**files, **card}, [], message)
            with suppress(UserError):  # the next commit tries again
                if len(private.commits()) > repos.MAX_COMMITS:
                    private.squash(message)


def account() -> str | None:
    """Whose repos are searched: the Space's owner, or else the token's. None without a token."""
    if get_token() is None:
        return None
    with hub_errors("your account"):
        return os.environ.get("SPACE_ID", "").partition("/")[0] or hub().whoami(cache=True)["name"]


def token_expires() -> bool:
    """Such a token must not be left with a machine that trains unattended."""
    if get_token() is None:
        raise UserError("There is no token. Set HF_TOKEN to a write token, or run `hf auth login`.")
    with hub_errors("your token"):
        auth = hub().whoami().get("auth") or {}
    return auth.get("type") != "access_token" or bool(auth.get("expiresAt"))


def hub_runs() -> dict[str, Remote | UserError]:
    """The account's, by repo. One that cannot be read has its error in its place, so that it hides no other."""

    def peek_or_error(repo: str) -> Remote | UserError:
        try:
            return peek(repo)
        except Unreachable:
            raise
        except UserError as error:
            return error

    if not (owner := account()):
        return {}
    # Not by `list_models`, which retries for half a minute, and so would hold up the page in an outage.
    with hub_errors(f"the models of {owner}"):
        url, query = f"{hub().endpoint}/api/models", {"author": owner, "filter": RUN_TAG, "limit": "1000"}
        reply = get_session().get(url, params=query, headers=build_hf_headers(), timeout=LOOK_SECONDS)
        hf_raise_for_status(reply)
        ids = sorted(model["id"] for model in reply.json())
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(ids, pool.map(peek_or_error, ids), strict=True))


def peek(repo: str, seconds: float = LOOK_SECONDS) -> Remote:
    """The run at the model repo's head. Unlike `inspect`, it asks for neither earlier commits nor the private repo."""
    model = Repo.look(repo, seconds=seconds)
    if model is None or not {MANIFEST, RECORD} <= model.files.keys():
        remedy = None if model else Remedy("Check the name, and $token if it is private.")
        raise UserError(f"There is no run in {repo}.", remedy)
    return Remote(model, checkpoint_at(repo, model.head))


def private_repo_id(repo: str, run_id: str) -> str:
    """With the run's id in it, it is never a dataset of the owner's own, nor what an earlier run has left."""
    owner, _, name = repo.partition("/")
    return f"{owner}/{name[:80].rstrip('.-')}-private-{re.sub(r'[^0-9a-z]', '', run_id)[:6] or 'run'}"


def inspect(repo: str, local: Record | None = None) -> Remote | None:
    """None if the Hub answers that there is no such repo. Raises if it holds anything but the run `local`."""
    if (model := Repo.look(repo)) is None:
        return None
    last = _last_checkpoint(model) if model.files.keys() & {MANIFEST, RECORD, OPTIMIZER} else None
    if last is None and {MANIFEST, RECORD} <= model.files.keys():
        raise UserError(f"The run in {repo} is damaged. Undo its last commit, or choose another repo.")
    others = model.files.keys() - {".gitattributes", SQUASH_MARK}
    if others == {"README.md"} and not _has_text(model.read("README.md")):  # as the Hub's website makes a repo
        others = set()
    if (last is None and others) or (last and local and last.record.id != local.id):
        holds = "another run" if last else f"something else ({min(others)})"
        raise UserError(f"{repo} already holds {holds}, and was left alone. Choose a new or empty repo.")
    known = last.record if last else local
    return Remote(model, last, look_private(repo, known) if known else None)


def look_private(repo: str, record: Record) -> Repo | None:
    return Repo.look(private_repo_id(repo, record.id), "dataset") if get_token() else None


def ensure_model_repo(run: RunFolder, repo: str, remote: Remote | None) -> Remote:
    """Make sure that it exists, and that the token may write to it."""
    if remote:
        remote.model.check_writable()
        return remote
    made = Repo.create(repo)
    run.live.hub.write(HubStatus(repo=repo, created=True))
    return Remote(made)


def ensure_private_repo(remote: Remote, current: Checkpoint) -> Remote:
    """A run that needs nothing private to go on does without one, if the token may not make it."""
    record, private = current.record, remote.private
    try:
        name = private_repo_id(remote.model.id, record.id)
        private = private or Repo.look(name, "dataset") or Repo.create(name, "dataset")
    except UserError as error:
        has_needed = any(part.is_private and part.is_needed for part in inventory.parts(current))
        if isinstance(error, Unreachable) or has_needed or record.set_aside or privacy.redact(record)[1]:
            raise
        return remote
    if not private.is_private:
        raise UserError(
            f"The dataset repo {private.id} is public, and it is where this run keeps your data and its log. "
            "Nothing was sent. Make it private again."
        )
    return replace(remote, private=private)


@functools.lru_cache(maxsize=256)
def checkpoint_at(repo: str, revision: str | None) -> Checkpoint:
    """Its record and manifest alone; its folder is gone."""
    with tempfile.TemporaryDirectory() as folder:
        with hub_errors(repo), suppress(errors.RemoteEntryNotFoundError):
            for name in (MANIFEST, RECORD):
                hub().hf_hub_download(repo, name, revision=revision, local_dir=folder)
        try:
            return Checkpoint.read(Path(folder))
        except Damaged:
            raise damaged(repo) from None


def damaged(repo: str) -> Damaged:
    return Damaged(f"The run in {repo} is damaged. Undo its last commit there.")


def _last_checkpoint(model: Repo) -> Checkpoint | None:
    """If the head's record is deleted or changed, an earlier one tells whose run this is, and how far it had come."""
    with suppress(Damaged):
        return checkpoint_at(model.id, model.head)
    for commit in model.commits()[1 : 2 * repos.MAX_COMMITS]:
        with suppress(Damaged):
            return checkpoint_at(model.id, commit)
    return None


def _has_text(card: bytes) -> bool:
    """Whether it holds more than YAML front matter."""
    return bool(re.sub(rb"\A---.*?\n---", b"", card, flags=re.DOTALL).strip())
