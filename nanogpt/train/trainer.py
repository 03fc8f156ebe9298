"""The training step."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanogpt.config.settings import Settings
from nanogpt.errors import Remedy, UserError
from nanogpt.model.interface import Batch, LanguageModel
from nanogpt.model.spec import spec_for
from nanogpt.store.record import Execution
from nanogpt.train import container
from nanogpt.train.compiler import compiler
from nanogpt.train.distributed import SINGLE_PROCESS, World
from nanogpt.train.evaluation import evaluating
from nanogpt.train.hardware import DTYPES, autocast
from nanogpt.train.objectives import DPO, NextToken
from nanogpt.train.optimizers import Optimizer, WeightAverage, swapped_in

LATEST_WEIGHTS = "weights"


class Trainer:
    """A model on its device, with its optimizer."""

    def __init__(
        self,
        model: LanguageModel,
        settings: Settings,
        execution: Execution,
        device: torch.device,
        world: World = SINGLE_PROCESS,
        average_from: int | None = None,
        optimizer_from: int = 0,
        pairs: int = 0,
        phase_start: int = 0,
    ) -> None:
        """`pairs` and `phase_start` are for DPO."""
        self.optimizer_from = optimizer_from
        self.model, self.settings, self.execution, self.device, self.world = model, settings, execution, device, world
        if settings.fp8 and settings.lora_rank:
            raise UserError("fp8 does not work with a LoRA adapter.", Remedy("Set $fp8 to false."))
        if settings.fp8:
            _use_fp8(model, device)
        self.optimizer = Optimizer(model, settings, device, DTYPES[execution.dtype])
        self.ddp = _data_parallel(model) if world.size > 1 else None  # this sends the other ranks any frozen weights
        model.lay_out_for_training(compiled=execution.compile, spare_bytes=container.memory() // 8 // world.size)
        self.average = None if average_from is None else WeightAverage(self.optimizer.weights, average_from)
        self.objective = NextToken()
        if settings.objective == "dpo":
            self.objective = DPO(self.optimizer.weights, settings.dpo_beta, pairs, phase_start, world)
        self.scaler = torch.GradScaler(device.type, enabled=execution.dtype == "fp16")
        if execution.compile:
            model.compile_training(compiler(device, settings.compile_mode))
        if execution.checkpoints_activations:
            model.checkpoint_activations()

    def step(self, batch: Batch, step: int, lr_scale: float) -> Tensor:
        """One update. Every rank passes the same `batch`, and computes its own shard of it.

        Returns the loss and the gradient norm, still on the device. The loss, once averaged over the ranks, is the mean
        over the batch's labels or pairs, or 0 if there are none.
        """
        settings, optimizer, scaler = self.settings, self.optimizer, self.scaler
        if settings.dropout or spec_for(settings).is_foreign:
            # Seeded from the step, so dropout does not depend on where chunks end or on sampling.
            torch.manual_seed((settings.seed * 1_000_003 + step) * self.world.size + self.world.rank)

        terms_per_rank = self.objective.count(batch) / self.world.size  # DDP averages the ranks' gradients
        shard = batch.shard(self.world.rank, self.world.size)
        micro_batches = shard.split(settings.sides * self.execution.micro_batch)
        self.objective.prepare(self._evaluated, batch, micro_batches, step)
        loss, sparse_grads = torch.zeros((), device=self.device), list[Tensor]()
        for micro_batch in micro_batches:
            with self.ddp.no_sync() if self.ddp and micro_batch is not micro_batches[-1] else nullcontext():
                with autocast(self.device, self.execution.dtype):
                    share = self.objective.loss(self.ddp or self.model, micro_batch) / terms_per_rank
                scaler.scale(share).backward()
            loss += share.detach()
            sparse_grads += optimizer.take_sparse_grads()

        if optimizer.table is not None:
            optimizer.table.grad = self.world.sparse_mean(sparse_grads)
        scaler.unscale_(optimizer)  # type: ignore[arg-type]
        norm = optimizer.grads.dot(optimizer.grads).sqrt()
        if settings.clip:
            optimizer.grads.mul_((settings.clip / (norm + 1e-6)).clamp(max=1))
        scaler.step(optimizer, step - self.optimizer_from, lr_scale)  # type: ignore[arg-type]
        scaler.update()
        optimizer.zero_grad()
        if self.average:
            self.average.update(step)
        return torch.stack((loss, norm))

    def _evaluated(self, batch: Batch, **options: bool) -> Tensor:
        with evaluating(self.model, self.execution.dtype):
            return self.model(batch, **options)

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the model has the weights to validate and save."""
        return swapped_in(self.average.weights, self.average.average) if self.average else nullcontext()

    def state(self) -> dict[str, Tensor]:
        """All that a resume needs besides the saved model. If that is an average, this has the latest weights."""
        latest = {LATEST_WEIGHTS: self.optimizer.weights} if self.average else {}
        return self.optimizer.state() | self.objective.state() | latest


def _data_parallel(model: LanguageModel) -> DistributedDataParallel:
    """NCCL cannot reduce a sparse gradient, so that is left to `World.sparse_mean`."""
    sparse = [name for name, parameter in model.named_parameters() if parameter is model.sparse_table()]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sparse)
    return DistributedDataParallel(model, broadcast_buffers=False)


def _use_fp8(model: nn.Module, device: torch.device) -> None:
    """Emulated, and so slower, where the hardware has no fp8."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise UserError("The setting fp8 needs torchao: pip install torchao") from None

    def is_convertible(module: nn.Module, name: str) -> bool:
        is_aligned = isinstance(module, nn.Linear) and all(size % 16 == 0 for size in module.weight.shape)
        return is_aligned and not name.endswith(("lm_head", "q_proj", "k_proj", "v_proj"))

    if not any(is_convertible(module, name) for name, module in model.named_modules()):
        raise UserError("fp8 needs linear layers whose sizes are multiples of 16, and this model has none.")
    is_native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    convert_to_float8_training(model, module_filter_fn=is_convertible, config=Float8LinearConfig(emulate=not is_native))
