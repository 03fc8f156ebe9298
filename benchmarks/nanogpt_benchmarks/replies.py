"""Greedy replies to the data's questions, beside `transformers`' batched `generate` at several batch sizes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from nanogpt.errors import Notify
from nanogpt.evaluate.asking import LATEST, Asker
from nanogpt.model.decoding import Ids, greedy
from nanogpt.model.folder import load_model
from nanogpt.model.interface import LanguageModel
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.run import RunFolder
from nanogpt.train import hardware
from nanogpt.train.replies import Questions
from nanogpt_benchmarks.compare import summarize
from nanogpt_benchmarks.models import OURS

QUESTIONS = {"cpu": 64, "gpu": 1024}
BATCH_SIZES = {"cpu": (16, 32, 64), "gpu": (64, 256, 1024)}
MAX_TOKENS = 32

Replies = dict[int, Ids]  # by the index of the prompt


def reply_speeds(
    run: RunFolder, start: Checkpoint, device: hardware.Device, rounds: int, say: Notify
) -> dict[str, Any]:
    """Both sides have the same weights in fp32, take the prompts in order of length, and may reply with any text."""
    import transformers

    asker = Asker(run, start, device.kind, device.memory)
    prompts = [asker.prompt(example.asked) for example in asker.examples[: QUESTIONS[device.kind]]]
    questions = asker.questions(LATEST, prompts, MAX_TOKENS)
    ours: Any = load_model(start.folder, device.torch).to(device.torch).eval().merged()
    config = transformers.AutoConfig.for_model(**ours.hf.config.to_dict())  # with the stock attention
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device.torch).eval()
    stock.load_state_dict(ours.hf.state_dict(), assign=True)

    ways: dict[str, Callable[[], Replies]] = {OURS: partial(_ours, ours, questions)}
    ways |= {f"{size} at a time": partial(_generate, stock, questions, size) for size in BATCH_SIZES[device.kind]}
    speeds: dict[str, list[float]] = {name: [] for name in ways}
    replies: dict[str, Replies] = {}
    for number in range(rounds):
        say(f"Timing replies, round {number + 1} of {rounds}")
        for name, way in ways.items():
            began = time.perf_counter()
            replies[name] = way()
            speeds[name].append(len(replies[name]) / (time.perf_counter() - began))
    return {
        name: {
            "replies_per_second": summarize(each),
            "ours_faster": summarize([mine / theirs for mine, theirs in zip(speeds[OURS], each, strict=True)]),
            "same_text": sum(replies[name][n] == reply for n, reply in replies[OURS].items()) / len(replies[OURS]),
        }
        for name, each in speeds.items()
    }


def _ours(model: LanguageModel, questions: Questions) -> Replies:
    found: Replies = {}
    reply = partial(greedy, max_tokens=MAX_TOKENS, stop_ids=questions.stop_ids, vocabulary=questions.vocabulary)
    for batch in questions.batches:
        found |= zip(batch, reply(model, [questions.prompts[index] for index in batch]), strict=True)
    return found


@torch.inference_mode()
def _generate(model: Any, questions: Questions, size: int) -> Replies:
    found: Replies = {}
    order, stops = [index for batch in questions.batches for index in batch], sorted(questions.stop_ids)
    spare = list(range(questions.vocabulary, model.config.vocab_size))  # rows of the head that are no token's
    options = {"max_new_tokens": MAX_TOKENS, "do_sample": False, "suppress_tokens": spare or None}
    options |= {"eos_token_id": stops, "pad_token_id": stops[0]}
    for first in range(0, len(order), size):
        batch = order[first : first + size]
        prompts = [torch.tensor(questions.prompts[index]) for index in batch]
        ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
        rows = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **options)[:, ids.size(1) :].tolist()
        found |= {index: [id for id in row if id not in stops] for index, row in zip(batch, rows, strict=True)}
    return found
