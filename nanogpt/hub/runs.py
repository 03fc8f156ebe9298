"""The runs in an account's Hub repos, read from their small files alone."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated

from huggingface_hub import get_session, get_token
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from pydantic import BaseModel, Field, ValidationError

from nanogpt.errors import Remedy, Unreachable, UserError
from nanogpt.hub.remote import checkpoint_at
from nanogpt.hub.repos import RUN_TAG, Repo, read_file
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.store.checkpoint import MANIFEST, RECORD
from nanogpt.store.metrics import MAX_CHARTED, Point
from nanogpt.store.record import Count, Record

_RESULTS = "results.json"
_THREADS = 8
_SEARCH_SECONDS = 20


@dataclass(frozen=True)
class HubRun:
    repo: str
    head: str | None
    files: frozenset[str]
    record: Record
    format: int
    trained_at: float | None
    modified: float  # the repo's last commit, of any kind

    def curves(self) -> dict[str, list[Point]]:
        """Empty if the repo has lost them."""
        if _RESULTS not in self.files:
            return {}
        try:
            history = _Results.model_validate_json(read_file(self.repo, self.head, _RESULTS)).history
        except ValidationError:
            return {}
        return {kind: [Point(*point) for point in curve] for kind, curve in history.items()}


class _Results(BaseModel):
    history: dict[str, list[tuple[Count, Annotated[float, Field(ge=-MAX_CHARTED, le=MAX_CHARTED)]]]]


def account() -> str | None:
    """Whose repos are searched: the Space's owner, or else the token's. None without a token."""
    if get_token() is None:
        return None
    with hub_errors("your account"):
        return os.environ.get("SPACE_ID", "").partition("/")[0] or hub().whoami(cache=True)["name"]


def hub_runs() -> dict[str, HubRun | UserError]:
    """By repo. One that cannot be read has its error in its place, so that it hides no other."""

    def read_or_error(repo: str) -> HubRun | UserError:
        try:
            return read(repo)
        except Unreachable:
            raise
        except UserError as error:
            return error

    repos = sorted(runs_of(owner)) if (owner := account()) else []
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(repos, pool.map(read_or_error, repos), strict=True))


def runs_of(owner: str) -> list[str]:
    """Not by `list_models`, which retries for half a minute, and so would hold up the page in an outage."""
    with hub_errors(f"the models of {owner}"):
        url, query = f"{hub().endpoint}/api/models", {"author": owner, "filter": RUN_TAG, "limit": "1000"}
        reply = get_session().get(url, params=query, headers=build_hf_headers(), timeout=_SEARCH_SECONDS)
        hf_raise_for_status(reply)
        return [model["id"] for model in reply.json()]


def read(repo: str) -> HubRun:
    found = Repo.look(repo)
    if found is None or not {MANIFEST, RECORD} <= found.files.keys():
        remedy = None if found else Remedy("Check the name, and $token if it is private.")
        raise UserError(f"There is no run in {repo}.", remedy)
    head = checkpoint_at(repo, found.head)
    return HubRun(repo, found.head, frozenset(found.files), head.record, head.format, head.trained_at, found.modified)
