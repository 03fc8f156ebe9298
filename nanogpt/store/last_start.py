"""last-start.json, in a run's private repo: the end of its log, and how its last Start ended or where it runs."""

import os
import socket
from pathlib import Path

from pydantic import Field, ValidationError

from nanogpt.data.source import FrozenModel
from nanogpt.store import lock
from nanogpt.store.live import Activity
from nanogpt.store.run import RunFolder, log_line

FILE = "last-start.json"
_LOG_CHARACTERS = 8000


class Claim(FrozenModel):
    """Where a Start is under way."""

    machine: str = Field(max_length=300)
    folder: str
    start_id: str


class LastStart(FrozenModel):
    activity: Activity | None = None
    log: str = Field("", max_length=4 * _LOG_CHARACTERS)
    claim: Claim | None = None


def this_machine() -> str:
    """A Space gets a new host name at each restart."""
    return os.environ.get("SPACE_ID") or socket.gethostname()


def parse(content: bytes) -> LastStart:
    try:
        return LastStart.model_validate_json(content)
    except ValidationError:
        return LastStart()


def write(run: RunFolder, folder: Path, ending: Activity | None) -> None:
    """`ending` is one that the disk will record only after this push."""
    log = run.log_tail(_LOG_CHARACTERS)
    if ending:
        log += f"{log_line(str(ending)[:_LOG_CHARACTERS], ending.written_at)}\n"
    holder = None if ending else lock.holder(run)
    claim = holder and Claim(machine=this_machine(), folder=str(run.folder), start_id=holder.start_id)
    content = LastStart(activity=ending or run.live.activity.read(), log=log, claim=claim)
    (folder / FILE).write_text(content.model_dump_json(), encoding="utf-8")


def restore(run: RunFolder, found: LastStart) -> None:
    """A log that this disk has already is kept."""
    if not run.log_file.exists():
        run.log_file.write_text(found.log, encoding="utf-8")
    if found.activity:  # if it says "running", that Start was cut off
        run.live.activity.write(found.activity)
