"""One greedy reply on the CPU, as the playground writes it, beside llama.cpp on the same model's GGUF."""

import json
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import torch

from nanogpt.errors import Notify, UserError
from nanogpt.export.folder import merged
from nanogpt.export.gguf import export_gguf
from nanogpt.model.folder import load_model
from nanogpt_benchmarks.compare import summarize
from nanogpt_benchmarks.isolated import in_new_process, resident
from nanogpt_benchmarks.models import OURS

PROMPT_TOKENS, REPLY_TOKENS = 48, 16


def chat_speeds(model: Path, rounds: int, say: Notify) -> dict[str, Any]:
    """Each stage has a process of its own, and so a peak of memory of its own."""
    if not (bench := shutil.which("llama-bench")):
        raise UserError("The baseline for the playground needs llama.cpp's llama-bench on PATH.")
    say("Merging and exporting")
    file = model.parent / "model.gguf"
    export_memory = in_new_process(_export, model, file)
    say("Timing the playground")
    ours, chat_memory = in_new_process(_ours, model, rounds)
    say("Timing llama.cpp")
    sizes = ["-p", PROMPT_TOKENS, "-n", REPLY_TOKENS, "-r", rounds, "-t", torch.get_num_threads(), "-ngl", 0]
    output = subprocess.run([bench, "-m", file, "-o", "json", *map(str, sizes)], capture_output=True, check=True)
    theirs = [each["samples_ts"] for each in json.loads(output.stdout)]
    speeds = {
        name: {"prompt": summarize(prompt), "reply": summarize(reply)}
        for name, (prompt, reply) in {OURS: ours, "llama.cpp, q8_0": theirs}.items()
    }
    return {
        "tokens_per_second": speeds,
        "peak_memory": {"load and chat": chat_memory, "merge and export": export_memory},
    }


def _export(model: Path, file: Path) -> int:
    with merged(model) as whole:
        export_gguf(whole, file, "model", quantize="q8_0")
    return resident("VmHWM")


@torch.no_grad()
def _ours(folder: Path, rounds: int) -> tuple[tuple[list[float], list[float]], int]:
    model, prompts, replies = load_model(folder).eval(), [], []
    for _ in range(1 + rounds):  # the first reads the weights from the disk
        began = time.perf_counter()
        logits, cache = model.next_logits(torch.arange(PROMPT_TOKENS)[None])
        read = time.perf_counter()
        for _ in range(REPLY_TOKENS):
            logits, cache = model.next_logits(logits.argmax(dim=1, keepdim=True), cache)
        prompts.append(PROMPT_TOKENS / (read - began))
        replies.append(REPLY_TOKENS / (time.perf_counter() - read))
    return (prompts[1:], replies[1:]), resident("VmHWM")
