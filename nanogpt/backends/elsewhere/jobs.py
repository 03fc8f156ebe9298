"""Goes on with a run on Hugging Face Jobs, which the user pays for by the minute."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import JobHardwareInfo, get_token

from nanogpt import units
from nanogpt.backends.elsewhere import script
from nanogpt.errors import Remedy, UserError
from nanogpt.hub import last_start
from nanogpt.hub.remote import Remote, inspect, token_expires
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.store.record import Record

PLACE = "Hugging Face Jobs"
HARDWARE = "rtx-pro-6000"  # the whole of the card that ZeroGPU lends half of
TORCH = "torch>=2.8,<2.14"
SPARE_SECONDS = 900  # to install, to fetch the run and its first tokens, and for the last push
SHORTEST_SECONDS = 60


@dataclass(frozen=True)
class Launch:
    name: str
    record: Record  # as the Hub has it
    seconds: int  # of training
    hardware: JobHardwareInfo

    @classmethod
    def plan(cls, name: str, repo: str, seconds: float, hardware: str) -> Self:
        """Changes nothing, and spends nothing."""
        if seconds < SHORTEST_SECONDS:
            raise UserError("A job takes minutes to set up, so give it a budget of at least 1m.")
        if token_expires():
            raise UserError(
                "Your token expires, as those from `hf auth login` do, and the job could then save nothing.",
                Remedy("Make a write token at https://huggingface.co/settings/tokens, and set $token to it."),
            )
        record = _idle_run(repo).record
        assert record is not None
        script.repo_to_go_on_from(record := record.replace(settings=record.settings.changed(hub=repo)))
        with hub_errors("the hardware of Jobs"):
            offers = {each.name: each for each in hub().list_jobs_hardware() if each.unit_label == "minute"}
        if hardware not in offers:
            raise UserError(f"Jobs has no hardware {hardware!r}. Choose from: {', '.join(offers)}.")
        return cls(name, record, math.ceil(seconds), offers[hardware])

    @property
    def timeout(self) -> int:
        """Between its chunks a run may wait for tokens, and that is not counted as training."""
        return 60 * math.ceil((1.1 * self.seconds + SPARE_SECONDS) / 60)

    @property
    def most_dollars(self) -> float:
        return math.ceil(self.timeout / 60 * self.hardware.unit_cost_micro_usd / 10**4) / 100

    def facts(self) -> dict[str, str]:
        record, hardware, time = self.record, self.hardware, units.duration(self.seconds)
        card = hardware.accelerator
        return {
            "Run": f"{record.settings.hub}, at step {record.progress}",
            "Training": f"{time} more" if record.finished else f"up to {time}, or until it has finished",
            "Hardware": f"{hardware.name}: {f'{card.quantity} × {card.model}, {card.vram}' if card else 'no GPU'}",
            "Price": f"${60 * hardware.unit_cost_usd:.2f} an hour",
            "Time limit": f"{units.duration(self.timeout)}, with setting up and saving",
            "Costs at most": f"${self.most_dollars:.2f}, from your Hugging Face credit",
            "Secret": "HF_TOKEN, your token",
        }

    def start(self) -> str:
        """Returns the job's address."""
        remote = _idle_run(script.repo_to_go_on_from(self.record))  # again, since the user may have thought long
        with tempfile.TemporaryDirectory() as folder, last_start.reserving(remote, PLACE), hub_errors("the job"):
            (file := Path(folder, "train.py")).write_text(script.script(self.name, self.record, self.seconds))
            return (
                hub()
                .run_uv_job(
                    str(file),
                    dependencies=[*script.requirements(), TORCH],
                    env={last_start.PLACE_VARIABLE: PLACE},
                    secrets={"HF_TOKEN": get_token()},
                    flavor=self.hardware.name,
                    timeout=self.timeout,
                    attempts=1,
                )
                .url
            )


def _idle_run(repo: str) -> Remote:
    remote = inspect(repo)
    if remote is None or remote.record is None:
        raise UserError(f"There is no run in {repo}.")
    remote.model.check_writable()
    if claim := last_start.live_claim(remote):
        raise last_start.TrainedElsewhere(repo, f"on {claim.place}")
    return remote
