"""A loaded model as lm-eval sees one, and a task's items run through lm-eval."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import datasets
import torch
from lm_eval.api.metrics import mean_stderr
from lm_eval.api.model import TemplateLM
from lm_eval.api.task import ConfigurableTask
from torch.nn.utils.rnn import pad_sequence

from nanogpt.errors import Notify
from nanogpt.evaluate.inference import Model
from nanogpt.evaluate.tasks import Items
from nanogpt.store.scores import TITLES, Accuracy
from nanogpt.train.evaluation import evaluating

BATCH_TOKENS = 1024  # their logits take at most 1 GB, at the largest vocabularies


class _Window(NamedTuple):
    """One forward pass, whose last `scored` tokens count towards a request."""

    request: int
    tokens: list[int]
    scored: int


class HarnessModel(TemplateLM):
    """Gives what lm-eval's `HFLM` does, but runs the head only on the tokens that are scored."""

    def __init__(self, model: Model, on_progress: Callable[[float], object] = lambda _: None) -> None:
        super().__init__()
        self.model, self.on_progress = model, on_progress
        self.truncated_share = 0.0  # of the last call's requests

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.end_of_text

    @property
    def prefix_token_id(self) -> int:
        return self.model.tokenizer.start_of_text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        tokenizer = self.model.tokenizer
        return tokenizer.prompt(string)[add_special_tokens is False and tokenizer.adds_bos :]

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        context = self.model.context
        windows = [w for n, (_, prompt, answer) in enumerate(requests) for w in _windows(n, prompt, answer, context)]
        self.truncated_share = statistics.fmean(len(prompt + answer) > context + 1 for _, prompt, answer in requests)
        results, done, total = [(0.0, True)] * len(requests), 0, sum(len(window.tokens) for window in windows)
        with evaluating(self.model.network, "fp32"):
            for batch in _batches(windows):
                for window, (log_prob, is_greedy) in zip(batch, self._score(batch), strict=True):
                    so_far, was_greedy = results[window.request]
                    results[window.request] = (so_far + log_prob, was_greedy and is_greedy)
                    done += len(window.tokens)
                self.on_progress(done / total)
        return results

    def _score(self, batch: list[_Window]) -> Iterator[tuple[float, bool]]:
        """Padding is on the right, where no scored token attends to it."""
        network, counts = self.model.network, [window.scored for window in batch]
        device = next(network.parameters()).device
        rows = pad_sequence([torch.tensor(window.tokens) for window in batch], batch_first=True).to(device)
        masks = [torch.arange(len(window.tokens) - 1).flip(0) < window.scored for window in batch]
        mask = pad_sequence(masks, batch_first=True).to(device)
        logits, labels = network.logits_at(rows[:, :-1], mask), rows[:, 1:][mask]
        log_probs = (logits.gather(1, labels[:, None])[:, 0] - logits.logsumexp(dim=1)).cpu()
        is_greedy = (logits.argmax(dim=1) == labels).cpu()
        for each, greedy in zip(log_probs.split(counts), is_greedy.split(counts), strict=True):
            yield each.sum().item(), bool(greedy.all())

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        raise NotImplementedError("No task here asks for it.")

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        raise NotImplementedError("No task here asks for it.")


def _windows(request: int, prompt: list[int], answer: list[int], context: int) -> Iterator[_Window]:
    """A long prompt loses its start. An answer longer than the context, which `HFLM` refuses, takes several passes."""
    tokens = prompt + answer
    for end in range(len(tokens), len(prompt), -context):
        yield _Window(request, tokens[max(0, end - context - 1) : end], min(context, end - len(prompt)))


def _batches(windows: list[_Window]) -> Iterator[list[_Window]]:
    """By length, so that little is padding."""
    remaining = iter(sorted(windows, key=lambda window: -len(window.tokens)))
    for longest in remaining:
        yield [longest, *itertools.islice(remaining, max(0, BATCH_TOKENS // len(longest.tokens) - 1))]


def accuracy_on(items: Items, model: Model, notify: Notify, on_progress: Callable[[float], object]) -> Accuracy:
    """Zero-shot. The task is driven from here, because the progress bars of lm-eval's `evaluate` have no switch."""

    class Task(ConfigurableTask):
        def download(self, *args: Any, **kwargs: Any) -> None:
            self.dataset = {"test": datasets.Dataset.from_list(items.rows)}

    splits = {"training_split": None, "validation_split": None, "test_split": "test", "fewshot_split": "test"}
    task = Task(config=items.definition | splits | {"task": items.task, "num_fewshot": 0})
    asked = [task.construct_requests(row, task.fewshot_context(row, num_fewshot=0)) for row in items.rows]
    asked = [requests if isinstance(requests, list) else [requests] for requests in asked]
    harness = HarnessModel(model, on_progress)
    answers = iter(harness.loglikelihood([*itertools.chain(*asked)], disable_tqdm=True))
    if harness.truncated_share:
        notify(
            f"{harness.truncated_share:.1%} of {TITLES[items.task]}'s texts are longer than the context of "
            f"{model.name}, {model.context:,} tokens, so it saw only their end."
        )
    results = [
        task.process_results(row, [next(answers) for _ in requests])
        for row, requests in zip(items.rows, asked, strict=True)
    ]
    right = [result["acc"] for result in results]
    return Accuracy(
        accuracy=statistics.fmean(right),
        stderr=mean_stderr(right) if len(right) > 1 else 0.5,  # the most that one item's can be
        accuracy_norm=statistics.fmean(result["acc_norm"] for result in results) if "acc_norm" in results[0] else None,
        items=len(right),
    )
