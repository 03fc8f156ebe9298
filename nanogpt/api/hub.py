"""What the page asks of the Hub itself. Each call raises `Unreachable` in an outage, and `UserError` if refused."""

from typing import Any

from nanogpt.hub.remote import Remote, hub_runs
from nanogpt.io.hub_client import hub, hub_errors, page_of

__all__ = ["Remote", "page_of"]


def account_of(token: str, purpose: str) -> dict[str, Any]:
    with hub_errors(purpose):
        return hub().whoami(token)


def probe(repo: str, seconds: float, *, is_dataset: bool = False) -> None:
    with hub_errors(repo):
        (hub().dataset_info if is_dataset else hub().model_info)(repo, expand=["sha"], timeout=seconds)


def readable_runs() -> list[Remote]:
    return [remote for remote in hub_runs().values() if isinstance(remote, Remote)]


def put_file(repo: str, path: str, content: bytes, why: str) -> None:
    with hub_errors(repo):
        hub().upload_file(path_or_fileobj=content, path_in_repo=path, repo_id=repo, commit_message=why)


def delete_file(repo: str, path: str, why: str) -> None:
    with hub_errors(repo):
        hub().delete_file(path, repo, commit_message=why)
