"""One repo on the Hub, as it was at one commit. Nothing here retries."""

import functools
import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, errors, get_token
from huggingface_hub.hf_api import RepoSibling

from nanogpt.errors import Remedy, Unreachable, UserError
from nanogpt.io.hub_client import hub, hub_errors

MAX_COMMITS = 10  # then the history is squashed: each commit keeps a whole checkpoint in storage
SQUASH_MARK = "SQUASH_HISTORY"
SQUASH_NOTE = b"nanogpt created this repo, and squashes its history to bound storage. Delete this file to stop that.\n"
LOOK_SECONDS = 20.0
_SLOW_TO_HASH = 10**8  # bytes

Kind = Literal["model", "dataset"]


@dataclass(frozen=True)
class Repo:
    id: str
    kind: Kind
    head: str | None
    files: Mapping[str, RepoSibling]
    is_private: bool
    modified: float  # the Unix time of its last commit

    @classmethod
    def look(cls, id: str, kind: Kind = "model", seconds: float = LOOK_SECONDS) -> Self | None:
        """None if the Hub answers that there is no such repo, as it does for one that the token may not see."""
        with hub_errors(id):
            try:
                info = hub().repo_info(id, repo_type=kind, files_metadata=True, timeout=seconds)
            except errors.RepositoryNotFoundError:
                return None
        files = {file.rfilename: file for file in getattr(info, "siblings", None) or []}
        modified = info.last_modified.timestamp() if info.last_modified else 0
        return cls(id, kind, info.sha, files, bool(info.private), modified)

    @classmethod
    def create(cls, id: str, kind: Kind = "model", *, private: bool = True) -> Self:
        try:
            if get_token() is None:
                raise UserError("There is no token.")
            with hub_errors(id):
                hub().create_repo(id, repo_type=kind, private=private)
        except UserError as error:
            raise _unwritable(id, error) from None
        if (repo := cls.look(id, kind)) is None:
            raise Unreachable(f"The Hub does not show {id} yet.")
        return repo

    def check_writable(self) -> None:
        try:
            with hub_errors(self.id):
                hub().auth_check(self.id, repo_type=self.kind, write=True)
        except UserError as error:
            raise _unwritable(self.id, error) from None

    def holds(self, name: str, path: Path) -> bool:
        """Whether its file `name` equals the one at `path`, by the hash that the Hub lists."""
        listed, status = self.files.get(name), path.stat()
        if listed is None or listed.size != status.st_size:
            return False
        expected = listed.lfs.sha256 if listed.lfs else listed.blob_id
        hash_of = _remembered_hash if status.st_size > _SLOW_TO_HASH else _hash
        return hash_of(path, bool(listed.lfs), (status.st_size, status.st_ino, status.st_mtime_ns)) == expected

    def download(self, names: Iterable[str], folder: Path) -> list[str]:
        """Returns those of `names` that it has."""
        found = [name for name in names if name in self.files]
        with hub_errors(self.id):
            for name in found:
                hub().hf_hub_download(self.id, name, repo_type=self.kind, revision=self.head, local_dir=folder)
        shutil.rmtree(folder / ".cache", ignore_errors=True)  # the library's notes
        return found

    def read(self, name: str) -> bytes:
        """Empty if it has no such file."""
        with tempfile.TemporaryDirectory() as folder:
            return Path(folder, name).read_bytes() if self.download([name], Path(folder)) else b""

    def commit(self, add: Mapping[str, Path | bytes], delete: Iterable[str], message: str) -> None:
        """All or nothing, and refused if another commit has come since `head`."""
        with hub_errors(self.id):
            operations: list[CommitOperation] = [
                *(CommitOperationAdd(name, content) for name, content in add.items()),
                *(CommitOperationDelete(name) for name in delete),
            ]
            hub().create_commit(
                self.id, operations, repo_type=self.kind, commit_message=message, parent_commit=self.head
            )

    def commits(self) -> list[str]:
        """As they are now, newest first."""
        with hub_errors(self.id):
            return [commit.commit_id for commit in hub().list_repo_commits(self.id, repo_type=self.kind)]

    def squash(self, message: str) -> None:
        with hub_errors(self.id):
            hub().super_squash_history(self.id, repo_type=self.kind, commit_message=message)

    def delete(self) -> None:
        with hub_errors(f"the deletion of {self.id}"):
            hub().delete_repo(self.id, repo_type=self.kind, missing_ok=True)


def _unwritable(repo: str, error: UserError) -> UserError:
    if isinstance(error, Unreachable):
        return error
    return UserError(
        error.problem.after(f"{repo} cannot be written to."), Remedy("Check that $token has write access.")
    )


def _hash(path: Path, is_lfs: bool, version: tuple[int, int, int]) -> str:
    """`version` begins with the size, and changes when the file does."""
    hasher = hashlib.sha256() if is_lfs else hashlib.sha1(b"blob %d\0" % version[0], usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hasher).hexdigest()


_remembered_hash = functools.lru_cache(maxsize=256)(_hash)  # each push would read a base model again
