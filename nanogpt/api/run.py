"""`Run`. Its methods import torch only if they need it."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nanogpt.api.values import History, Live
from nanogpt.backends.events import Assess, Controls, Event, Predict, TrainRequest
from nanogpt.config.settings import Sampling, is_free, is_int, typed
from nanogpt.errors import UserError, require
from nanogpt.export import card
from nanogpt.export.folder import export_folder, merged
from nanogpt.export.gguf import export_gguf
from nanogpt.hub import catalog, mirror
from nanogpt.hub.pull import rewind, whole_files
from nanogpt.io.terminal import say
from nanogpt.runner.manage import Deletion, fork
from nanogpt.store import checkpoint, corrections, lock, report, scores
from nanogpt.store.corrections import Correction
from nanogpt.store.record import Record
from nanogpt.store.report import AssistantReport
from nanogpt.store.run import RunFolder
from nanogpt.store.scores import Progress, Scores
from nanogpt.store.status import Status, for_visitors, status

if TYPE_CHECKING:
    from nanogpt.backends.local import Backend
    from nanogpt.evaluate.inference import Model
    from nanogpt.evaluate.scoring import Score

PathLike = str | os.PathLike[str]


class Run:
    """A training run: the folder `name` in `home`, which is NANOGPT_HOME or ./checkpoints by default.

    The folder is the only state, so any number of `Run` objects and processes can share it.
    """

    def __init__(self, name: str, home: PathLike | None = None) -> None:
        self.files = RunFolder.named(name, None if home is None else Path(home).expanduser().absolute())

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def path(self) -> Path:
        return self.files.folder

    def __repr__(self) -> str:
        now = self.status()
        step = f", step {now.step:,}" * bool(now.checkpoint) + (f" of {now.total_steps:,}" if now.total_steps else "")
        score = f", {now.val_bits_per_byte:.3f} bits per byte" if now.val_bits_per_byte else ""
        return f"<Run {self.name!r} in {self.path.parent}: {now.state}{step}{score}>"

    def status(self) -> Status:
        """Where the run stands. Its `state` is "new" until it is first trained."""
        return status(self.files)

    def train(
        self,
        *,
        on_metrics: Callable[[dict[str, Any]], object] | None = None,
        more: int | str | None = None,
        add: PathLike | Sequence[PathLike] = (),
        until_step: int | None = None,
        steps_per_request: int | None = None,
        keep: Literal["local", "hub"] | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> Status:
        """Create the run or resume it, and train on this machine. An interrupt saves before it is raised.

        Args:
            on_metrics: Called with each step's row of metrics.jsonl, in order, from a background thread.
                If it raises, the run is saved and the exception is raised here.
            more: Train a finished run further, by steps (500) or by time ("5m"). Its finished model is kept.
            add: A file of new rows for an assistant, or several. A new answer to an old question replaces it.
            until_step: Pause at this step.
            steps_per_request: Steps between two checkpoints. A minute's by default.
            keep: Which copy wins if the disk's and the Hub's have diverged.
            progress: Show a progress bar and messages.
            **settings: Any setting, such as `data`, `steps`, `budget`, `preset` or `init_from`.
        """
        overrides = typed({key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in settings.items()})
        require(until_step is None or is_int(until_step, 0), "until_step must be an integer, 0 or more.")
        require(steps_per_request is None or is_int(steps_per_request, 1), "steps_per_request must be 1 or more.")
        require(keep in (None, "local", "hub"), 'keep must be "local" or "hub".')
        require(on_metrics is None or callable(on_metrics), "on_metrics must be a function that takes a dict.")
        require(not (add and more), "New rows bring their own steps, so give either add or more.")
        repo = self._repo_by_name() if all(is_free(key) and key != "hub" for key in overrides) else None
        request = TrainRequest(
            self.files, overrides, repo, until_step=until_step, more=more, add=_paths(add), keep=keep
        )
        self._in_foreground(request, progress, steps_per_request, on_metrics)
        return self.status()

    def report(self, data: PathLike | Sequence[PathLike] = (), *, progress: bool = True) -> AssistantReport:
        """How good an assistant's replies are, on the examples in `data` or else on its own. It is kept in the run."""
        errand, earlier = Assess(_paths(data)), self.last_report()
        self._in_foreground(TrainRequest(self.files, default_hub=self._repo_by_name(), errand=errand), progress)
        found = self.last_report()
        is_stale = found == earlier and (data or (found and (found.is_of_file or found.step != self.status().step)))
        if found is None or is_stale:
            raise UserError("The report was stopped. Ask again, and it goes on from where it was.")
        return found

    def predict(self, source: PathLike, out: PathLike, *, column: str | None = None, progress: bool = True) -> Path:
        """Copy the table `source` to the new file `out`, with a column `reply`. `column` names the questions'."""
        errand = Predict(Path(source).expanduser(), Path(out).expanduser(), column)
        self._in_foreground(TrainRequest(self.files, default_hub=self._repo_by_name(), errand=errand), progress)
        if not errand.out.exists():
            raise UserError("It was stopped. Ask again, and it goes on from where it was.")
        return errand.out

    def correct(self, question: str, answer: str, system: str = "") -> None:
        """Note the right answer to a question, for the next `train` to learn."""
        if not ((record := self.record()) and record.task.takes_messages):
            raise UserError(f"{self.name} is no assistant on this disk, so it has no replies to correct.")
        corrections.add(self.path, question, answer, system)
        self._note_news()

    def corrections(self) -> list[Correction]:
        return corrections.read(self.path)

    def remove_correction(self, id: str) -> None:
        """What the model has learnt of it stays."""
        corrections.remove(self.path, id)
        self._note_news()

    def stop(self, reason: str = "") -> None:
        """Ask whichever thread or process is training the run to save and pause. It does not wait."""
        if lock.holder(self.files):
            self.files.live.request_stop(reason)

    def evaluate(self, data: PathLike | None = None, *, best: bool = False, device: str | None = None) -> "Score":
        """Score the latest or `best` weights on all of `data`, or else on the run's validation text."""
        return self._score(data, None, best, device)[0]

    def evaluate_against(
        self, model: PathLike, data: PathLike | None = None, *, best: bool = False, device: str | None = None
    ) -> tuple["Score", "Score"]:
        """This run's score, and that of another run, folder or Hub model on the same text."""
        ours, theirs = self._score(data, os.fspath(model), best, device)
        if theirs is None:
            raise UserError("Name a run, a folder or a Hub model to score against.")
        return ours, theirs

    def evaluate_tasks(
        self,
        tasks: Sequence[str] | None = None,
        *,
        limit: int | None = None,
        baseline: bool = True,
        best: bool = False,
        device: str | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        on_notice: Callable[[str], None] = say,
    ) -> Scores:
        """Accuracy on each of `tasks`, beside chance and GPT-2. The scores are kept in the run, and go on its card.

        Args:
            tasks: "lambada", "blimp" or "arc-easy" from the Hub, or "NAME=FILE". By default all three.
            limit: Items a task; 0 is all. By default a file is scored whole, and the Hub's sets by a sample.
            baseline: Measure GPT-2 on the same items, unless that has been done before.
            on_progress: Called with the `fraction` that is done, and a `text` that says what is running.
        """
        from nanogpt.evaluate.inference import Model
        from nanogpt.evaluate.task_scoring import Request, keep, score_tasks

        request = Request.of(tasks, limit, baseline)
        with self._snapshot() as newest:
            record, model = newest.record, Model.from_checkpoint(self.name, newest, best=best).to(device)
        measured = score_tasks(model, request, on_notice, on_progress, earlier=self.task_scores().values())
        return keep(self.files, record, measured, record.best.step if best and record.best else record.step, on_notice)

    def task_scores(self) -> Scores:
        """The last that `evaluate_tasks` measured of each task, at whichever step."""
        return scores.read(self.path, record) if (record := self.record()) else {}

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        best: bool = False,
        device: str | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """The prompt and its continuation. `on_text` gets the same text piece by piece, as it is generated.

        A `temperature` of 0 is greedy, a `top_k` of 0 keeps every token, and with no `seed` each call draws a new one.
        """
        options = Sampling(max_tokens, temperature, top_k, top_p, seed)
        return self.load(best=best, device=device).generate(prompt, options, on_text)

    def chat(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        best: bool = False,
        device: str | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """The assistant's reply to `messages`, each a dict of `role` and `content`. The options are `generate`'s.

        A conversation that is too long for the model's context loses its oldest turns, and keeps its system prompt.
        """
        options = Sampling(max_tokens, temperature, top_k, top_p, seed)
        return self.load(best=best, device=device).chat(messages, options, on_text)

    def export(
        self,
        out: PathLike,
        *,
        format: Literal["transformers", "gguf"] = "transformers",
        quantize: Literal["q8_0", "f16", "f32"] = "f32",
        best: bool = False,
        stage: int | None = None,
    ) -> Path:
        """Write the model without its optimizer, to a new folder or, as GGUF, a new file. Returns its path.

        A GGUF file stores its weights as `quantize` says, and gets an Ollama Modelfile beside it.
        `stage` picks an earlier model by the step at which it was finished, before the run was trained more.
        """
        require(format in ("transformers", "gguf"), 'format must be "transformers" or "gguf".')
        require(format == "gguf" or quantize == "f32", "quantize applies only to the format gguf.")
        require(not best or stage is None, "Choose either the best weights or a stage.")
        with self._snapshot(stage) as newest:
            folder, out = newest.model_folder(best=best), Path(out).expanduser()
            if format == "transformers":
                return export_folder(folder, out)
            with merged(folder) as whole:
                return export_gguf(whole, out, self.name, quantize=quantize)

    def fork(self, name: str) -> "Run":
        """A new run that goes on from this one's checkpoint, optimizer and place in the data. It has no Hub repo."""
        child = Run(name, self.path.parent)
        fork(self.name, child.files)
        return child

    # For the page, which picks its own backend and advances training from one web request to the next.
    # `request` holds fields of `TrainRequest`. These are not part of the stable interface.

    @classmethod
    def open(cls, name: str) -> "Run":
        """An existing run, by its name or its repo. It is downloaded if only the Hub holds it."""
        return cls(catalog.open_run(name).name)

    @property
    def is_on_disk(self) -> bool:
        """Even if it is damaged."""
        return bool(checkpoint.folders(self.files))

    def record(self) -> Record | None:
        """That of its newest sound checkpoint."""
        current = checkpoint.latest(self.files)
        return current.record if current else None

    def last_report(self) -> AssistantReport | None:
        """At whichever step it was made."""
        return report.read(self.path, record) if (record := self.record()) else None

    def unlearnt_corrections(self) -> list[Correction]:
        return corrections.unlearnt(self.path, record) if (record := self.record()) else []

    def live(self) -> Live:
        return Live.of(self.files)

    def history(self, now: Status) -> History:
        return History.of(self.files, now)

    def for_visitors(self, now: Status) -> Status:
        return for_visitors(self.files, now)

    def deletion(self, *, with_hub: bool = False) -> Deletion:
        return Deletion.of(self.name, self.path.parent, with_hub=with_hub)

    @contextmanager
    def whole(self) -> Iterator[dict[str, Path]]:
        """Every file of the run as it is now, by its place in a copy of the run's folder."""
        with checkpoint.snapshot(self.files) as newest:
            files = whole_files(self.files, newest)
            files |= {name: newest.folder / name for name in card.write(newest.folder, self.name, newest.record)}
            yield {f"{checkpoint.name_of(0)}/{name}": newest.folder / name for name in newest.files} | files

    def load(self, *, best: bool = False, stage: int | None = None, device: str | None = None) -> "Model":
        from nanogpt.evaluate.inference import Model

        with self._snapshot(stage) as newest:
            return Model.from_checkpoint(self.name, newest, best=best).to(device)

    def load_base(self, ours: "Model", *, device: str | None = None) -> "Model":
        """The model that this run began from, to chat with. With LoRA it shares the weights of `ours`."""
        from nanogpt.evaluate.inference import base_of

        base = replace(ours, without_adapter=True) if ours.network.adapter else base_of(self.files, self.record())
        return base.to(device)

    def events(self, backend: "Backend", controls: Controls, **request: Any) -> Generator[Event, None, None]:
        """Train, yielding events. The last is `Ended`."""
        from nanogpt.runner import training

        return training.train(TrainRequest(self.files, **request), backend, controls)

    def fetch(self, **request: Any) -> bool:
        """Download the run from the Hub, if the Hub's copy is ahead. Returns whether the Hub answered."""
        from nanogpt.runner import resume

        return resume.fetch(TrainRequest(self.files, **request))

    def repo_behind(self) -> str | None:
        """Its repo, if that lacks something that `push` can give it now."""
        record, note = self.record(), self.files.live.hub.read()
        if not (record and note) or note.repo != record.settings.hub or note.diverged or lock.holder(self.files):
            return None
        return note.repo if note.problem or note.is_outdated or note.step != record.step else None

    def push(self, repo: str) -> None:
        from nanogpt.runner import resume

        resume.push_again(self.files, repo)

    def _in_foreground(
        self,
        request: TrainRequest,
        progress: bool,
        steps_per_request: int | None = None,
        on_metrics: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        from nanogpt.runner.foreground import Monitor, train_in_foreground

        train_in_foreground(request, Controls(steps_per_request), Monitor(self.files, on_metrics, visible=progress))

    def _note_news(self) -> None:
        """So that `repo_behind` knows of it."""
        if note := self.files.live.hub.read():
            mirror.update_status(self.files, note.repo, is_outdated=True)

    def _score(
        self, data: PathLike | None, against: str | None, best: bool, device: str | None
    ) -> tuple["Score", "Score | None"]:
        from nanogpt.evaluate.scoring import score_run

        source = None if data is None else os.fspath(data)
        with self._snapshot() as newest:
            return score_run(self.files, newest, say, data=source, against=against, best=best, device=device)

    def _repo_by_name(self) -> str | None:
        """Its repo, if only the Hub holds a run of this name."""
        return None if self.is_on_disk else catalog.repo_named(self.name, self.path.parent)

    @contextmanager
    def _snapshot(self, stage: int | None = None) -> Iterator[checkpoint.Checkpoint]:
        if repo := self._repo_by_name():
            say(f"Downloading {self.name} from {repo}.")
            catalog.open_run(self.name, self.path.parent)
        claimed = [checkpoint.step_of(folder) for folder in checkpoint.folders(self.files)[:1]]
        with checkpoint.snapshot(self.files) as newest:
            if claimed and not 0 <= claimed[0] <= newest.record.step:
                say(f"The latest checkpoint is damaged, so this is the one before, of step {newest.record.step:,}.")
            newest.add_system_prompt()
            yield newest if stage is None else rewind(self.files, newest, stage)


def _paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(each).expanduser().absolute() for each in ([given] if isinstance(given, str | os.PathLike) else given)]


def local_runs(home: Path | None = None) -> list[str]:
    return [run.name for run in checkpoint.local_runs(home)]
