"""Run these first on a machine with a card: pytest -m gpu"""

import pytest
import torch

from nanogpt.plan.plan import new_settings
from tests.runs import rows, trained, weights
from tests.train.test_trainer import batches, trainer_for

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda", "dtype": "auto", "width": 128, "context": 128, "depth": 2}
NGRAM = {"architecture": "ngram"}


@pytest.mark.parametrize(
    "given", [{}, {"compile": True}, {"compile": True, "dropout": 0.1}, {"dtype": "fp16"}, NGRAM], ids=str
)
def test_a_deterministic_chunked_run_equals_an_unbroken_one(given):
    given = ON_GPU | {"deterministic": True, "steps": 20} | given
    trained("whole", per_request=20, **given)
    assert trained("parts", per_request=7, **given).record.execution.compile == given.get("compile", False)
    assert weights("whole") == weights("parts")


@pytest.mark.parametrize(
    "given",
    [{}, {"kv_heads": 1}, {"fp8": True}, {"preset": "classic"}, {"compile_mode": "max-autotune"}, NGRAM],
    ids=str,
)
def test_compiled_mixed_precision_tracks_the_cpu(given):
    trained("cpu", steps=20, **ON_GPU | given | {"device": "cpu", "dtype": "fp32", "fp8": False})
    assert trained("gpu", steps=20, compile=True, **ON_GPU | given).record.execution.compile
    assert [row["loss"] for row in rows("gpu")] == pytest.approx([row["loss"] for row in rows("cpu")], abs=0.1)


@pytest.mark.parametrize("given", [{}, NGRAM], ids=str)
def test_a_compiled_step_never_waits_for_the_device(given):
    settings = new_settings({"preset": "small", "batch_size": 8} | given)
    trainer = trainer_for(settings, torch.device("cuda"), dtype="bf16", compile=True)
    first, second = batches(settings, 2, "cuda")
    trainer.step(first, 0, 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = trainer.step(second, 1, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()
