"""The playground's jobs. They run in its worker process, and keep the model there from one to the next."""

from collections.abc import Callable, Sequence
from functools import cached_property

from nanogpt.api import Run
from nanogpt.config.sampling import Sampling
from nanogpt.evaluate.inference import Model
from nanogpt.store import checkpoint

OnText = Callable[[str], object]


class _Loaded:
    def __init__(self, run: Run, *, best: bool) -> None:
        self.run, self.ours = run, run.load(best=best, device="cpu")

    @cached_property
    def base(self) -> Model:
        return self.run.load_base(self.ours, device="cpu")


_kept: dict[object, _Loaded] = {}  # one at most


def _loaded(run: Run, *, best: bool) -> _Loaded:
    current = checkpoint.latest(run.files)
    key = (run.path, best, current and tuple(current.digests.values()))
    if key not in _kept:
        _kept.clear()  # before the next is loaded, so that the two are never in memory together
        _kept[key] = _Loaded(run, best=best)
    return _kept[key]


def generate(run: Run, prompt: str, options: Sampling, *, best: bool, on_text: OnText) -> None:
    _loaded(run, best=best).ours.generate(prompt, options, on_text)


def chat(
    run: Run, messages: Sequence[object], options: Sampling, *, best: bool, of_base: bool, on_text: OnText
) -> None:
    loaded = _loaded(run, best=best)
    (loaded.base if of_base else loaded.ours).chat(messages, options, on_text)
