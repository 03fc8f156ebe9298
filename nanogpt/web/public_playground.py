"""The one run that the owner may open to visitors.

The choice is noted on the disk, and marked by a file in that run's Hub repo, from which a restart restores it. A
variable of the Space would not do, because setting one restarts the Space.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from nanogpt.api import Run
from nanogpt.data.source import FrozenModel
from nanogpt.errors import UserError, explain
from nanogpt.hub import catalog
from nanogpt.hub import runs as hub_runs
from nanogpt.hub.runs import HubRun
from nanogpt.hub_client import hub, hub_errors
from nanogpt.store import checkpoint
from nanogpt.store.live import StatusFile
from nanogpt.store.run import home
from nanogpt.web import access

RETRY_SECONDS = 20.0


class Choice(FrozenModel):
    run: str | None = None  # None while it is closed
    run_id: str | None = None  # a later run of that name is not open


class PublicPlayground:
    def __init__(self, working: Callable[[], AbstractContextManager[None]]) -> None:
        self._working = working
        self._choice = StatusFile(home() / ".playground.json", Choice)
        self._syncing = threading.Lock()
        self._retry: threading.Timer | None = None
        self.is_marked = False  # on the Hub
        self.problem: str | None = None  # why the Hub does not know the choice yet

    @property
    def run(self) -> Run | None:
        choice = self._choice.read()
        if not (choice and choice.run):
            return None
        current = checkpoint.latest(Run(choice.run).files)
        return Run(choice.run) if current and current.record.id == choice.run_id else None

    def offers(self, run: Run) -> bool:
        """Cheap enough to ask for each token."""
        choice = self._choice.read()
        return choice is not None and choice.run == run.name

    def open(self, run: Run) -> None:
        self._choose(_choice_of(run))
        self.sync()

    def close(self) -> None:
        """Visitors are shut out at once, whether or not the Hub answers."""
        self._choose(Choice())
        self.sync()

    def sync(self) -> None:
        """Make the Hub agree with the disk, or an empty disk with the Hub. It repeats itself until that has worked."""
        if not access.is_space():
            return
        with self._syncing:
            if self._retry:
                self._retry.cancel()
            try:
                remotes = [remote for remote in hub_runs.hub_runs().values() if isinstance(remote, HubRun)]
                if choice := self._choice.read():
                    self.is_marked = _mark_only(choice.run_id, remotes)
                else:
                    self._restore(remotes)
                self.problem = None
            except (UserError, OSError) as error:
                self.problem, self._retry = explain(error), threading.Timer(RETRY_SECONDS, self.sync)
                self._retry.daemon = True
                self._retry.start()

    def _restore(self, remotes: list[HubRun]) -> None:
        if marked := next((remote for remote in remotes if _mark() in remote.files), None):
            with self._working():
                run = Run(catalog.open_run(marked.repo).name)
            if self._choice.read() is None:  # the owner may have chosen during the download
                self._choose(_choice_of(run))
                self.is_marked = True

    def _choose(self, choice: Choice) -> None:
        self._choice.path.parent.mkdir(parents=True, exist_ok=True)
        self._choice.path.unlink(missing_ok=True)  # on a full disk, that leaves it closed
        self._choice.write(choice)


def _choice_of(run: Run) -> Choice:
    if (current := checkpoint.latest(run.files)) is None:
        raise UserError("There is no model yet. Press Start on the Train tab first.")
    return Choice(run=run.name, run_id=current.record.id)


def _mark() -> str:
    """It names the Space, so that another Space of the same owner stays closed."""
    return f"playground/{os.environ['SPACE_ID']}"


def _mark_only(run_id: str | None, remotes: list[HubRun]) -> bool:
    """Whether a repo now has the mark. Others lose it first, so that no two ever have it."""
    wanted = next((remote for remote in remotes if remote.record.id == run_id), None)
    for remote in remotes:
        if remote is not wanted and _mark() in remote.files:
            with hub_errors(remote.repo):
                hub().delete_file(_mark(), remote.repo, commit_message="Close the playground")
    if wanted and _mark() not in wanted.files:
        text = b"While this file is here, visitors of the Space that it is named after can try this model there.\n"
        with hub_errors(wanted.repo):
            options = {"path_in_repo": _mark(), "repo_id": wanted.repo, "commit_message": "Open the playground"}
            hub().upload_file(path_or_fileobj=text, **options)  # type: ignore[call-overload]
    return wanted is not None
