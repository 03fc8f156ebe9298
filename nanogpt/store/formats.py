"""The formats that runs have been saved in. A record of an earlier one is upgraded as it is read."""

from typing import Any

from nanogpt.config.settings import MAX_STEPS, Settings
from nanogpt.store.phase import Phase, Rate

FORMAT = 3  # the one that is written


def is_pushed_whole(format: int) -> bool:
    """Whether a model repo in this format got the user's data, paths and log too, for lack of a private repo."""
    return format < 3


def upgraded(record: dict[str, Any], format: int) -> dict[str, Any]:
    """The contents of run.json, as `FORMAT` has them."""
    if format < 3:
        # A stage held the digest of the model that it began from, unless that had been dropped.
        record["finished_models"] = [
            {"step": stage["start"], "val_loss": stage["val_loss"], "digest": digest}
            for stage in record.get("stages", ())
            if (digest := stage["weights_digest"])
        ]
        record["phases"] = _phases(record)
        record["settings"]["grow"] = False  # its owner has never heard of that
        for source in filter(None, (record["data"]["train"], record["data"]["validation"])):
            source["rules"] = 2
    return record


def _phases(record: dict[str, Any]) -> list[Phase]:
    """Takes out the fields that held a run's length, beside its settings, before there were phases."""
    settings, stages = Settings.model_validate(record["settings"]), record.pop("stages", ())
    total, is_fixed = record.pop("total_steps"), record.pop("length_is_fixed", True)
    ends, rate = [*(stage["start"] for stage in stages), total], Rate.of(settings)
    if settings.open_ended:
        return [Phase(end=None, rate=rate, is_averaged=True)]
    in_epochs = settings.steps_in_epochs(record["data"]["tokens"])
    phases = [Phase(end=ends[0], rate=rate, seconds=settings.budget, latest_end=in_epochs or MAX_STEPS)]
    for stage, end in zip(stages, ends[1:], strict=True):
        falling = Rate(peak=stage["peak"], decay_share=1, floor=0.3)
        phases.append(
            Phase(
                start=stage["start"],
                end=end,
                rate=rate if settings.schedule == "constant" else falling,
                is_averaged=True,
                seconds=stage["seconds"],
                held_before=stage["held_before"],
                val_loss_before=stage["val_loss"],
            )
        )
    return [*phases[:-1], phases[-1].model_copy(update={"is_estimate": not is_fixed})]
