"""Chooses how a run computes, and what to fall back on when that fails."""

from nanogpt.config.settings import Settings
from nanogpt.errors import Remedy, UserError, explain
from nanogpt.model.spec import spec_for
from nanogpt.store.record import Execution, Record
from nanogpt.train import estimates, hardware


def choose(record: Record, device: hardware.Device, processes: int) -> Execution:
    """The run's own choice while the hardware is the same, so that resuming is exact."""
    settings, old = record.settings, record.execution
    if old and (old.device, old.processes) == (device.name, processes):
        return old.model_copy(update={"compile": old.compile or old.compile_failed, "compile_failed": False})
    repays = estimates.run_repays_compiling(record, device.kind) and device.backend != "MPS"
    if device.kind == "cpu" and record.task.is_packed and spec_for(settings).uses_transformers:
        repays = False  # only an eager step can attend in blocks, which saves more
    compiles = repays if settings.compile is None else settings.compile
    return best_for(settings, record.parameters, device, processes, compile=compiles)


def best_for(
    settings: Settings, parameters: int, device: hardware.Device, processes: int, *, compile: bool
) -> Execution:
    share, odd = divmod(settings.batch_size, processes)
    if odd:
        raise UserError(f"{processes} processes cannot share a batch of {settings.batch_size}. Use a divisor of it.")
    dtype = device.precision if settings.dtype == "auto" else settings.dtype
    most = settings.micro_batch or estimates.max_micro_batch(settings, parameters, device.kind, device.memory, share)
    return Execution(
        device=device.name,
        processes=processes,
        dtype=dtype,
        micro_batch=estimates.largest_divisor(share, most),
        compile=compile,
        checkpoints_activations=estimates.needs_checkpointing(settings, parameters, device.kind, device.memory),
        peak_flops=hardware.matmul_peak(device, dtype),
    )


def without_compiling(execution: Execution) -> Execution:
    failed = {"compile": False, "compile_failed": True}
    return execution.model_copy(update=failed) if execution.compile else execution


def describe(execution: Execution) -> str:
    devices = execution.device if execution.processes == 1 else f"{execution.processes} × {execution.device}"
    how = "compiled" if execution.compile else "eager"
    how += ", with activation checkpointing" * execution.checkpoints_activations
    return f"{devices}, {execution.dtype}, micro-batch {execution.micro_batch}, {how}"


def fall_back(execution: Execution, error: Exception, *, compiling: bool) -> tuple[Execution, str] | None:
    """A way around `error` that keeps the tokens and the rates, and what to tell the user."""
    if hardware.is_out_of_memory(error):
        if execution.micro_batch == execution.processes == 1 and not execution.checkpoints_activations:
            notice = "Out of memory, so activations are now computed twice and not kept. The results are unchanged."
            return execution.model_copy(update={"checkpoints_activations": True}), notice
        if execution.micro_batch == 1 or execution.processes > 1:
            raise UserError(
                f"Out of memory with {execution.micro_batch} sequences at once. The last checkpoint is safe.",
                Remedy("Set a smaller $micro_batch, use a larger device, or start a run of a smaller model."),
            ) from None
        half = estimates.largest_divisor(execution.micro_batch, at_most=execution.micro_batch // 2)
        notice = f"Out of memory, so the micro-batch is now {half}. The size of a step is unchanged."
        return execution.model_copy(update={"micro_batch": half}), notice
    if compiling and not isinstance(error, UserError):  # the compiler's parts raise errors of every class
        cause = explain(error).splitlines()[0][:200]
        notice = f"Compiling failed, so the run goes on eagerly until its next Start. {cause}"
        return without_compiling(execution), notice
    return None
