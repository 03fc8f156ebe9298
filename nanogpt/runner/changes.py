"""Changes to a run between two chunks, off the device's clock: a new length, new settings, or a larger model."""

from safetensors.torch import load_file, save_file

from nanogpt import units
from nanogpt.backends.local import Backend
from nanogpt.errors import Notify
from nanogpt.hub.pull import complete
from nanogpt.model.growth import grown
from nanogpt.model.spec import WEIGHTS, Shape
from nanogpt.plan import growth
from nanogpt.plan.estimate import Cost
from nanogpt.plan.phases import More, with_more
from nanogpt.store import checkpoint, inventory, stages
from nanogpt.store.checkpoint import BEST, Checkpoint
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder
from nanogpt.train import estimates


def lengthened(record: Record, more: More, backend: Backend, *, must_grow: bool) -> Record:
    """With the phase that `more` asks for, on a larger model if that is due."""
    machine = backend.machine(record.settings.device)
    if record.finished and growth.may_grow(record):
        seconds = (more.seconds or 0) - estimates.OVERHEADS[machine.kind].compile_seconds
        steps = more.steps or seconds * backend.speedup(record) / Cost.of(record, machine.kind).step
        larger = growth.shape_for(record, steps * growth.step_flops(record.settings), machine)
        if larger := larger or (growth.next_rung(record, machine) if must_grow else None):
            record = growth.with_shape(record, larger)
    return with_more(record, more, machine)


def save_changes(run: RunFolder, current: Checkpoint, record: Record, start_id: str, notify: Notify) -> Checkpoint:
    """The model is kept as it is, if the changes make a finished run longer or make the model grow."""
    was = current.record
    if record == was:
        return current
    if record.settings.hub != was.settings.hub:  # nothing may stay behind in the old repo
        complete(run, was, inventory.parts(current))
    grows = Shape.of(record.settings) != Shape.of(was.settings)
    if grows or (was.finished and not record.finished):
        record = record.replace(finished_models=stages.keep(run, current))
        notify(f"The {'finished ' * bool(was.finished)}model of step {was.step:,} is kept.")
    saved = (_commit_grown if grows else checkpoint.amend)(run, current, record.saved_by(start_id))
    if grows:
        notify(growth.describe(was.settings, record.settings))
    dropped = [model for model in was.finished_models if model not in record.finished_models]
    stages.remove(run, dropped)
    for model in dropped:
        notify(f"The model of step {model.step:,} is dropped, to stay in {units.size(stages.MAX_BYTES)}.")
    return saved


def _commit_grown(run: RunFolder, current: Checkpoint, record: Record) -> Checkpoint:
    """The best weights grow too. The optimizer's state is left behind."""
    shape, seed = Shape.of(record.settings), record.settings.seed + record.step
    with checkpoint.scratch(run, "save") as staging:
        for part in ("", BEST) if record.best else ("",):
            old, new = current.folder / part, staging / part
            checkpoint.link(old, new, set(current.model_files) - {WEIGHTS})
            weights = grown(load_file(old / WEIGHTS), shape.write_config(old, new), seed)
            save_file(weights, new / WEIGHTS, metadata={"format": "pt"})
        return checkpoint.commit(run, staging, record)
