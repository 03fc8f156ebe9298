"""Fine-tuning on conversations, beside TRL with PEFT: examples a second, and the loss on held-out answers."""

import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from nanogpt.backends.events import Controls, Ended, TrainRequest
from nanogpt.backends.local import Backend
from nanogpt.config.settings import Overrides
from nanogpt.data.chat.packing import FIRST, SLOT, Fitter, pack
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.readers import Piece
from nanogpt.data.readers.records import Message, conversations_in
from nanogpt.data.split import validation_text
from nanogpt.data.stream import training_pieces
from nanogpt.data.tasks.preferences import PairFitter
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import Notify, UserError
from nanogpt.io.terminal import hide_library_warnings
from nanogpt.model.folder import load_model
from nanogpt.model.hf import HFModel
from nanogpt.model.interface import Batch, LanguageModel
from nanogpt.runner import create, training
from nanogpt.store import checkpoint
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.run import RunFolder
from nanogpt.train import execution as executions
from nanogpt.train import hardware
from nanogpt.train.checkpointer import restore
from nanogpt.train.distributed import SINGLE_PROCESS
from nanogpt.train.evaluation import evaluating, summed_loss
from nanogpt_benchmarks import trl_baseline
from nanogpt_benchmarks.compare import summarize
from nanogpt_benchmarks.drafts import save_draft
from nanogpt_benchmarks.isolated import in_new_process
from nanogpt_benchmarks.models import OURS
from nanogpt_benchmarks.playground import chat_speeds
from nanogpt_benchmarks.replies import reply_speeds

ROUND_SECONDS = 5.0
TRL_LEARNING_RATE = 2e-4  # what is usually given to TRL for LoRA; ours is tried too
MAX_PAIRS = 64  # both sides know their reference before they are timed
MAX_BLOCKS = 4  # of the data, about a megabyte each

OnStep = Callable[[int], None]  # gets a step's real tokens


@dataclass(frozen=True)
class Task:
    """All that a process needs to train one way."""

    start: Checkpoint  # step 0, with the execution chosen
    device: hardware.Device
    conversations: Sequence[list[Message]]  # those that fit the context whole, so that both sides read the same
    validation: Sequence[list[Message]]

    def rows(self, conversations: Sequence[list[Message]]) -> torch.Tensor:
        """(sequences, sides, context + 1)"""
        settings, template = self.start.record.settings, ChatTemplate(Tokenizer.load(self.start.folder))
        fitter = (PairFitter if settings.objective == "dpo" else Fitter)(template, settings.context + 1)
        rows = pack(list(fitter.fit(conversations)), fitter.row)
        return torch.from_numpy(rows.astype("int64")).unflatten(0, (-1, settings.sides))

    def trl_trainer(self, on_step: OnStep = lambda _: None, **options: Any) -> Any:
        record = self.start.record
        hardware.set_up(self.device, record.settings)  # our allocator's settings too
        torch.use_deterministic_algorithms(False)
        return trl_baseline.trainer_for(record, self.conversations, self.device, on_step, **options)

    def held_out_loss(self, model: LanguageModel) -> float:
        with evaluating(model.to(self.device.torch), self.start.record.execution.dtype):  # type: ignore[union-attr]
            nats, labels = summed_loss(model, self.rows(self.validation)[:, 0].numpy(), 1, packed=True)
        return nats / labels


def run_chat_suite(overrides: Overrides, parts: set[str], rounds: int, say: Notify) -> dict[str, Any]:
    if parts & {"speed", "quality"}:
        trl_baseline.check_installed()
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        task = _task(overrides, run, say)
        record = task.start.record
        assert record.execution is not None
        results = record.settings.model_dump(include={"init_from", "objective", "lora_rank", "context", "batch_size"})
        results |= {"torch": torch.__version__, "threads": torch.get_num_threads(), **record.execution.model_dump()}
        if "quality" in parts and record.settings.objective == "dpo":
            raise UserError("The part quality compares losses on answers, so it takes no pairs.")
        if "speed" in parts:
            results["chat_speed"] = _speeds(task, rounds, say)
        if "replies" in parts:
            results["replies"] = reply_speeds(run, task.start, task.device, rounds, say)
        if "playground" in parts:
            results["playground"] = chat_speeds(task.start.folder, rounds, say)
        if "quality" in parts:
            results["chat_loss"] = _losses(task, run, say)
    return results


def _task(overrides: Overrides, run: RunFolder, say: Notify) -> Task:
    new = create.draft({**overrides, "replay": 0}, Backend(), run.data, say)
    settings, data, corpus = new.record.settings, new.record.data, new.survey.stats.corpus
    if not (new.record.task.takes_messages and settings.lora_rank):
        raise UserError("With --init-from, the benchmark measures LoRA on conversations. Give those as --data.")
    if settings.objective == "documents":
        raise UserError("The benchmark measures conversations or pairs. Leave out the objective.")
    save_draft(run, new)
    start, device = checkpoint.latest(run), hardware.pick(settings.device)
    assert start is not None
    start = replace(start, record=start.record.replace(execution=executions.choose(start.record, device, 1)))
    template = ChatTemplate(new.measure.tokenizer)
    pieces = (
        piece
        for block in new.survey.stats.blocks[:MAX_BLOCKS]
        for piece in training_pieces(corpus, block, data.held_out)
    )
    system = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []

    def prompted(text: Iterable[Piece]) -> list[list[Message]]:
        return [each if each[0]["role"] == "system" else system + each for each in conversations_in(text)]

    fitting = [each for each in prompted(pieces) if len(template.render(each).ids) <= settings.context + 1]
    fitting = fitting[:MAX_PAIRS] if settings.objective == "dpo" else fitting
    return Task(start, device, fitting, prompted(validation_text(corpus, data.validation, data.validation_rows)))


def _speeds(task: Task, rounds: int, say: Notify) -> dict[str, Any]:
    """Each way of training has a process, and they take turns. A ratio is the median of the rounds' ratios.

    Unless compiling is turned off, TRL's fastest way in a first turn is also tried compiled. So is packing, whose
    shapes vary least.
    """
    context, settings = multiprocessing.get_context("spawn"), task.start.record.settings
    ways = trl_baseline.ways_to_batch(settings)
    pipes: dict[str, Connection] = {}
    speeds: dict[str, list[float]] = {}  # in real tokens, of which a turn's examples would be a noisy measure

    def take_turn(name: str, seconds: float) -> None:
        try:
            pipes[name].send(seconds)
            speed = pipes[name].recv()
            speeds.setdefault(name, []).append(speed)
        except (EOFError, ConnectionError):
            problem = f"The process for {name!r} died, perhaps out of memory."
            if name == OURS:
                raise UserError(f"{problem} Set a smaller context or batch_size.") from None
            say(f"{problem} It is left out; a smaller context may let it run.")
            del pipes[name]

    def start(name: str, options: dict[str, Any] | None) -> None:
        say(f"Warming up {name}")
        pipes[name], theirs = context.Pipe()
        process = context.Process(target=_train_in_turns, args=(task, options, theirs))
        process.start()
        stack.callback(process.kill)
        theirs.close()
        for seconds in (0, ROUND_SECONDS):  # a compiler needs to see more than one shape
            if name in pipes:
                take_turn(name, seconds)

    with ExitStack() as stack:
        for name, options in {OURS: None, **ways}.items():
            start(name, options)
        if settings.compile is not False and (alive := ways.keys() & pipes.keys()):
            best = max(alive, key=lambda name: speeds[name][-1])
            for name in sorted(alive & {best, "packed"}):
                start(f"{name}, compiled", ways[name] | {"torch_compile": True})
        speeds.clear()
        for _, name in itertools.product(range(rounds), list(pipes)):
            if name in pipes:
                take_turn(name, ROUND_SECONDS)
    example_tokens = _real_tokens(task.rows(task.conversations)) / len(task.conversations)
    return {
        name: {
            "examples_per_second": summarize([tokens / example_tokens for tokens in each]),
            "ours_faster": summarize([ours / theirs for ours, theirs in zip(speeds[OURS], each, strict=True)]),
        }
        for name, each in speeds.items()
        if name in pipes
    }


def _train_in_turns(task: Task, trl_options: dict[str, Any] | None, pipe: Connection) -> None:
    """Train until killed. Each turn receives its seconds, times at least one step, and sends its speed.

    A turn's first step is not timed. It takes back the memory that was given up for the others' turns.
    """
    hide_library_warnings()
    seconds, tokens, began = pipe.recv(), 0, 0.0

    def on_step(real_tokens: int) -> None:
        nonlocal tokens, began, seconds
        hardware.synchronize(task.device)
        tokens += real_tokens
        if not began:
            tokens, began = 0, time.perf_counter()
        elif (elapsed := time.perf_counter() - began) >= seconds:
            hardware.give_back_freed_memory()
            pipe.send(tokens / elapsed)
            seconds, began = pipe.recv(), 0.0

    settings = task.start.record.settings
    if trl_options is not None:
        task.trl_trainer(on_step, max_steps=10**6, **trl_options).train()
        return
    hardware.set_up(task.device, settings)
    trainer, rows = restore(task.start, task.device.torch, SINGLE_PROCESS), task.rows(task.conversations)
    generator = torch.Generator().manual_seed(settings.seed)

    def take(chosen: torch.Tensor, step: int) -> None:
        trainer.step(Batch.from_packed(chosen.flatten(0, 1).to(task.device.torch), chosen.flatten(0, 1)), step, 1.0)

    known = rows.split(settings.batch_size) if settings.objective == "dpo" else ()
    for step, chosen in enumerate(known):
        take(chosen, step)
    for step in itertools.count(len(known)):
        take(chosen := rows[torch.randperm(len(rows), generator=generator)[: settings.batch_size]], step)
        on_step(_real_tokens(chosen))


def _real_tokens(rows: torch.Tensor) -> int:
    return int(((rows != FIRST) & (rows & SLOT == 0)).sum())


def _losses(task: Task, run: RunFolder, say: Notify) -> dict[str, float]:
    """Whole runs over the same conversations, the same number of times. One scorer reads every model."""
    settings = task.start.record.settings
    losses = {"the base model": task.held_out_loss(load_model(task.start.folder))}
    say(f"Training ours for {task.start.record.total_steps:,} steps")
    *_, ending = training.train(TrainRequest(run), Backend(), Controls())
    if not isinstance(ending, Ended) or ending.state != "finished" or not (trained := checkpoint.latest(run)):
        raise UserError(getattr(ending, "message", ""))
    task = replace(task, start=trained)
    losses[OURS] = task.held_out_loss(load_model(trained.folder))
    epochs = settings.epochs or trained.record.step * settings.batch_size / len(task.rows(task.conversations))
    for lr in sorted({settings.lr, TRL_LEARNING_RATE}):
        say(f"Training TRL at a rate of {lr:g}")
        losses[f"TRL at {lr:g}"] = in_new_process(_trl_loss, task, lr, epochs)
    return losses


def _trl_loss(task: Task, lr: float, epochs: float) -> float:
    batching = trl_baseline.ways_to_batch(task.start.record.settings)["unpadded"]
    trainer = task.trl_trainer(learning_rate=lr, num_train_epochs=epochs, **batching)
    trainer.train()
    return task.held_out_loss(HFModel(trainer.accelerator.unwrap_model(trainer.model).get_base_model()))
