"""A compile that fails costs one Start its speed, and no more."""

from dataclasses import replace

import pytest

from nanogpt.backends.local import run_job
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.backends.zerogpu.quota import COMPILE_ALLOWANCE
from nanogpt.runner import loop
from nanogpt.store.live import Report
from tests.runs import latest, trained


def killed(request):
    request.run.live.report.write(Report(id=request.id, began=0, section="compile"))
    raise RuntimeError("GPU task aborted")


def fell_back(request):
    return run_job(replace(request, eager=True)).model_copy(update={"fell_back_to_eager": True})


@pytest.fixture(params=[killed, fell_back])
def starts(request, monkeypatch):
    """The requests of two Starts. Compiling goes wrong in the first call of each."""
    monkeypatch.setattr(loop, "preload", lambda *args, **kwargs: None)
    starts = []

    def call(chunk_request):
        starts[-1].append(chunk_request)
        return (request.param if len(starts[-1]) == 1 else run_job)(chunk_request)

    for until in (6, 12):
        starts.append([])
        trained(steps=20, per_request=2, until=until, compile=True, backend=ZeroGPUBackend(call, 1.0))
    return starts


def test_only_the_first_call_of_each_start_tries_to_compile(starts):
    for first, *later in starts:
        assert not first.eager
        assert {request.eager for request in later} == {True}


def test_the_next_start_books_time_to_compile_in(starts):
    assert starts[1][0].seconds > COMPILE_ALLOWANCE > starts[1][-1].seconds


def test_the_settings_still_ask_for_compiling(starts):
    assert latest().record.settings.compile is True
