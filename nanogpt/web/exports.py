"""Makes the files of a download, and serves them. They bypass Gradio's cache, which would keep a copy."""

import itertools
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from nanogpt.api import Run
from nanogpt.errors import UserError, explain
from nanogpt.export.folder import parts_of, zipped
from nanogpt.export.gguf import QUANTIZATIONS
from nanogpt.store import checkpoint
from nanogpt.web import wording
from nanogpt.web.download_choices import LATEST, export_options
from nanogpt.web.worker import in_worker

MAX_SECONDS = 900  # for an export, which checks the model's logits
_FILE_NAMES = {"model": "{}.zip", "run": "{}-run.zip", "gguf": "{}.gguf"}
_FILE_NAMES |= {kind: f"{{}}-{kind}.zip" for kind in QUANTIZATIONS}  # a GGUF file with its Modelfile


class Export:
    """A thread begins it when it is made. Its files stay on the disk until neither the page nor a reply holds it."""

    def __init__(self, run: Run, kind: str, key: str) -> None:
        if kind not in _FILE_NAMES:
            raise UserError(f"The downloads are: {', '.join(_FILE_NAMES)}.")
        if (current := checkpoint.latest(run.files)) is None:
            raise checkpoint.missing(run.files)
        key = LATEST if kind == "run" else key
        self.run, self.kind, self.record, self._options = run, kind, current.record, export_options(key)
        self.stem = run.name if key == LATEST else f"{run.name}-{key}"
        self.file_name, self.id = _FILE_NAMES[kind].format(self.stem), secrets.token_hex(8)
        self.address = f"download/{run.name}/{kind}?{urlencode({'weights': key, 'export': self.id})}"
        self.began, self.size = time.monotonic(), 0
        self.error: str | None = None
        self._files: dict[str, Path] = {}  # by their place in the archive
        self._kept = ExitStack()
        weakref.finalize(self, self._kept.close)
        self.thread = threading.Thread(target=self._make, name="export", daemon=True)
        self.thread.start()

    def _make(self) -> None:
        try:
            run, kind = self.run, self.kind
            making = run.whole() if kind == "run" else _model(run, kind, self.stem, self._options)
            files = self._kept.enter_context(making)
            folder = self.stem if kind in ("model", "run") else f"{self.stem}-{kind}"
            self._files = {f"{folder}/{place}": file for place, file in files.items()}
            self.size = sum(file.stat().st_size for file in files.values())
        except Exception as error:
            self.error = explain(error)

    def content(self) -> Iterator[bytes]:
        self.thread.join()
        if self.error:
            raise UserError(self.error)
        if self.kind == "gguf":
            yield from parts_of(self._files[f"{self.stem}-gguf/{self.file_name}"])
        else:
            yield from zipped(self._files.items())


@contextmanager
def _model(run: Run, kind: str, stem: str, options: dict[str, Any]) -> Iterator[dict[str, Path]]:
    with checkpoint.snapshot(run.files) as newest:  # its folder, with the export put there, is removed afterwards
        out = newest.folder / "export"
        if kind == "model":
            job = partial(run.export, out)
        else:
            quantize: Any = "f32" if kind == "gguf" else kind
            job = partial(run.export, out / f"{stem}.gguf", format="gguf", quantize=quantize)
        list(in_worker(partial(job, **options), MAX_SECONDS))
        yield {file.name: file for file in sorted(out.iterdir())}


def download_route(latest: Callable[[], Export | None]) -> Route:
    """An address that does not name the `latest` export gets a new one, and is silent until that is done."""

    def download(request: Request) -> Response:
        export, path, query = latest(), request.path_params, request.query_params
        try:
            if export is None or export.id != query.get("export"):
                export = Export(Run(path["run"]), path["kind"], query.get("weights", LATEST))
            first = next(content := export.content())  # any error comes before the reply has begun
        except (UserError, OSError) as error:
            return PlainTextResponse(wording.for_page(explain(error)), 404)
        headers = {"Content-Disposition": f'attachment; filename="{export.file_name}"', "Cache-Control": "no-store"}
        return StreamingResponse(itertools.chain([first], content), 200, headers, "application/octet-stream")

    return Route("/download/{run}/{kind}", download)
