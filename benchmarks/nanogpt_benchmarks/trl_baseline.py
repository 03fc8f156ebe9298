"""The baseline for fine-tuning on conversations: TRL's `SFTTrainer` or `DPOTrainer`, with PEFT."""

import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nanogpt.config.settings import Settings
from nanogpt.data.readers.records import Message
from nanogpt.errors import UserError
from nanogpt.store.record import Record
from nanogpt.train.hardware import DTYPES, Device

CONVERSATIONS_PER_STEP = 8


def ways_to_batch(settings: Settings) -> dict[str, dict[str, Any]]:
    """TRL's options for each. Packing gets the rows of our own step."""
    if settings.objective == "dpo":  # it pads a batch to its longest side, and has no packing
        accumulated = ((size, CONVERSATIONS_PER_STEP // size) for size in (1, 4, CONVERSATIONS_PER_STEP))
        return {
            f"{size} at once": {"per_device_train_batch_size": size, "gradient_accumulation_steps": passes}
            | {"precompute_ref_log_probs": True}
            for size, passes in accumulated
        }
    return {
        "padded by length": {
            "per_device_train_batch_size": CONVERSATIONS_PER_STEP,
            "train_sampling_strategy": "group_by_length",
        },
        "unpadded": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": CONVERSATIONS_PER_STEP},
        "packed": {
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": settings.batch_size,
            "packing": True,
        },
    }


def check_installed() -> None:
    if importlib.util.find_spec("trl") is None:
        raise UserError("The baseline for conversations needs TRL: pip install trl")


def trainer_for(
    record: Record,
    conversations: Sequence[list[Message]],
    device: Device,
    on_step: Callable[[int], None] = lambda tokens: None,
    **options: Any,
) -> Any:
    """Our adapter and precision, without TRL's slower defaults: an fp32 base, gradient checkpointing and logging.

    `on_step` gets the number of tokens in each step that are not padding.
    """
    import datasets
    import peft
    import transformers
    import trl

    is_dpo = record.settings.objective == "dpo"
    kind: Any = trl.DPOTrainer if is_dpo else trl.SFTTrainer

    class CountingTrainer(kind):
        tokens = 0

        def training_step(self, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
            mask = inputs.get("attention_mask")
            self.tokens += inputs["input_ids"].numel() if mask is None else mask.sum()
            return super().training_step(model, inputs, *more, **named)

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tokens, trainer.tokens = int(trainer.tokens), 0
            on_step(tokens)

    settings, execution = record.settings, record.execution
    assert execution is not None and settings.init_from
    datasets.disable_progress_bars()
    dtype = DTYPES[execution.dtype] if execution.dtype == "bf16" else torch.float32
    defaults: dict[str, Any] = {
        "output_dir": tempfile.gettempdir(),  # nothing is saved
        "model_init_kwargs": {"dtype": dtype, "use_kernels": False, "device_map": None},
        "max_length": settings.context + 1,
        "learning_rate": settings.lr,
        "bf16": execution.dtype == "bf16",
        "fp16": execution.dtype == "fp16",
        "use_cpu": device.kind == "cpu",
        "activation_checkpointing": False,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "seed": settings.seed,
    }
    rank = settings.lora_rank
    adapter = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    pairs = [{"prompt": messages[:-1], "completion": messages[-1:]} for messages in conversations]
    if is_dpo:
        defaults["beta"] = settings.dpo_beta
        pairs = [
            {"prompt": asked, "chosen": [{**answer}], "rejected": [answer["rejected"]]}
            for *asked, answer in conversations
        ]
        for pair in pairs:
            del pair["chosen"][0]["rejected"]
    trainer = CountingTrainer(
        settings.init_from,
        args=(trl.DPOConfig if is_dpo else trl.SFTConfig)(**defaults | options),
        train_dataset=datasets.Dataset.from_list(pairs),
        peft_config=adapter,
        callbacks=[AfterStep()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
