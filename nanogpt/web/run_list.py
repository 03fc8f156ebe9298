"""The runs, for a page that asks every second: the disk is read each time, and the Hub only now and then."""

import threading
import time
from dataclasses import replace

from nanogpt.hub import catalog
from nanogpt.hub.catalog import Listing

HUB_SECONDS = 120  # a search takes a request for each repo, and the Hub limits those


class RunList:
    def __init__(self) -> None:
        self._searching = threading.Lock()
        self._found, self._names_on_disk, self._expires = Listing([]), set[str](), 0.0

    def expire(self) -> None:
        """The next `read` asks the Hub."""
        with self._searching:
            self._expires = 0.0

    def read(self) -> Listing:
        with self._searching:
            on_disk = {entry.summary.run: entry for entry in catalog.list_runs(with_hub=False).entries}
            if time.monotonic() > self._expires or on_disk.keys() != self._names_on_disk:
                self._found = catalog.list_runs()
                self._names_on_disk, self._expires = set(on_disk), time.monotonic() + HUB_SECONDS
            return replace(self._found, entries=[on_disk.get(each.summary.run, each) for each in self._found.entries])
