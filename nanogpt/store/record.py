"""run.json: a checkpoint's state other than its tensors."""

import math
import operator
import re
from typing import Annotated, Any, Self

from pydantic import Field, FiniteFloat, ValidationInfo, field_validator

from nanogpt.config.settings import MAX_STEPS, Precision, Settings
from nanogpt.data.chat.packing import SLOT
from nanogpt.data.corpus import Cursor
from nanogpt.data.source import FrozenModel, Source
from nanogpt.data.stream import Span
from nanogpt.data.tasks import Task, task_of
from nanogpt.model.spec import Shape
from nanogpt.store.phase import Count, Phase, Seconds

VALIDATION_FILE = "validation.safetensors"  # in the run's data folder
REPLAY_FILE = "replay.bin"  # likewise
PRIVATE = "(private)"  # in a redacted record, in place of a name, a path or a prompt

SetAsideName = Annotated[str, Field(pattern=r"^set-aside/step-[0-9a-f-]{1,60}$")]
Lineage = dict[str, Count]  # a vector clock: start_id -> how many checkpoints that Start saved


class Data(FrozenModel):
    train: Source
    validation: Source | None  # None if it is `validation_rows` of `train`
    held_out: tuple[Span, ...]
    trained_rows: tuple[Span, ...] = ()  # validated on, where there are too few to hold any out
    validation_digest: str  # of the file of its tokens
    bytes_per_token: float = Field(gt=1e-9, allow_inf_nan=False)  # of the validation text
    tokens: Count  # in an epoch
    replay_digest: str | None = None  # of the table of general replies, once a step has used it
    corrections: tuple[str, ...] = ()  # the ids of those that have been added to `train`
    pairs: int = Field(0, ge=0, lt=SLOT, exclude_if=operator.not_)  # in `train`, for DPO
    unwritten: Count = Field(0, exclude_if=operator.not_)  # passages in `train` that still wait for their questions
    resting: Source | None = Field(None, exclude_if=operator.not_)  # its other rows while it learns pairs, or its pairs

    @property
    def validation_rows(self) -> tuple[Span, ...]:
        return self.held_out or self.trained_rows

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.train, self.validation, self.resting) if source]

    @field_validator("train", "validation", "resting")
    @classmethod
    def _check_source(cls, source: Source | None, info: ValidationInfo) -> Source | None:
        if source is None:
            return None
        if not source.files or (not source.copy_name if source.kept else info.field_name == "resting"):
            raise ValueError("the data has no files")
        if hub := source.hub:
            if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*@[0-9a-f]{40,64}", f"{hub.repo}@{hub.revision}"):
                raise ValueError("the dataset is not a repo of the Hub at a commit")
            if any({"", ".."} & set(file.path.split("/")) for file in source.files):
                raise ValueError("a file lies outside the dataset's repo")
        return source


class Execution(FrozenModel):
    """How steps are computed. Chosen once for a device, because each choice changes the rounding."""

    device: str
    processes: int = Field(ge=1)
    dtype: Precision
    micro_batch: int = Field(ge=1)
    compile: bool
    compile_failed: bool = Field(False, exclude_if=operator.not_)  # so a later Start tries again
    checkpoints_activations: bool = Field(False, exclude_if=operator.not_)
    peak_flops: float = Field(gt=0)  # of one device's matrix multiplication, as measured


class Pace(FrozenModel):
    """Seconds, as last measured."""

    step: Seconds
    opening: Seconds  # a chunk's time before its steps, less any compiling from cold
    closing: Seconds  # and after them


class Best(FrozenModel):
    step: Count
    loss: FiniteFloat
    validations_since: int = 0


class FinishedModel(FrozenModel):
    """The weights that a run had finished with, before it was made longer, or those that it had before it grew."""

    step: Count
    val_loss: FiniteFloat | None
    digest: str


class Record(FrozenModel):
    id: str
    lineage: Lineage = {}
    settings: Settings
    asked: dict[str, Any]  # the user's overrides at creation, which the data or the tokenizer may have overruled
    data: Data
    parameters: Count  # with LoRA, those of the frozen base
    base_licence: str | None = Field(None, max_length=200, exclude_if=operator.not_)
    base_digest: str | None = None  # with LoRA, of the run's own copy of its base, if it needs one
    is_redacted: bool = False  # it lacks the names, paths and prompts that a model repo does not get

    phases: tuple[Phase, ...] = Field(min_length=1)
    finished: str | None = None  # the reason, once it has
    finished_models: tuple[FinishedModel, ...] = ()  # those that are kept, oldest first
    set_aside: dict[SetAsideName, str] = {}  # the digest of each copy that lost to one trained apart from it

    step: Count = 0
    cursor: Cursor = Cursor()
    execution: Execution | None = None
    loss_scaler: dict[str, Any] = {}

    loss: FiniteFloat | None = None
    val_loss: FiniteFloat | None = None
    best: Best | None = None

    pace: Pace | None = None
    held_seconds: Seconds = 0
    step_seconds: Seconds = 0
    peak_memory: Count = 0
    token_offset: int = Field(0, gt=-(2**63), lt=2**63, exclude_if=operator.not_)  # for earlier steps of another size

    @property
    def phase(self) -> Phase:
        """The one that is under way, or that the run finished with."""
        return self.phases[-1]

    @property
    def growths(self) -> list[Phase]:
        """The phases that began with a larger model."""
        return [phase for phase in self.phases if phase.grown_from]

    @property
    def grown_at(self) -> int:
        """The step since which the model has had its shape."""
        return max((phase.start for phase in self.growths), default=0)

    @property
    def optimizer_from(self) -> int:
        """The step since which the optimizer has had its state. Another loss has gradients of another size."""
        return max((phase.start for phase in self.phases if phase.grown_from or phase.has_other_loss), default=0)

    @property
    def growth_marks(self) -> dict[int, str]:
        return {phase.start: f"grew to {self.shape_at(phase.start + 1)}" for phase in self.growths}

    def shape_at(self, step: int) -> Shape:
        """With which the model reached that step."""
        later = (phase.grown_from for phase in self.growths if phase.start >= step)
        return next(later, None) or Shape.of(self.settings)

    @property
    def total_steps(self) -> int:
        return MAX_STEPS if self.phase.end is None else self.phase.end

    @property
    def progress(self) -> str:
        end, about = self.phase.end, "about " * self.phase.is_estimate
        return f"{self.step:,}" + ("" if end is None else f" of {about}{end:,}")

    @property
    def task(self) -> type[Task]:
        return task_of(self.data.train)

    @property
    def system_prompt(self) -> str | None:
        """None also for someone else's run, whose own is private."""
        return None if self.settings.system_prompt == PRIVATE else self.settings.system_prompt

    @property
    def tokens(self) -> int:
        return self.step * self.settings.tokens_per_step + self.token_offset

    @property
    def val_bits_per_byte(self) -> float | None:
        return None if self.val_loss is None else bits_per_byte(self.val_loss, self.data.bytes_per_token)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def with_data(self, **changes: Any) -> Self:
        return self.replace(data=self.data.model_copy(update=changes))

    def with_phase(self, **changes: Any) -> Self:
        return self.replace(phases=(*self.phases[:-1], self.phase.model_copy(update=changes)))

    def with_next(self, phase: Phase) -> Self:
        """A phase in which no step was taken is replaced, but not the growth or the loss that it began with."""
        if (last := self.phase).grown_from and last.start == phase.start:
            phase = phase.after_growth(last.grown_from, last.rate.warmup_steps)
        if last.has_other_loss and last.start == phase.start:
            phase = phase.model_copy(update={"has_other_loss": True})
        earlier = (old for old in self.with_phase(end=phase.start).phases if old.start < phase.start)
        return self.replace(phases=(*earlier, phase), finished=None)

    def saved_by(self, start_id: str) -> Self:
        return self.replace(lineage=self.lineage | {start_id: self.lineage.get(start_id, 0) + 1})


def bits_per_byte(loss: float, bytes_per_token: float) -> float:
    return loss / math.log(2) / bytes_per_token


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # a larger power overflows


def descends(later: Lineage, earlier: Lineage) -> bool:
    """Whether `later` is `earlier`, or was trained on from it."""
    return all(later.get(start_id, 0) >= saves for start_id, saves in earlier.items())
