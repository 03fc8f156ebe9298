"""Looks at uploads in a worker, so that a huge file can be given up on, and a run can train meanwhile."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from nanogpt.data.first_rows import FirstRows, Question, first_rows
from nanogpt.errors import UserError
from nanogpt.web.worker import KeptWorker

MAX_SECONDS = 20


class UploadReader:
    def __init__(self) -> None:
        self._worker = KeptWorker()
        self._last: tuple[Question, FirstRows | None] | None = None

    def look(self, question: Question) -> FirstRows | None:
        """None if the files take too long, or too much memory."""
        if (last := self._last) and last[0] == question:
            return last[1]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            try:
                [reply] = self._worker.stream(partial(_job, question, scratch), MAX_SECONDS)
                found = FirstRows(**json.loads(reply))
            except UserError:
                found = None
        self._last = question, found
        return found


def _job(question: Question, scratch: str, on_text: Callable[[str], None]) -> None:
    """What it unpacks goes to `scratch`, which is removed even if the worker is killed."""
    before, tempfile.tempdir = tempfile.tempdir, scratch
    try:
        on_text(json.dumps(asdict(first_rows(question))))
    finally:
        tempfile.tempdir = before
