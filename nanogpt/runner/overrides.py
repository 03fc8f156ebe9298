"""What may change when a run resumes."""

from nanogpt.config.settings import HUB_PREFIX, LENGTHS, Overrides, is_free, typed
from nanogpt.data.resolve import absolute, is_on_hub
from nanogpt.data.restore import moved
from nanogpt.errors import Remedy, UserError
from nanogpt.plan.phases import with_length
from nanogpt.store.record import Data, Record

_HARDWARE = ("device", "dtype", "micro_batch", "compile")


class Contradiction(UserError):
    """Settings that were asked for differ from those that the run is bound to."""


def reconcile(record: Record, overrides: Overrides) -> Record:
    """The record with the changes that are allowed. If any other is asked for, all are named and none is made."""
    overrides, old = typed(overrides), record.settings
    for key in {"data", "val_data"} & overrides.keys():
        overrides[key] = overrides[key] and absolute(overrides[key]).removeprefix(HUB_PREFIX)
    length = next((key for key in LENGTHS if overrides.get(key)), None)
    changes = {
        key: value
        for key, value in overrides.items()
        if value != getattr(old, key)
        and (key == length or key not in LENGTHS)
        and (is_free(key) or key in ("data", "val_data", length) or value != record.asked.get(key, ...))
    }
    clashes = {key: value for key, value in changes.items() if not is_free(key)}

    for key, role in (("data", "train"), ("val_data", "validation")):
        if clashes.get(key) and not is_on_hub(clashes[key]) and (data := _moved(record.data, role, clashes[key])):
            record = record.replace(data=data)
            del clashes[key]
    if length in clashes and (longer := with_length(record, length, clashes[length])):
        record = longer
        del clashes[length]
    if clashes:
        named = "; ".join(f"{key} is {getattr(old, key)}, not {value}" for key, value in clashes.items())
        remedy = "Leave them out, or train a new run under another name."
        if length in clashes and record.phase.end is not None:
            way = "This run is made longer with $more" if record.phase.start else "A run cannot be made shorter"
            remedy += f" {way}; $until_step pauses it."
        raise Contradiction(f"These settings contradict the run: {named}. Nothing was changed.", Remedy(remedy))

    if record.execution and any(changes[key] != getattr(record.execution, key) for key in changes.keys() & _HARDWARE):
        record = record.replace(execution=None, pace=None)
    if "patience" in changes and record.step < record.total_steps:
        record = record.replace(finished=None)
    return record.replace(settings=record.settings.changed(**changes))


def _moved(data: Data, role: str, name: str) -> Data | None:
    """`data` with its `role` source at `name`, if that holds its files. Validation files move with their folder."""
    source = getattr(data, role) and moved(getattr(data, role), name)
    if not source:
        return None
    beside = role == "train" and data.validation and moved(data.validation, name)
    return data.model_copy(update={role: source} | ({"validation": beside} if beside else {}))
