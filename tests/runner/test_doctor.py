import json
import subprocess
import sys
from dataclasses import replace

import pytest

from nanogpt.backends.local import Backend, run_job
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.plan.plan import new_settings
from nanogpt.runner import doctor
from nanogpt.runner.diagnosis import Diagnosis
from nanogpt.runner.doctor import Doctor
from nanogpt.train import estimates, trainer
from nanogpt_benchmarks.drafts import full_size_draft
from tests.loopback.hub import Fault
from tests.runs import MICRO, ROOT, cli

WITHOUT_THE_WEB = "import sys; sys.modules.update(dict.fromkeys(['gradio', 'gradio_client', 'spaces', 'datasets']))"


@pytest.fixture
def micro(monkeypatch):
    monkeypatch.setattr(doctor, "SETTINGS", {"cpu": MICRO, "gpu": MICRO})
    monkeypatch.setattr(doctor, "TIMED_SECONDS", 0)


@pytest.fixture
def no_compiler(monkeypatch):
    """`torch.compile` changes nothing, for tests of the check's own logic."""
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    monkeypatch.setattr("nanogpt.train.compiler.warm_up", lambda *_, **__: None)


def diagnose(backend=None):
    check = Doctor(backend or Backend(), "cpu")
    list(check.events())
    return check.diagnosis


def without_the_web(code, *arguments):
    command = [sys.executable, "-c", f"{WITHOUT_THE_WEB}\n{code}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_doctor_compiles_and_reports_with_no_hub_gradio_or_datasets(hub, token, home):
    code = f"from nanogpt.runner import doctor; doctor.SETTINGS['cpu'] = {MICRO}; doctor.TIMED_SECONDS = 0.2\n"
    printed = without_the_web(code + "from nanogpt.cli.main import main; main()", "doctor", "--json", "--device=cpu")
    found = Diagnosis.model_validate(json.loads(printed))
    assert found.ok
    assert [chunk.execution.compile for chunk in found.chunks.values()] == [False, True]
    assert found.loss_difference < 1e-3
    assert found.chunks["compiled"].seconds.keys() == {"restore", "compile", "steps", "validate", "save"}
    assert all(chunk.tokens_per_second > 0 and chunk.mfu > 0 for chunk in found.chunks.values())
    assert found.device in found.text()
    assert not hub.calls
    assert not home.exists()


@pytest.mark.slow
def test_the_gpu_tests_and_the_benchmark_load_with_no_gradio_or_datasets():
    code = "import nanogpt_benchmarks.suite, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    assert "test_gpu.py::" in without_the_web(code, "tests/train/test_gpu.py", "--collect-only", "-q")


@pytest.mark.parametrize("tokenizer", [{}, {"tokenizer": "bpe"}], ids=str)
def test_small_keeps_its_size_with_no_hub(hub, tmp_path, tokenizer):
    hub.faults.append(Fault("", 404, times=100))
    record = full_size_draft({"preset": "small", "data": "sample"} | tokenizer, Backend(), tmp_path, print).record
    preset = new_settings({"preset": "small"})
    assert record.settings.vocab_size == preset.vocab_size
    assert record.parameters == estimates.count_parameters(preset)


def test_a_failed_compile_is_reported_with_its_cause_and_no_token(micro, no_compiler, monkeypatch, token):
    def broken(*_, **__):
        raise RuntimeError(f"no kernel image for {token}")

    monkeypatch.setattr("torch.compile", lambda function, **_: broken)
    found = diagnose()
    assert "Compiling failed" in found.failure
    assert "RuntimeError: no kernel image" in found.text()
    assert token not in found.text() + found.model_dump_json()
    assert found.loss_difference is None


def test_a_compiled_step_that_computes_something_else_fails_the_check(micro, no_compiler, monkeypatch):
    calls, real = [], trainer.Trainer.step

    def call(request):
        calls.append(request)
        return run_job(request)

    def unlearning(self, rows, number, rate):
        return real(self, rows, number, rate if len(calls) == 1 else 0.0)

    monkeypatch.setattr(trainer.Trainer, "step", unlearning)
    assert "losses differ" in diagnose(Backend(call)).failure


def test_on_zerogpu_a_check_makes_two_calls_within_what_it_announced(micro, no_compiler):
    requests = []

    def call(request):
        requests.append(request)
        return run_job(replace(request, seconds=600))  # this machine may be busy

    assert diagnose(ZeroGPUBackend(call, duration_factor=1.5)).ok
    assert len(requests) == 2
    assert all(request.seconds <= cap for request, cap in zip(requests, doctor.CAPS.values(), strict=True))


@pytest.mark.parametrize(
    ("error", "words"),
    [("GPU task aborted", "killed"), ("ZeroGPU quota exceeded: runs limit", "used up")],
)
def test_a_call_that_fails_is_reported_and_not_repeated(micro, error, words):
    requests = []

    def call(request):
        requests.append(request)
        raise RuntimeError(error)

    assert words in diagnose(ZeroGPUBackend(call, duration_factor=1.0)).failure
    assert len(requests) == 1


def test_a_stopped_check_makes_no_further_call(micro):
    def call(request):
        requests.append(request)
        check.stop()
        return run_job(request)

    requests, check = [], Doctor(Backend(call), "cpu")
    list(check.events())
    assert check.diagnosis.failure == "The check was stopped."
    assert len(requests) == 1


@pytest.mark.slow
def test_a_device_that_is_not_there_is_named():
    assert "There is no device cuda:99" in cli("doctor", "--device=cuda:99", ok=False).stderr
