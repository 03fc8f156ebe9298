"""The one run that the owner may open to visitors.

The choice is noted on the disk, which a restart wipes. So a clean shutdown leaves a mark in the open run's Hub repo,
and the launch that finds it removes it before opening the run again. No mark exists while the playground is open, so
closing needs no write. A variable of the Space would not do, because setting one restarts the Space.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from nanogpt.api import Run
from nanogpt.data.source import FrozenModel
from nanogpt.errors import UserError, explain
from nanogpt.hub import catalog
from nanogpt.hub.remote import Remote, hub_runs
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.store import checkpoint
from nanogpt.store.live import StatusFile
from nanogpt.store.run import home
from nanogpt.web import access

RETRY_SECONDS = 20.0
LATE_SECONDS = 180.0  # the app that this one replaces may still be running at launch, and leave its mark afterwards


class Choice(FrozenModel):
    run: str | None = None  # None while it is closed
    run_id: str | None = None  # a later run of that name is not open


class PublicPlayground:
    def __init__(self, working: Callable[[], AbstractContextManager[None]]) -> None:
        self._working = working
        self._choice = StatusFile(home() / ".playground.json", Choice)
        self._syncing = threading.Lock()
        self._is_leaving = False
        self.has_repo = False  # whether the open run has one that can take the mark
        self.problem: str | None = None  # why the marks are not known to be gone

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
        """It needs the Hub, because a mark that was left there would undo a later `close`."""
        choice = _choice_of(run)
        with self._syncing:
            remotes = _remotes() if access.is_space() else []
            _remove_marks(remotes)
            self._choose(choice)
            self.has_repo, self.problem = any(remote.is_of(choice.run_id) for remote in remotes), None

    def close(self) -> None:
        self._choose(Choice())
        if self._is_leaving:
            raise UserError("The Space is restarting, and may open the playground again. Close it once it is back.")

    def launch(self) -> None:
        self.sync()
        self._sync_in(LATE_SECONDS)

    def _sync_in(self, seconds: float) -> None:
        timer = threading.Timer(seconds, self.sync)
        timer.daemon = True
        timer.start()

    def sync(self) -> None:
        """Open what was open at the shutdown. It repeats itself until the Hub has answered."""
        if not access.is_space():
            return
        with self._syncing:
            if self._is_leaving:
                return
            try:
                remotes, wanted = _remotes(), None
                marked = next((remote for remote in remotes if _mark() in remote.model.files), None)
                if marked and self._choice.read() is None:
                    with self._working():
                        wanted = _choice_of(Run(catalog.open_run(marked.model.id).name))
                _remove_marks(remotes)
                if wanted and self._choice.read() is None:
                    self._choose(wanted)
                choice = self._choice.read() or Choice()
                self.has_repo, self.problem = any(remote.is_of(choice.run_id) for remote in remotes), None
            except (UserError, OSError) as error:
                self.problem = explain(error)
                self._sync_in(RETRY_SECONDS)

    def shut_down(self) -> None:
        """Mark the open run for the next launch. If that fails, the next launch is closed."""
        self._is_leaving = True
        with self._syncing, suppress(UserError, OSError):
            if not (access.is_space() and (choice := self._choice.read())):
                return
            _remove_marks(remotes := _remotes())
            if repo := next((remote.model.id for remote in remotes if remote.is_of(choice.run_id)), None):
                text = b"The Space that this file is named after removes it at launch, and opens this model again.\n"
                with hub_errors(repo):
                    options = {"path_in_repo": _mark(), "repo_id": repo, "commit_message": "Keep the playground open"}
                    hub().upload_file(path_or_fileobj=text, **options)  # type: ignore[call-overload]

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
    return f"reopen-playground/{os.environ['SPACE_ID']}"


def _remotes() -> list[Remote]:
    return [remote for remote in hub_runs().values() if isinstance(remote, Remote)]


def _remove_marks(remotes: list[Remote]) -> None:
    """Version 0.2 left its mark under playground/, even if it was closed in an outage. That one opens nothing."""
    for remote in remotes:
        for mark in remote.model.files.keys() & {_mark(), _mark().removeprefix("reopen-")}:
            with hub_errors(remote.model.id):
                hub().delete_file(mark, remote.model.id, commit_message="Remove the playground's mark")
