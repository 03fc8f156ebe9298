import zlib

import pytest
import torch

from nanogpt.train.trainer import Trainer


@pytest.fixture
def watch_tokens(monkeypatch):
    """Gives a checksum of each step's labels, after the part of its inputs that a release recorded."""

    def watch(inputs_of):
        seen, step = [], Trainer.step

        def watched(trainer, batch, *arguments):
            tokens = torch.cat((inputs_of(batch), batch.labels), dim=1)
            seen.append(zlib.crc32(tokens.numpy().astype("<i8").tobytes()))
            return step(trainer, batch, *arguments)

        monkeypatch.setattr(Trainer, "step", watched)
        return seen

    return watch
