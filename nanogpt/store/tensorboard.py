"""Copies saved metrics into TensorBoard's event files."""

import importlib.util

from nanogpt.errors import Remedy, UserError
from nanogpt.store import metrics
from nanogpt.store.run import RunFolder


def check_installed() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise UserError(
            "The package tensorboard is not installed.", Remedy("Install it with pip, or turn $tensorboard off.")
        )


def write_events(run: RunFolder, after_step: int, last_step: int) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(run.folder / "tensorboard") as writer:
        for row in metrics.rows_after(run.metrics, after_step):
            if (step := row.pop("step")) > last_step:
                break
            for name, value in row.items():
                if isinstance(value, str):
                    writer.add_text(name, "    " + value.replace("\n", "\n    "), step)  # a Markdown code block
                elif value is not None and name != metrics.IS_PUBLIC:
                    writer.add_scalar(name, value, step)
