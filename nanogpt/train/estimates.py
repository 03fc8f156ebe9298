"""What a run will cost, estimated from its settings before anything has been measured. This needs no torch.

`parameters` is always the whole model's count, so with LoRA that of the frozen base.
"""

from typing import NamedTuple

from nanogpt.config.settings import DeviceKind, Settings
from nanogpt.model.spec import spec_for
from nanogpt.store.record import Record

# ZeroGPU's smaller card, half an RTX PRO 6000. Its rates are assumed: 85% of the bandwidth and 70% of the bf16 peak.
ZEROGPU_BYTES_PER_SECOND, ZEROGPU_FLOPS, ZEROGPU_MEMORY = 0.85 * 0.8e12, 0.7 * 240e12, 48 * 10**9
CPU_FLOPS = 1e11
DISK_BYTES_PER_SECOND = 200e6
HOST_TO_GPU_BYTES_PER_SECOND = 2e9  # from pageable memory, a tensor at a time
STARTUP_SECONDS = 2.0  # of a chunk, before it has read any weights
CHUNK_SECONDS = 60  # of steps, unless the user sets their number
BATCH_REPLIES = {"cpu": 64, "gpu": 256}  # at most
_SPARE_SECONDS = 1.0  # for a chunk's reply, and for the scheduler's rounding of a booking
_EAGER_LAYER_SECONDS = 0.001  # for Python to launch one layer's kernels
# Likewise for a layer of `transformers` in training, forward and backward. `make test-cuda` measures them.
_HOST_LAYER_SECONDS = {True: 0.0016, False: 0.003}  # by whether it is compiled
# A layer's memory traffic, over that of a compiled one that is trained whole. By whether it is compiled.
_TRAFFIC, _LORA_TRAFFIC = {True: 1.0, False: 2.0}, {True: 0.9, False: 2.1}
_REFERENCE_SHARE = 0.5  # of a step: DPO's extra forward pass, in the first epoch
_CPU_BYTES_PER_SECOND = 1e10
_CPU_ACTIVATION_BYTES = 2**29
_CPU_TOKENS = 2048  # larger micro-batches fall out of the cache


class Overheads(NamedTuple):
    shortest_step: float  # seconds; launching the kernels takes this long however small they are
    compile_seconds: float  # from cold
    compile_saving: float  # the share of an eager step's time
    spare_share: float  # of a budget, which is not planned for in case steps turn out slower


OVERHEADS: dict[DeviceKind, Overheads] = {
    "cpu": Overheads(shortest_step=0.002, compile_seconds=30, compile_saving=0.3, spare_share=0.04),
    "gpu": Overheads(shortest_step=0.007, compile_seconds=20, compile_saving=0.65, spare_share=0.01),
}


def count_parameters(s: Settings) -> int:
    """Of a model from scratch."""
    spec, blocks = spec_for(s), 2 * s.depth * s.width * (s.width + _kv_width(s) + s.mlp_width)
    if spec.uses_transformers:  # biases and norms, positions, and a tied head
        return blocks + s.depth * (9 * s.width + s.mlp_width) + (s.vocab_size + s.context + 2) * s.width
    memory = _table_parameters(s) + (5 + bool(s.ngram_rows)) * s.width if spec.has_memory else 0
    return blocks + 2 * s.vocab_size * s.width + memory


def trained_parameters(s: Settings, parameters: int) -> int:
    """An adapter's are counted as for a Llama block: four matrices in attention, and three in the MLP."""
    return s.lora_rank * s.depth * (9 * s.width + 2 * _kv_width(s) + 3 * s.mlp_width) or parameters


def _kv_width(s: Settings) -> int:
    return s.width // s.heads * s.kv_heads


def _table_parameters(s: Settings) -> int:
    """These have no dense gradient and no moments."""
    return (s.ngram_rows or 0) * s.width


def step_flops(s: Settings, parameters: int) -> float:
    """Counted as in appendix B of the PaLM paper, the usual basis of MFU. A frozen weight has no gradient."""
    spec = spec_for(s)
    only_indexed = 0 if spec.uses_transformers else s.vocab_size * s.width + _table_parameters(s)
    matmuls = 6 * (trained_parameters(s, parameters) - only_indexed) + (4 * parameters if s.lora_rank else 0)
    attention = (12 * s.depth + 2 * spec.has_memory) * s.width * s.context
    return s.tokens_per_step * (s.computed_share * matmuls + attention)


def roofline_seconds(s: Settings, parameters: int, *, compiled: bool = True) -> float:
    """A step on ZeroGPU's card, if its kernels are large enough to hide their launches."""
    spec = spec_for(s)
    in_layers = spec.traffic_per_width * s.depth * s.width * (_LORA_TRAFFIC if s.lora_rank else _TRAFFIC)[compiled]
    if s.lora_rank:  # the factors are for an MLP four times as wide as the model
        in_layers *= (4 + s.mlp_width / s.width) / 8
    per_token = s.computed_share * (in_layers + spec.traffic_per_logit * s.vocab_size)
    if spec.has_memory:
        per_token += (30 + 60 * bool(s.ngram_rows)) * s.width + 4 * s.context
    traffic = s.tokens_per_step * per_token + 100 * (trained_parameters(s, parameters) - _table_parameters(s))
    return step_flops(s, parameters) / ZEROGPU_FLOPS + traffic / ZEROGPU_BYTES_PER_SECOND


def host_seconds(s: Settings, parameters: int, *, compiled: bool = True) -> float:
    """For the CPU to launch a step's kernels on ZeroGPU's card. A small model waits for that."""
    if not spec_for(s).is_foreign:
        return OVERHEADS["gpu"].shortest_step
    micro_batch = s.micro_batch or max_micro_batch(s, parameters, "gpu", ZEROGPU_MEMORY, s.batch_size)
    return s.batch_size // micro_batch * s.depth * _HOST_LAYER_SECONDS[compiled]


def step_seconds(s: Settings, parameters: int, kind: DeviceKind, *, compiled: bool = True) -> float:
    overheads = OVERHEADS[kind]
    passes = 1 + _REFERENCE_SHARE / max(1, s.epochs or 1) if s.objective == "dpo" else 1
    if kind == "gpu" and spec_for(s).is_foreign:
        return passes * max(each(s, parameters, compiled=compiled) for each in (host_seconds, roofline_seconds))
    seconds = step_flops(s, parameters) / CPU_FLOPS if kind == "cpu" else roofline_seconds(s, parameters)
    return passes * max(overheads.shortest_step, seconds) / (1 if compiled else 1 - overheads.compile_saving)


def training_bytes(
    s: Settings, parameters: int, kind: DeviceKind, sequences: int = 1, *, checkpointing: bool = False
) -> int:
    """What a step needs: 20 bytes a trained parameter (weights, gradients, two moments, and working copies), any
    average or frozen base, the activations of `sequences` at once, and the batch's tokens."""
    weights = (24 if s.open_ended else 20) * trained_parameters(s, parameters) - 12 * _table_parameters(s)
    per_token = _activation_bytes(s, kind)
    if checkpointing:  # each block's input, and the activations of one
        per_token = 4 * s.depth * s.width + _activation_bytes(s.model_copy(update={"depth": 1}), kind)
    activations = per_token * s.sides * s.context * sequences
    return weights + _frozen_bytes(s, parameters, kind) + activations + 24 * s.tokens_per_step


def needs_checkpointing(s: Settings, parameters: int, kind: DeviceKind, memory: int) -> bool:
    """It costs a second forward pass, so it is only for a model that cannot hold one sequence without it."""
    return training_bytes(s, parameters, kind) > memory


def max_micro_batch(s: Settings, parameters: int, kind: DeviceKind, memory: int, share: int) -> int:
    """The largest divisor of `share`, one rank's part of the batch, whose activations fit in half of the `memory`
    that any frozen base leaves."""
    room = (memory - _frozen_bytes(s, parameters, kind)) // 2
    if kind == "cpu" and not s.lora_rank:  # an adapter's base outgrows the cache anyway, and its rows share a prefix
        room = _CPU_ACTIVATION_BYTES
    tokens = room // _activation_bytes(s, kind) // s.sides
    return largest_divisor(share, at_most=(min(tokens, _CPU_TOKENS) if kind == "cpu" else tokens) // s.context)


def largest_divisor(number: int, at_most: int) -> int:
    return next(size for size in range(max(1, min(number, at_most)), 0, -1) if number % size == 0)


def _activation_bytes(s: Settings, kind: DeviceKind) -> int:
    """Of one token in a micro-batch."""
    spec, size = spec_for(s), 10 if s.lora_rank and _is_half(s, kind) else 16
    memory = 32 * s.width + 8 * s.context if spec.has_memory else 0
    return size * s.depth * (4 * s.width + s.mlp_width) + spec.memory_per_logit * s.vocab_size + memory


def _is_half(s: Settings, kind: DeviceKind) -> bool:
    return s.dtype in ("bf16", "fp16") or (s.dtype == "auto" and kind == "gpu")


def _frozen_bytes(s: Settings, parameters: int, kind: DeviceKind) -> int:
    return (2 if _is_half(s, kind) else 4) * parameters if s.lora_rank else 0


def checkpoint_bytes(s: Settings, parameters: int) -> int:
    """The latest weights, the best ones, two moments and any average, in fp32."""
    return (20 if s.open_ended else 16) * trained_parameters(s, parameters) - 8 * _table_parameters(s)


def save_seconds(s: Settings, parameters: int) -> float:
    return checkpoint_bytes(s, parameters) / DISK_BYTES_PER_SECOND


def base_seconds(s: Settings, parameters: int, kind: DeviceKind) -> float:
    """To load a frozen base, which every job does first. Its files have been read into the host's memory by then."""
    return _frozen_bytes(s, parameters, kind) / HOST_TO_GPU_BYTES_PER_SECOND


def restore_seconds(s: Settings, parameters: int, kind: DeviceKind) -> float:
    """Before a chunk's first step. The best weights are not read."""
    return STARTUP_SECONDS + base_seconds(s, parameters, kind) + 0.75 * save_seconds(s, parameters)


def chunk_overhead(s: Settings, parameters: int, kind: DeviceKind) -> float:
    return restore_seconds(s, parameters, kind) + save_seconds(s, parameters)


def replies_in_fp32(parameters: int, memory: int) -> bool:
    return 4 * parameters < memory / 2


def reply_token_bytes(s: Settings) -> int:
    """Of each token in a batch of replies: its keys and values, and one layer's activations."""
    return 8 * s.depth * _kv_width(s) + 16 * (s.width + s.mlp_width)


def reply_seconds(
    s: Settings, parameters: int, kind: DeviceKind, rows: int, prompt: int, reply: int, variants: int = 1
) -> float:
    """A batch, if every reply takes all its tokens. Each step reads the weights, and copies the cache."""
    share = 0.5 if variants > 1 and kind == "gpu" else 1  # see `Questions.variants`
    flops = share * 2 * parameters * rows * (prompt / variants + reply)
    traffic = share * (4 * parameters + 24 * s.depth * _kv_width(s) * rows * (prompt + reply / 2))
    if kind == "cpu":
        return flops / CPU_FLOPS + reply * traffic / _CPU_BYTES_PER_SECOND
    return 2 * flops / ZEROGPU_FLOPS + reply * max(traffic / ZEROGPU_BYTES_PER_SECOND, s.depth * _EAGER_LAYER_SECONDS)


def closing_margin(record: Record, step_seconds: float) -> float:
    """The seconds kept free before a deadline, to validate and save in."""
    saving = save_seconds(record.settings, record.parameters)
    if record.pace:  # the pace is part of the checkpoint, so it is measured before that is hashed and synced
        return _SPARE_SECONDS + 1.5 * record.pace.closing + saving + step_seconds
    return 1.5 + saving + (1 + record.settings.eval_batches / 2) * step_seconds


def repays_compiling(s: Settings, parameters: int, kind: DeviceKind, steps: int, seconds: float | None) -> bool:
    """Over that many `seconds`, or else that many `steps`."""
    compiled, eager = (step_seconds(s, parameters, kind, compiled=each) for each in (True, False))
    return (seconds or steps * eager) * (1 - compiled / eager) > OVERHEADS[kind].compile_seconds


def run_repays_compiling(record: Record, kind: DeviceKind) -> bool:
    phase, steps = record.phase, record.total_steps
    seconds = phase.budget if phase.seconds and steps < phase.latest_end else None
    return repays_compiling(record.settings, record.parameters, kind, steps, seconds)
