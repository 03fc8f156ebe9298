import copy
import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.plan.plan import new_settings
from nanogpt.train.optimizers import RowRMSprop
from tests.runs import MICRO, ROOT
from tests.train.test_distributed import loopback_only, torchrun  # noqa: F401
from tests.train.test_trainer import batches, trainer_for

SETTINGS = new_settings(MICRO | {"architecture": "ngram"})


@given(st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=12), min_size=1, max_size=5))
def test_with_one_column_it_is_adam_without_momentum(steps):
    ours = torch.nn.Embedding.from_pretrained(torch.zeros(8, 1), freeze=False, sparse=True)
    dense = copy.deepcopy(ours)
    dense.sparse = False
    rule, adam = RowRMSprop(ours.weight, 0.1, SETTINGS), torch.optim.Adam(dense.parameters(), 0.1, (0.0, 0.99), 1e-12)
    for step, rows in enumerate(steps):
        for table in (ours, dense):
            table.zero_grad()
            (table(torch.tensor(rows)) - torch.arange(1, len(rows) + 1)[:, None] * 9).square().sum().backward()
        with torch.no_grad():
            rule.update(0.1, step, torch.float32)
        adam.step()
    torch.testing.assert_close(ours.weight, dense.weight)


def tables_after(steps, **choices):
    trainer = trainer_for(SETTINGS, **choices)
    losses = [trainer.step(batch, step, 1.0)[0] for step, batch in enumerate(batches(SETTINGS, steps))]
    return trainer.optimizer.table.detach(), torch.stack(losses), trainer.state()["table.variance"]


def test_micro_batches_update_the_table_as_the_whole_batch_does():
    torch.testing.assert_close(tables_after(3, micro_batch=1), tables_after(3), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_precision_tracks_fp32(dtype):
    (_, losses, variance), (_, expected, expected_variance) = tables_after(8, dtype=dtype), tables_after(8)
    torch.testing.assert_close(losses, expected, atol=0.05, rtol=0)
    torch.testing.assert_close(variance.sum(), expected_variance.sum(), atol=0, rtol=0.1)  # fp16's loss scale is gone


@pytest.mark.slow
def test_two_ranks_update_the_table_as_one_does():
    script = """
from nanogpt.train.distributed import init_distributed
from tests.train.test_sparse_table import tables_after

with init_distributed() as world:
    (alone, _, one), (shared, _, two) = tables_after(3), tables_after(3, world=world, micro_batch=1)
    if world.is_main:
        print([alone.abs().max().item(), (alone - shared).abs().max().item(), (two.sum() / one.sum()).item()])
"""
    command = [sys.executable, *torchrun(2), "--no-python", sys.executable, "-c", script]
    largest, difference, variance_ratio = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert difference < 1e-3 * largest
    assert variance_ratio == pytest.approx(1, abs=1e-3)
