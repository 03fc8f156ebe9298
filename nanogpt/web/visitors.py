"""The one run that the owner may open to visitors in the playground.

The choice is noted on the disk, which a restart wipes. So a clean shutdown leaves a mark in the open run's Hub repo,
and the launch that finds it removes it before opening the run again. No mark exists while the playground is open, so
closing needs no write. A variable of the Space would not do, because setting one restarts the Space.
"""

import json
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from nanogpt.api import Run, home, hub
from nanogpt.errors import UserError, explain
from nanogpt.web import access
from nanogpt.web.wording import NO_MODEL

LATE_SECONDS = 180.0  # the app that this one replaces may still be running at launch, and leave its mark afterwards


class Choice(NamedTuple):
    run: str | None = None  # None while it is closed
    run_id: str | None = None  # a later run of that name is not open


class PublicPlayground:
    def __init__(self, working: Callable[[], AbstractContextManager[None]]) -> None:
        self._working, self._file, self._syncing = working, home() / ".playground.json", threading.Lock()
        self._is_leaving, self._late = False, time.monotonic() + LATE_SECONDS
        self.has_repo = False  # whether the open run has one that can take the mark
        self.problem: str | None = None  # why the marks are not known to be gone

    @property
    def choice(self) -> Choice | None:
        """None until one is made on this disk. It is cheap enough to ask for each token."""
        try:
            return Choice(**json.loads(self._file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    @property
    def run(self) -> Run | None:
        name, run_id = self.choice or Choice()
        return Run(name) if name and (record := Run(name).record()) and record.id == run_id else None

    def open(self, run: Run) -> None:
        """It needs the Hub, because a mark that was left there would undo a later `close`."""
        choice = _choice_of(run)
        with self._syncing:
            remotes = hub.readable_runs() if access.is_space() else []
            _remove_marks(remotes)
            self._choose(choice)
            self.has_repo, self.problem = bool(self._repo_among(remotes)), None

    def close(self) -> None:
        self._choose(Choice())
        if self._is_leaving:
            raise UserError("The Space is restarting, and may open the playground again. Close it once it is back.")

    def catch_up(self) -> None:
        """Sync until the Hub has answered, and once more for a mark that comes late."""
        if is_late := time.monotonic() > self._late:
            self._late = math.inf
        if is_late or self.problem:
            self.sync()

    def sync(self) -> None:
        """Open what was open at the shutdown."""
        with self._syncing:
            if self._is_leaving or not access.is_space():
                return
            try:
                remotes, wanted = hub.readable_runs(), None
                marked = next((remote for remote in remotes if _mark() in remote.model.files), None)
                if marked and self.choice is None:
                    with self._working():
                        wanted = _choice_of(Run.open(marked.model.id))
                _remove_marks(remotes)
                if wanted and self.choice is None:
                    self._choose(wanted)
                self.has_repo, self.problem = bool(self._repo_among(remotes)), None
            except (UserError, OSError) as error:
                self.problem = explain(error)

    def shut_down(self) -> None:
        """Mark the open run for the next launch. If that fails, the next launch is closed."""
        self._is_leaving = True
        with self._syncing, suppress(UserError, OSError):
            if access.is_space() and self.choice:
                _remove_marks(remotes := hub.readable_runs())
                text = b"The Space that this file is named after removes it at launch, and opens this model again.\n"
                if repo := self._repo_among(remotes):
                    hub.put_file(repo, _mark(), text, "Keep the playground open")

    def _repo_among(self, remotes: list[hub.Remote]) -> str | None:
        run_id = (self.choice or Choice()).run_id
        return next((remote.model.id for remote in remotes if remote.is_of(run_id)), None)

    def _choose(self, choice: Choice) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.unlink(missing_ok=True)
        with suppress(OSError):  # on a full disk, that leaves it closed
            self._file.write_text(json.dumps(choice._asdict()))


def _choice_of(run: Run) -> Choice:
    if (record := run.record()) is None:
        raise UserError(NO_MODEL)
    return Choice(run.name, record.id)


def _mark() -> str:
    """It names the Space, so that another Space of the same owner stays closed."""
    return f"reopen-playground/{os.environ['SPACE_ID']}"


def _remove_marks(remotes: list[hub.Remote]) -> None:
    """Version 0.2 left its mark under playground/, even if it was closed in an outage. That one opens nothing."""
    for remote in remotes:
        for mark in remote.model.files.keys() & {_mark(), _mark().removeprefix("reopen-")}:
            hub.delete_file(remote.model.id, mark, "Remove the playground's mark")
