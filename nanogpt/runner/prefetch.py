"""Prepares tokens in a background thread, ahead of the chunks. They wait on disk, so memory stays flat."""

import shutil
import threading

from nanogpt.data.corpus import Corpus
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.run import RunFolder
from nanogpt.train.batches import Window


class Prefetcher:
    def __init__(self, run: RunFolder, checkpoint: Checkpoint) -> None:
        record, task = checkpoint.record, checkpoint.task()
        corpus, settings = Corpus(record.data.train, run.data), record.settings
        # Made here: a task may import transformers, which must not happen in a thread beside a fork.
        self._stream = task.stream(corpus, record.data.held_out, settings.seed, record.cursor)
        self.token_bytes, self._step_tokens = task.token_bytes, settings.rows_per_step * (settings.context + 1)
        self._folder = run.scratch("tokens")
        self._changed = threading.Condition()
        self._windows: list[Window] = []
        self._prepared = self._wanted = record.step * self._step_tokens
        self._error: Exception | None = None
        self._is_closed = False
        threading.Thread(target=self._prepare, name="prefetch", daemon=True).start()

    def prepare_until(self, step: int) -> None:
        with self._changed:
            self._wanted = step * self._step_tokens
            self._changed.notify_all()

    def wait_for(self, step: int, timeout: float) -> int:
        """The last step whose tokens are ready, once that is `step` or `timeout` has passed."""
        self.prepare_until(step)
        with self._changed:
            self._changed.wait_for(lambda: self._error or self._prepared >= step * self._step_tokens, timeout)
            return self._prepared // self._step_tokens

    @property
    def error(self) -> Exception | None:
        """Why no more tokens will come."""
        return self._error

    def windows_from(self, step: int) -> tuple[Window, ...]:
        """The prepared windows that steps from `step` on need. Earlier ones are deleted."""
        with self._changed:
            while self._windows and self._windows[0].end <= step * self._step_tokens:
                self._windows.pop(0).path.unlink(missing_ok=True)
            return tuple(self._windows)

    def close(self) -> None:
        """Does not wait for the thread, which may be waiting for the network."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _prepare(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed or self._prepared < self._wanted)
                if self._is_closed:
                    return
                cursor, tokens = next(self._stream)
                with self._changed:
                    if len(tokens) and not self._is_closed:
                        window = Window(self._folder / str(self._prepared), cursor, self._prepared, len(tokens))
                        window.path.write_bytes(tokens.data)
                        self._windows.append(window)
                        self._prepared = window.end
                        self._changed.notify_all()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
        finally:
            self._stream.close()
