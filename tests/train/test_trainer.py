import contextlib
import copy
import math
import platform
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanogpt.model.folder import config_for, new_model
from nanogpt.model.interface import Batch
from nanogpt.plan.plan import new_settings
from nanogpt.store.phase import Rate
from nanogpt.store.record import Execution
from nanogpt.train import compiler
from nanogpt.train.distributed import SINGLE_PROCESS
from nanogpt.train.optimizers import Optimizer
from nanogpt.train.trainer import Trainer
from tests.runs import MICRO, trained
from tests.runs import rows as metrics_of

CPU = torch.device("cpu")


def trainer_for(settings, device=CPU, model=None, world=SINGLE_PROCESS, **choices):
    choices = {"dtype": "fp32", "micro_batch": settings.batch_size, "compile": False} | choices
    execution = Execution(device="", processes=world.size, peak_flops=1, **choices)
    return Trainer(model or new_model(config_for(settings), 0), settings, execution, device, world)


def batches(settings, steps, device=CPU):
    shape, generator = (steps, settings.batch_size, settings.context + 1), torch.Generator().manual_seed(0)
    return [Batch.from_rows(rows) for rows in torch.randint(40, shape, generator=generator).to(device)]


def partly_ignored(settings):
    """Of its four sequences, the first has no label that counts, and the second has five."""
    inputs, labels, *_ = batches(settings, 1)[0]
    labels = labels.clone()
    labels[0], labels[1, 5:] = -100, -100
    return Batch(inputs, labels)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch.optim.Muon came with torch 2.9")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_and_adamw_agree_with_torchs(dtype):
    settings = new_settings(MICRO | {"width": 20, "mlp_width": 50})
    ours = new_model(config_for(settings), 0)
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours)
    optimizer = Optimizer(ours, settings, CPU, dtype)
    betas, (embedding, head) = (settings.beta1, settings.beta2), (theirs.model.embed_tokens, theirs.lm_head)
    references = [
        torch.optim.Muon(theirs.model.layers.parameters(), settings.lr, settings.weight_decay, settings.momentum),
        torch.optim.AdamW(embedding.parameters(), settings.embedding_lr, betas, 1e-10, 0),
        torch.optim.AdamW(head.parameters(), settings.head_lr, betas, 1e-10, 0),
    ]
    torch.manual_seed(0)
    for step in range(4):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = mine.grad.normal_().clone()
        optimizer.step(step, 1.0)
        for reference in references:
            reference.step()
    for (name, mine), other, start in zip(
        ours.named_parameters(), theirs.parameters(), before.parameters(), strict=True
    ):
        assert (mine - other).norm() / (other - start).norm() < (0.04 if "layers" in name else 1e-5), name


def test_adamuons_first_update_is_the_papers():
    settings = new_settings(MICRO | {"optimizer": "adamuon", "weight_decay": 0})
    model = new_model(config_for(settings), 0)
    optimizer = Optimizer(model, settings, CPU, torch.float32)
    weight = model.model.layers[0].mlp.fc2.weight
    u, _, v = torch.linalg.svd(
        weight.grad.normal_(generator=torch.Generator().manual_seed(0)).sign(), full_matrices=False
    )
    optimizer.step(0, 1.0)
    assert weight.square().mean().sqrt().item() == pytest.approx(0.2 * settings.lr, rel=1e-3)
    assert (weight.sign() == -(u @ v).sign()).float().mean() > 0.9  # the variance is the square, so signs remain


def test_classic_tracks_a_plain_pytorch_loop_step_for_step():
    settings = new_settings(
        {"preset": "classic", "depth": 2, "width": 32, "context": 16, "batch_size": 4, "vocab_size": 300}
    )
    settings = settings.changed(warmup_steps=5, lr=3e-3, embedding_lr=3e-3, head_lr=3e-3, clip=0.5)
    trainer = trainer_for(settings, micro_batch=2)
    config = transformers.GPT2Config(vocab_size=300, n_positions=16, n_embd=32, n_layer=2, n_head=4)
    plain = transformers.GPT2LMHeadModel(config).eval()
    plain.load_state_dict(trainer.model.hf.state_dict())
    groups = [
        {"params": [x for x in plain.parameters() if (x.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, batch in enumerate(batches(settings, 30)):
        for group in adamw.param_groups:
            group["lr"] = 3e-3 * (
                (step + 1) / 5 if step < 5 else 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 5) / 25))
            )
        loss = F.cross_entropy(plain(batch.inputs).logits.flatten(0, 1), batch.labels.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        adamw.step()
        adamw.zero_grad()
        ours = trainer.step(batch, step, Rate.of(settings).at(step, 0, 30))
        torch.testing.assert_close(ours, torch.stack((loss, norm)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("given", "rates"),
    [
        ({"schedule": "constant", "warmup_steps": 2}, [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ({"schedule": "linear", "decay_share": 0.5, "lr_floor": 0.2}, [1, 1, 1, 1, 1, 0.8, 0.6, 0.4]),
        ({"schedule": "cosine", "warmup_steps": 4, "lr_floor": 0}, [0.25, 0.5, 0.75, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(given, rates):
    assert [Rate.of(new_settings(given)).at(step, 0, 8) for step in range(8)] == pytest.approx(rates, abs=1e-4)


@pytest.mark.parametrize("architecture", ["nanochat", "gpt2"])
def test_the_loss_is_a_mean_over_the_labels_that_count_in_all_micro_batches(architecture):
    settings = new_settings(MICRO | {"architecture": architecture})
    trainer = trainer_for(settings, micro_batch=1)
    batch = partly_ignored(settings)
    hf = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config_for(settings)))
    hf.load_state_dict(getattr(trainer.model, "hf", trainer.model).state_dict())
    loss = F.cross_entropy(hf(batch.inputs).logits.flatten(0, 1), batch.labels.flatten())
    loss.backward()
    expected = torch.stack((loss, torch.nn.utils.clip_grad_norm_(hf.parameters(), 1)))
    torch.testing.assert_close(trainer.step(batch, 0, 1.0), expected, atol=1e-5, rtol=1e-4)


def test_a_batch_with_no_label_that_counts_has_no_loss_and_no_gradient():
    settings = new_settings(MICRO)
    inputs = batches(settings, 1)[0].inputs
    assert trainer_for(settings).step(Batch(inputs, torch.full_like(inputs, -100)), 0, 1.0).tolist() == [0, 0]


class OneDevice(TorchDispatchMode):
    """Rejects what would be a stray CPU tensor, or a wait for the device, on a GPU."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert "local_scalar_dense" not in str(function), "a hidden sync"
        result = function(*args, **(kwargs or {}))
        devices = {x.device.type for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)}
        assert devices <= {"meta"}, f"{function} mixes devices"
        return result


@pytest.mark.parametrize("optimizer", ["muon", "adamuon", "adamw"])
def test_a_step_touches_no_cpu_tensor_and_never_waits(optimizer):
    settings = new_settings(MICRO | {"optimizer": optimizer, "kv_heads": 1, "dropout": 0.1})
    trainer = trainer_for(settings, torch.device("meta"), micro_batch=2)
    batch = batches(settings, 1, "meta")[0]
    with OneDevice():
        assert trainer.step(batch, 0, 1.0).shape == (2,)
    for mistake in (lambda: batch.inputs + torch.tensor(1), lambda: batch.inputs.sum().item()):
        with OneDevice(), pytest.raises(AssertionError):
            mistake()


@pytest.mark.parametrize(
    ("given", "choices"),
    [({}, {"micro_batch": 1}), ({}, {"dtype": "bf16"}), ({}, {"dtype": "fp16"}), ({"fp8": True}, {})],
)
def test_other_ways_to_compute_track_the_plain_one(given, choices):
    plain = new_settings(MICRO)
    trainers = trainer_for(plain), trainer_for(plain.changed(**given), **choices)
    expected, losses = (
        torch.stack([trainer.step(batch, step, 1.0)[0] for step, batch in enumerate(batches(plain, 12))])
        for trainer in trainers
    )
    assert losses[-1] < losses[0] - 1 and not torch.equal(*(trainer.optimizer.weights for trainer in trainers))
    torch.testing.assert_close(losses, expected, atol=1e-4 if "micro_batch" in choices else 0.05, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_on_a_cpu_freed_memory_is_used_again_without_page_faults():
    script = """
import resource
from nanogpt.plan.plan import new_settings
from nanogpt.train import hardware

hardware.set_up(hardware.cpu(), new_settings({}))
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len([bytearray(b"x") * 2**22 for _ in range(25)])
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 1000  # of 25,600 pages


@pytest.mark.slow
def test_warming_up_hides_no_failure_on_the_torch_that_we_pin(monkeypatch):
    if not torch.__version__.startswith("2.13"):
        pytest.skip("on other versions, parts of the warm-up may be missing")
    monkeypatch.setattr(compiler, "suppress", contextlib.nullcontext)
    compiler.warm_up("cpu")
    assert "torch._inductor.compile_fx" in sys.modules


@pytest.mark.slow
def test_a_new_rate_step_or_chunk_compiles_nothing():
    settings = new_settings(MICRO | {"depth": 3})
    batch = batches(settings, 1)[0]
    trainer_for(settings, compile=True).step(batch, 0, 1.0)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert trainer_for(settings.changed(lr=0.5), compile=True).step(batch, 7, 0.3).isfinite().all()
        with pytest.raises(RuntimeError, match="recompile"):
            trainer_for(settings, compile=True, micro_batch=1).step(batch, 0, 1.0)


def test_bf16_activations_track_the_loss_curve_of_fp32():
    curves = {}
    for dtype in ("fp32", "bf16"):
        trained(dtype, steps=150, dtype=dtype, depth=2, width=64)
        curves[dtype] = torch.tensor([row["loss"] for row in metrics_of(dtype)]).view(-1, 10).mean(dim=1)
    assert curves["fp32"][-1] < curves["fp32"][0] - 1
    torch.testing.assert_close(curves["bf16"], curves["fp32"], atol=0.05, rtol=0)


def test_under_bf16_every_activation_between_blocks_is_bf16():
    settings = new_settings(MICRO | {"depth": 2})
    trainer, seen = trainer_for(settings, dtype="bf16"), set()
    for block in trainer.model.model.layers:
        block.mlp.register_forward_hook(lambda _, inputs, output: seen.update(x.dtype for x in (*inputs, output)))
    trainer.step(batches(settings, 1)[0], 0, 1.0)
    assert seen == {torch.bfloat16}
