"""Our model and the stock baselines, behind one interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanogpt.config.settings import NANOGPT_RECIPE, Settings
from nanogpt.data.tokenizer import GPT2_SIZE
from nanogpt.model.folder import config_for, new_model
from nanogpt.model.interface import Batch, LanguageModel
from nanogpt.store.phase import Rate
from nanogpt.store.record import Execution
from nanogpt.train import estimates, hardware
from nanogpt.train.trainer import Trainer

OURS, GPT2, NANOCHAT = "ours", "gpt2", "nanochat"
PADDED_GPT2_SIZE = -(-GPT2_SIZE // 64) * 64


@dataclass(frozen=True)
class BenchConfig:
    """All that is needed to build a model, in this process or another."""

    name: str
    settings: Settings
    execution: Execution
    device: hardware.Device

    def build(self) -> "BenchModel":
        return Baseline(self) if self.name in (GPT2, NANOCHAT) else Ours(self)

    @property
    def step_flops(self) -> float:
        return estimates.step_flops(self.settings, estimates.count_parameters(self.settings))


def bench_config(name: str, ours: Settings, execution: Execution, device: hardware.Device) -> BenchConfig:
    """A baseline keeps our depth, width, context, batch and precision, and takes nanoGPT's optimizer."""
    if name == OURS:
        return BenchConfig(name, ours, execution, device)
    heads = ours.heads if ours.width % 64 else ours.width // 64
    gpt2 = {"architecture": "gpt2", "vocab_size": PADDED_GPT2_SIZE, "mlp_width": 4 * ours.width}
    shape = gpt2 | {"heads": heads, "kv_heads": heads} if name == GPT2 else {"architecture": NANOCHAT}
    settings = ours.changed(**NANOGPT_RECIPE, **shape, lr=3e-3 * (128 / ours.width) ** 0.5)
    if device.kind == "gpu":  # stock models hold all their logits
        whole = settings.model_copy(update={"architecture": "gpt2"})
        fitting = estimates.max_micro_batch(whole, 0, device.kind, device.memory, settings.batch_size)
        execution = execution.model_copy(update={"micro_batch": min(fitting, execution.micro_batch)})
    return BenchConfig(name, settings, execution, device)


class BenchModel(ABC):
    model: LanguageModel

    def __init__(self, cfg: BenchConfig) -> None:
        self.cfg = cfg

    @abstractmethod
    def step(self, rows: Tensor, step: int, total_steps: int) -> None: ...


class Ours(BenchModel):
    def __init__(self, cfg: BenchConfig) -> None:
        super().__init__(cfg)
        hardware.set_up(cfg.device, cfg.settings)
        self.model = new_model(config_for(cfg.settings), cfg.settings.seed)
        self.trainer = Trainer(self.model, cfg.settings, cfg.execution, cfg.device.torch)

    def step(self, rows: Tensor, step: int, total_steps: int) -> None:
        self.trainer.step(Batch.from_rows(rows), step, Rate.of(self.cfg.settings).at(step, 0, total_steps))


class Baseline(BenchModel):
    """A `transformers` model in the usual loop: compiled whole, with fused AdamW, accumulation and clipping."""

    def __init__(self, cfg: BenchConfig) -> None:
        from nanogpt.model import hf

        super().__init__(cfg)
        hardware.set_up(cfg.device, cfg.settings)  # our allocator's settings too
        torch.use_deterministic_algorithms(False)  # stock training loops do not pay for determinism
        settings = cfg.settings
        config = config_for(settings) | {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
        self.model = hf.from_config(config, settings.seed).to(cfg.device.torch)
        self.loss = torch.compile(_mean_loss, dynamic=False) if cfg.execution.compile else _mean_loss
        matrices = [x for x in self.model.parameters() if x.ndim >= 2]
        vectors = [x for x in self.model.parameters() if x.ndim < 2]
        groups = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, settings.lr, (settings.beta1, settings.beta2), fused=True)
        self.scaler = torch.GradScaler(cfg.device.torch.type, enabled=cfg.execution.dtype == "fp16")

    def step(self, rows: Tensor, step: int, total_steps: int) -> None:
        cfg = self.cfg
        settings = cfg.settings.model_copy(update={"warmup_steps": min(100, total_steps // 20)})
        for group in self.optimizer.param_groups:
            group["lr"] = settings.lr * Rate.of(settings).at(step, 0, total_steps)
        micro_batches = rows.split(cfg.execution.micro_batch)
        for batch in micro_batches:
            with hardware.autocast(cfg.device.torch, cfg.execution.dtype):
                loss = self.loss(self.model.hf, batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
            self.scaler.scale(loss / len(micro_batches)).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), settings.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


def _mean_loss(model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs, use_cache=False).logits.float().flatten(0, 1), targets.flatten())
