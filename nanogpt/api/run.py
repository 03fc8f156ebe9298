"""`Run`. Its methods import torch only if they need it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nanogpt import units
from nanogpt.api.handle import PathLike, RunHandle
from nanogpt.backends.elsewhere import jobs, script
from nanogpt.backends.events import Assess, Controls, Predict, TrainRequest
from nanogpt.config.settings import Sampling, is_free, is_int, typed
from nanogpt.data.corpus import Corpus
from nanogpt.data.examples import trained_on
from nanogpt.data.questions import as_table
from nanogpt.errors import UserError, require
from nanogpt.export.folder import export_folder, merged
from nanogpt.export.gguf import export_gguf
from nanogpt.hub import mirror
from nanogpt.hub.publishing import Publication
from nanogpt.hub.pull import complete
from nanogpt.io.terminal import say
from nanogpt.runner.manage import fork
from nanogpt.store import checkpoint, corrections, inventory, lock, scores
from nanogpt.store.corrections import Correction
from nanogpt.store.report import AssistantReport
from nanogpt.store.scores import Progress, Scores
from nanogpt.store.status import Status, status
from nanogpt.store.validation import readable_data

if TYPE_CHECKING:
    from nanogpt.evaluate.scoring import Score


class Run(RunHandle):
    """A training run: the folder `name` in `home`, which is NANOGPT_HOME or ./checkpoints by default.

    The folder is the only state, so any number of `Run` objects and processes can share it.
    """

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
        time: str | None = None,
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
            time: Train for at most this long now, as in "1h". A finished run is trained that much more.
            add: Files of new rows, pairs or documents for an assistant. A new answer to an old question replaces it.
            until_step: Pause at this step.
            steps_per_request: Steps between two checkpoints. A minute's by default.
            keep: Which copy wins if the disk's and the Hub's have diverged.
            progress: Show a progress bar and messages.
            **settings: Any setting, such as `data`, `steps`, `budget`, `preset`, `init_from` or `grow`.
        """
        overrides = typed({key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in settings.items()})
        require(until_step is None or is_int(until_step, 0), "until_step must be an integer, 0 or more.")
        require(steps_per_request is None or is_int(steps_per_request, 1), "steps_per_request must be 1 or more.")
        require(keep in (None, "local", "hub"), 'keep must be "local" or "hub".')
        require(on_metrics is None or callable(on_metrics), "on_metrics must be a function that takes a dict.")
        require(not (add and more), "New rows bring their own steps, so give either add or more.")
        require(not (time and more), "Give either a time to train for, or more.")
        repo = self._repo_by_name() if all(is_free(key) and key != "hub" for key in overrides) else None
        request = TrainRequest(
            self.files, overrides, repo, until_step=until_step, more=more, add=_paths(add), keep=keep
        )
        request = replace(request, time=None if time is None else _seconds(time))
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

    def questions(self) -> list[dict[str, str]]:
        """The `question` and `answer` of each row that an assistant trains on, and the `source` of a document's.

        A document's rows are listed once the model has written them. To correct one, `add` it with another answer.
        """
        with self._snapshot() as newest:
            require(newest.record.task.takes_messages, f"{self.name} continues text, and has no questions.")
            complete(self.files, newest.record, inventory.data_parts(newest.record))
            data = readable_data(self.files, newest, say).data
        rows = trained_on(Corpus(data.train, self.files.data), data.held_out, newest.record.settings.seed)
        return as_table(rows)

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

    def publish(self, repo: str, *, confirm: Callable[[dict[str, str]], bool], private: bool = False) -> str | None:
        """Make or update a repo for using the model. Returns its line for Ollama, or with no GGUF its name.

        `confirm` gets what will be published, and who can see it. It returns whether to go on.
        """
        with self._snapshot() as newest:
            planned = Publication.plan(self.files, newest, repo, private=private)
            return planned.carry_out() if confirm(planned.facts()) else None

    def fork(self, name: str) -> "Run":
        """A new run that goes on from this one's checkpoint, optimizer and place in the data. It has no Hub repo."""
        child = Run(name, self.path.parent)
        fork(self.name, child.files)
        return child

    def notebook(self) -> str:
        """The text of an .ipynb file that goes on with this run on Colab or Kaggle. It holds no token and no data."""
        if (record := self.record()) is None:
            raise checkpoint.missing(self.files)
        return script.notebook(self.name, record)

    def launch(
        self, budget: str, *, confirm: Callable[[dict[str, str]], bool], hardware: str = jobs.HARDWARE
    ) -> str | None:
        """Train for `budget` on Hugging Face Jobs, at your cost. Returns the job's address.

        `confirm` gets the hardware, the time limit and the most that it can cost. It returns whether to start.
        """
        seconds, record = _seconds(budget), self.record()
        if not (repo := script.repo_to_go_on_from(record) if record else self._repo_by_name()):
            raise checkpoint.missing(self.files)
        require(not lock.holder(self.files), f"{self.name} is being trained here. Stop that first.")
        if record and not self.look_at_hub():
            self.push(repo)  # any steps that only this disk has
        planned = jobs.Launch.plan(self.name, repo, seconds, hardware)
        return planned.start() if confirm(planned.facts()) else None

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


def _seconds(time: str) -> float:
    with suppress(ValueError):
        if 1 <= (seconds := units.parse_duration(str(time))) <= 10**9:
            return seconds
    raise UserError(f"{str(time)[:40]!r} is not a time. Give one such as 90s, 5m or 2h.")


def _paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(each).expanduser().absolute() for each in ([given] if isinstance(given, str | os.PathLike) else given)]


def local_runs(home: Path | None = None) -> list[str]:
    return [run.name for run in checkpoint.local_runs(home)]
