"""The formats that runs have been saved in. A record of an earlier one is upgraded as it is read."""

from typing import Any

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
            if (digest := stage.pop("weights_digest"))
        ]
        for source in filter(None, (record["data"]["train"], record["data"]["validation"])):
            source["rules"] = 2
    return record
