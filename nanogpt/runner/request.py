"""What one Start is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nanogpt.config.settings import Overrides
from nanogpt.hub.choice import Side
from nanogpt.store.run import RunFolder


@dataclass(frozen=True)
class TrainRequest:
    run: RunFolder
    overrides: Overrides = field(default_factory=dict)
    default_hub: str | None = None  # for a run that has no repo yet
    uploads: Sequence[Path] = ()
    for_assistant: bool = False  # a new run's tables hold conversations
    must_be_new: bool = False
    until_step: int | None = None
    more: int | str | None = None  # steps or time, for a finished run
    keep: Side | None = None  # the copy that wins if the two have diverged
    cap: float | None = None  # on the seconds that ZeroGPU is held
    who: str = ""
