"""A run's folder: its name, its files and its log."""

import glob
import os
import re
import stat
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nanogpt.errors import UserError, redact
from nanogpt.store import metrics
from nanogpt.store.live import LiveStatus

DEFAULT_NAME = "default"
LOG_BYTES = 64_000  # in log.txt and the older log.txt.1 together
_OLDER_LOG = "log.txt.1"
_OWN_PATHS = (  # in a run's folder
    *("checkpoint-[0-9]*", "checkpoint-[0-9]*/*", "checkpoint-[0-9]*/best/*", "data", "data/*"),
    *("metrics.jsonl", "results.json", "log.txt", _OLDER_LOG, "milestones", "set-aside", "tensorboard"),
    *("scores.json", "stages", "stages/*", "stages/*/*"),
    *("report.json", "corrections.json", ".replies", ".replies/*", ".replies/*/*"),
    *(".lock", ".lock-guard", ".corrections-lock", ".stop", ".*.json"),
)


def home() -> Path:
    return Path(os.environ.get("NANOGPT_HOME") or "checkpoints").expanduser().absolute()


def log_line(text: str, when: float | None = None) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(when))}  {redact(text)}"


@dataclass(frozen=True)
class RunFolder:
    folder: Path

    @classmethod
    def named(cls, name: str, parent: Path | None = None) -> "RunFolder":
        if not re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,62}[A-Za-z0-9])?", name, re.ASCII) or re.search(r"\.\.|--", name):
            raise UserError(f"{name[:80]!r} cannot name a run. Use up to 64 letters and digits, joined by - _ or .")
        return cls((parent or home()) / name)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def data(self) -> Path:
        return self.folder / "data"

    @property
    def metrics(self) -> Path:
        return self.folder / metrics.FILE

    @property
    def log_file(self) -> Path:
        return self.folder / "log.txt"

    @property
    def live(self) -> LiveStatus:
        return LiveStatus(self.folder)

    def check_no_links(self) -> None:
        """A folder from elsewhere must not lead a read or a write to another file of this machine."""
        for pattern in _OWN_PATHS:
            for name in glob.glob(pattern, root_dir=self.folder):  # noqa: PTH207 - Path.glob skips a dangling link
                with suppress(FileNotFoundError):  # a save has just replaced it
                    if stat.S_IFMT((self.folder / name).lstat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
                        raise UserError(
                            f"{self.folder / name} is a link or a special file, and a run must hold its own files. "
                            "Nothing was changed. Delete it, or put a copy in its place."
                        )

    def scratch(self, purpose: str) -> Path:
        """A new folder on the run's disk. If its process dies, the next Start removes it."""
        folder = self.folder / f".scratch-{os.getpid()}-{purpose}-{uuid.uuid4().hex[:8]}"
        folder.mkdir()
        return folder

    def log(self, text: str) -> None:
        """It takes no lock and keeps no file open: the parent and a forked worker both log, and either may rotate."""
        line = f"{log_line(text)}\n".encode(errors="replace")
        with suppress(OSError):  # no log yet
            if self.log_file.stat().st_size + len(line) >= LOG_BYTES // 2:
                self.log_file.replace(self.folder / _OLDER_LOG)
        with suppress(OSError), self.log_file.open("ab") as file:  # a full disk loses only the line
            file.write(line)

    def log_tail(self, characters: int) -> str:
        text = ""
        for file in (self.folder / _OLDER_LOG, self.log_file):
            with suppress(OSError):
                text += file.read_text(encoding="utf-8", errors="replace")
        return text if len(text) <= characters else text[-characters:].partition("\n")[2]
