"""The formats that runs have been saved in. A record of an earlier one is upgraded as it is read."""

from typing import Any

FORMAT = 3  # the one that is written
FIRST_WITH_PRIVATE_REPO = 3  # before it, a run's model repo held the user's data, paths and log too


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
