"""The real loop and chunk on the CUDA build of torch, under the real `spaces`, with driver.c in place of a GPU.

Torch's kernels, its allocator, Inductor, Triton and ptxas are real. No kernel runs, so no number is checked here.
"""

import json
import random
from collections import Counter, namedtuple

import pytest
import torch
import transformers

from nanogpt.plan.estimate import FREE_SECONDS, total_steps
from nanogpt.plan.plan import new_settings
from nanogpt.runner.answering import HEADROOM
from nanogpt.store import checkpoint, report
from nanogpt.store.run import RunFolder
from nanogpt.train import estimates
from tests.cuda.dry_run import dry_run
from tests.models import TEMPLATE, llama, save_model

Card = namedtuple("Card", "name bytes_per_second flops")  # a roofline model
CARDS = {
    "sm_120": Card("half an RTX PRO 6000", estimates.ZEROGPU_BYTES_PER_SECOND, estimates.ZEROGPU_FLOPS),
    "sm_75": Card("a T4", 0.85 * 0.32e12, 0.7 * 65e12),
    "sm_90": Card("an H200 slice", 0.85 * 2.4e12, 0.7 * 450e12),
}
PAIRS = 20_000
HOST_SECONDS = 17e-6  # of Python and the dispatcher for each kernel; the summary has this machine's beside it
LAUNCH_SECONDS = 3e-6
NGRAM_ROWS = new_settings({"preset": "small", "architecture": "ngram"}).ngram_rows  # as on plenty of data
CASES = {
    "small": ("sm_120", {"preset": "small"}),  # the first click
    "small on sm_90": ("sm_90", {"preset": "small"}),
    "ngram": ("sm_120", {"preset": "small", "architecture": "ngram", "ngram_rows": NGRAM_ROWS}),
    "a month's last shape": ("sm_120", {"preset": "small", "depth": 12, "width": 768, "heads": 12}),
    "small on a T4": ("sm_75", {"preset": "small"}),
    "grouped-query": ("sm_120", {"preset": "small", "kv_heads": 2}),
    "classic": ("sm_120", {"preset": "classic", "compile": True}),
    "fine-tune": ("sm_120", {"init_from": "llama", "compile": True}),
    "LoRA on 1.7B": ("sm_120", {"init_from": "1.7B", "compile": True, "replay": 0}),
    "LoRA on 4B": ("sm_120", {"init_from": "4B", "compile": True, "replay": 0}),
}
_QWEN3 = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
BASES = {  # the shapes of SmolLM2 and Qwen3
    "1.7B": {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24},
    "4B": _QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728},
    "8B": _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False},
}
# Bytes and modelled seconds a step.
MOST = {"small": (40e9, 0.065), "ngram": (43e9, 1.15 * 0.0635), "LoRA on 1.7B": (150e9, 0.42)}
HEAVIEST_SHOWN = 8


def small_llama(folder, template=None):
    """The blocks of SmolLM2-135M, fewer times."""
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**shape, num_hidden_layers=3, vocab_size=8192, tie_word_embeddings=True)
    return str(save_model(folder, transformers.LlamaForCausalLM(config), template))


def large_base(folder, size):
    """With a chat template. Its weights are a sparse file of zeros."""
    save_model(folder, llama(), TEMPLATE)
    usual = {"num_attention_heads": 32, "vocab_size": 49152, "tie_word_embeddings": True, "dtype": "bfloat16"}
    config = transformers.AutoConfig.for_model(**usual | BASES[size])
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tensors, end = {}, 0
    for name, x in model.named_parameters():
        tensors[name] = {"dtype": "BF16", "shape": x.shape, "data_offsets": [end, end := end + 2 * x.numel()]}
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return str(folder)


def conversations(path):
    """Enough for the default batch. About two thirds of their tokens are the assistant's."""
    length = random.Random(0).randint
    pairs = ({"prompt": f"{n} " + "?" * length(20, 100), "completion": "!" * length(20, 320)} for n in range(PAIRS))
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return str(path)


def assistant_on(size, folder):
    return {"init_from": large_base(folder / size, size), "data": conversations(folder / "pairs.jsonl")}


def modelled_seconds(operations, card):
    return sum(max(size / card.bytes_per_second, flops / card.flops, LAUNCH_SECONDS) for _, size, flops in operations)


def check_plan_of_assistant(record, warm):
    """Returns a line of the figures. The host's time is counted in kernels, since this machine may be busy."""
    s, execution, operations = record.settings, record.execution, warm["operations"]
    on_host = len(operations) * HOST_SECONDS
    seconds = max(on_host, modelled_seconds(operations, CARDS["sm_120"]))
    planned = estimates.step_seconds(s, record.parameters, "gpu", compiled=execution.compile)
    planned_host = estimates.host_seconds(s, record.parameters, compiled=execution.compile)
    room = estimates.training_bytes(
        s, record.parameters, "gpu", execution.micro_batch, checkpointing=execution.checkpoints_activations
    )
    opening = estimates.restore_seconds(s, record.parameters, "gpu")
    in_day = total_steps(s.changed(steps=None, budget=FREE_SECONDS), record.parameters, "gpu")
    examples = in_day / s.epoch_length(record.data.tokens) * PAIRS
    line = (
        f"\n  planned: {1000 * planned:.0f} ms a step, {1000 * planned_host:.0f} ms of the host's, "
        f"{room / 1e9:.1f} GB, {opening:.0f} s to the first step, {examples:,.0f} examples a free day"
        f"\n  measured here: {1000 * warm['steps'][-1]['host_seconds']:.0f} ms of the host's a step "
        f"({1000 * on_host:.0f} by its kernels), {warm['seconds']['restore']:.1f} s to restore, "
        f"{warm['disk_bytes'] / 1e9:.2f} GB read from the disk"
    )
    assert planned == pytest.approx(seconds, rel=0.15), line
    assert planned_host == pytest.approx(on_host, rel=0.3), line
    assert warm["peak_memory"] <= room <= 2.5 * warm["peak_memory"]  # the plan leaves room to run eagerly
    return line


def summary(name, card, cold, warm):
    operations = warm["operations"]
    sizes, calls = Counter(), Counter(kernel for kernel, _, _ in operations)
    for kernel, size, _ in operations:
        sizes[kernel] += size
    return "\n".join(
        [
            f"{name}: {sizes.total() / 1e9:.1f} GB a step, {len(operations)} operations, "
            f"{sum(flops for *_, flops in operations) / 1e12:.1f} TFLOP, "
            f"{1000 * modelled_seconds(operations, card):.1f} ms modelled on {card.name}, "
            f"{warm['peak_memory'] / 1e9:.1f} GB allocated at the peak",
            f"  CPU seconds of a chunk: {cold['cpu_seconds']:.1f} cold, {warm['cpu_seconds']:.1f} warm; "
            f"{cold['built'].get('kernels', 0)} kernels built, {cold['built'].get('autotune trials', 0)} timed",
            *(f"  {size / 1e9:6.2f} GB {calls[k]:4} × {k[:95]}" for k, size in sizes.most_common(HEAVIEST_SHOWN)),
        ]
    )


@pytest.mark.parametrize("name", CASES)
def test_a_start_trains_compiled_from_a_cold_cache_and_a_warm_one(name, tmp_path, record_property):
    arch, settings = CASES[name]
    if is_chat := settings.get("init_from") in BASES:
        settings = settings | assistant_on(settings["init_from"], tmp_path)
    elif "init_from" in settings:
        settings = settings | {"init_from": small_llama(tmp_path / "llama")}
    found = dry_run(tmp_path, arch, settings)
    assert found.workers, found.output
    record = checkpoint.latest(RunFolder(found.folder), verified=True).record
    assert record.step == 6, found.log
    assert record.execution.compile, found.log
    assert record.execution.dtype == ("fp16" if arch == "sm_75" else "bf16")
    assert record.settings.lora_rank == (16 if is_chat else 0)
    assert {"val_loss", "sample"} <= json.loads((found.folder / "metrics.jsonl").read_text().splitlines()[-1]).keys()
    assert not found.hub_calls_in_workers

    cold, warm = found.workers
    card = CARDS[arch]
    figures = check_plan_of_assistant(record, warm) if is_chat else ""
    record_property("summary", summary(name, card, cold, warm) + figures)
    frames = 2  # one block, and the loss
    frames += 2 * (name == "ngram")  # before the blocks, and after them
    scaler_syncs = int(arch == "sm_75")  # fp16's loss scaler asks whether a gradient overflowed
    for worker in (cold, warm):
        assert not worker["graph_breaks"]
        assert not worker["recompiles"]
        assert [step["compiles"] for step in worker["steps"]] == [frames, 0, 0]
        assert [step["syncs"] for step in worker["steps"][1:]] == [scaler_syncs] * 2
    assert cold["built"]["kernels"] > 0
    assert not warm["built"]
    assert warm["caches"]["autograd_cache_hit"] == frames
    assert not {"autograd_cache_miss", "autograd_cache_bypass", "fxgraph_cache_miss"} & warm["caches"].keys()
    assert warm["steps"][0]["syncs"] == scaler_syncs

    kernels = Counter(kernel for kernel, _, _ in warm["operations"])
    kind = "efficient" if is_chat or arch == "sm_75" else "flash"
    fused_attention = kernels[f"aten._scaled_dot_product_{kind}_attention.default"]
    assert fused_attention == record.settings.depth * record.settings.batch_size // record.execution.micro_batch

    seconds = modelled_seconds(warm["operations"], card)
    if arch == "sm_120":
        assert estimates.step_seconds(record.settings, record.parameters, "gpu") == pytest.approx(seconds, rel=0.15)
    if name in MOST:
        assert sum(size for _, size, _ in warm["operations"]) <= MOST[name][0]
        assert seconds <= MOST[name][1]


def test_a_short_run_on_8b_trains_eagerly_as_planned(tmp_path, record_property):
    found = dry_run(tmp_path, "sm_120", assistant_on("8B", tmp_path) | {"steps": 7, "replay": 0})
    record = checkpoint.latest(RunFolder(found.folder)).record
    assert record.step == 6, found.log
    assert not (record.execution.compile or record.execution.checkpoints_activations)
    cold, warm = found.workers
    assert [step["syncs"] for step in warm["steps"]] == [0, 0, 0]
    figures = summary("LoRA on 8B, eager", CARDS["sm_120"], cold, warm)
    record_property("summary", figures + check_plan_of_assistant(record, warm))


@pytest.mark.parametrize(("arch", "rank"), [("sm_75", 16), ("sm_120", 4)], ids=["fused in fp16", "not fused"])
def test_other_adapters_compile_once_too(arch, rank, tmp_path):
    settings = {"init_from": small_llama(tmp_path / "llama", TEMPLATE), "data": conversations(tmp_path / "pairs.jsonl")}
    found = dry_run(tmp_path, arch, settings | {"lora_rank": rank, "compile": True, "replay": 0})
    record = checkpoint.latest(RunFolder(found.folder), verified=True).record
    assert (record.step, record.execution.compile) == (6, True), found.log
    for worker in found.workers:
        assert not (worker["graph_breaks"] or worker["recompiles"])
        assert [(step["compiles"], step["syncs"]) for step in worker["steps"][1:]] == [(0, arch == "sm_75")] * 2
    assert not found.workers[1]["built"]
    assert any("append_h" in kernel for kernel, _, _ in found.workers[1]["operations"]) == (rank == 16)


def test_an_assistant_replays_trains_and_reports_in_one_request_and_predicts_in_another(tmp_path, record_property):
    rows = "".join(f"Which is number {n}?,{chr(97 + n)}{n}\n" for n in range(8))
    (tmp_path / "rows.csv").write_text("question,answer\n" + rows)
    (tmp_path / "questions.csv").write_text("question\n" + "".join(f"{n:03} {'?' * 60}\n" for n in range(200)))
    settings = {"init_from": large_base(tmp_path / "base", "1.7B"), "data": str(tmp_path / "rows.csv"), "steps": 2}
    found = dry_run(tmp_path, "sm_120", settings)
    record = checkpoint.latest(RunFolder(found.folder), verified=True).record
    assert record.finished and record.data.replay_digest, found.log
    assert report.read(found.folder, record).items == 8, found.log
    assert len((tmp_path / "replies.csv").read_text().splitlines()) == 201
    assert not found.hub_calls_in_workers

    _, predicting = found.workers
    (batch,) = predicting["replies"]
    (rows, prompt, steps), peak = batch["shape"], predicting["peak_memory"]
    card = CARDS["sm_120"]
    seconds = modelled_seconds(batch["operations"], card._replace(flops=card.flops / 2))  # TF32
    planned = estimates.reply_seconds(record.settings, record.parameters, "gpu", rows, prompt, steps)
    room = 4 * record.parameters + rows * (prompt + steps) * estimates.reply_token_bytes(record.settings)
    record_property(
        "summary",
        f"replies on 1.7B: {rows} prompts of {prompt} tokens, {steps} steps, {batch['syncs']} syncs, "
        f"{seconds:.2f} s modelled on {card.name} ({planned:.2f} planned), "
        f"{peak / 1e9:.1f} GB at the peak ({room / 1e9:.1f} planned)",
    )
    assert rows == 200
    assert batch["syncs"] <= 4 * steps
    assert peak <= room <= 2 * peak
    assert planned / HEADROOM <= seconds <= planned * HEADROOM


def test_dpo_trains_compiled_and_its_reference_makes_no_step_wait(tmp_path, record_property):
    length = random.Random(0).randint
    texts = ((f"{n} " + "?" * length(20, 100), "!" * length(20, 120), "." * length(20, 120)) for n in range(4000))
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\n" + "".join(",".join(row) + "\n" for row in texts))
    settings = {"init_from": small_llama(tmp_path / "llama", TEMPLATE), "data": str(tmp_path / "pairs.csv")}
    found = dry_run(tmp_path, "sm_120", settings | {"compile": True})
    record = checkpoint.latest(RunFolder(found.folder), verified=True).record
    assert (record.step, record.settings.objective, record.execution.compile) == (6, "dpo", True), found.log
    for worker in found.workers:
        assert not (worker["graph_breaks"] or worker["recompiles"])
        assert [(step["compiles"], step["syncs"]) for step in worker["steps"][1:]] == [(0, 0)] * 2
    room = estimates.training_bytes(record.settings, record.parameters, "gpu", record.execution.micro_batch)
    assert found.workers[1]["peak_memory"] <= room
    record_property("summary", summary("DPO", CARDS["sm_120"], *found.workers))


def test_questions_are_written_in_one_request_and_learnt_and_tested_in_the_next(tmp_path):
    (tmp_path / "guide.txt").write_text(" ".join(f"The room number {n} has a view of the sea." for n in range(4)))
    settings = {"init_from": small_llama(tmp_path / "llama", TEMPLATE), "data": str(tmp_path / "guide.txt")}
    found = dry_run(tmp_path, "sm_120", settings | {"objective": "documents", "steps": 2, "replay": 0})
    record = checkpoint.latest(RunFolder(found.folder), verified=True).record
    assert record.finished and not record.data.unwritten, found.log
    assert report.read(found.folder, record), found.log
    writing, _ = found.workers
    (batch,) = writing["replies"]
    assert batch["shape"][0] == 4 and batch["syncs"] <= 4 * batch["shape"][2]
    assert not found.hub_calls_in_workers


def test_out_of_memory_on_the_card_halves_the_micro_batch(tmp_path, record_property):
    found = dry_run(tmp_path, "sm_120", {"preset": "small", "compile": False}, memory_taken=41 * 2**30)
    record = checkpoint.latest(RunFolder(found.folder)).record
    assert record.step == 6, found.log
    assert record.execution.micro_batch < record.settings.batch_size
    record_property("summary", summary("small, eager", CARDS["sm_120"], *found.workers))


def test_a_cuda_call_in_the_parent_is_fatal_to_the_worker(tmp_path):
    """Torch does not see this call, so it is the driver that refuses."""
    found = dry_run(tmp_path, "sm_120", {"preset": "tiny", "compile": False}, calls_in_parent=["cuInit"])
    assert "cuInit was called before the fork" in found.output
    assert not found.workers
    assert checkpoint.latest(RunFolder(found.folder)).record.step == 0
