"""What a person at a terminal sees: progress, no warnings of libraries, and what to do next."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from nanogpt import Run
from nanogpt.backends.events import Controls, TrainRequest, Waiting
from nanogpt.backends.local import Backend
from nanogpt.cli.main import app
from nanogpt.io.terminal import ProgressLine
from nanogpt.runner import foreground
from nanogpt.runner.foreground import Monitor
from nanogpt.store.live import Activity, Report
from tests.models import TEMPLATE, llama, save_model
from tests.runs import MICRO, flags, latest, trained, wait_until

NOISE = """
import asyncio, gc, logging, warnings
warnings.warn("a warning")
logging.getLogger("library").warning("a log line")
loop = asyncio.new_event_loop()
loop._ssock.close()
del loop
gc.collect()
logging.getLogger("library").error("an error")
"""
NOISY_COMMAND = f"""
from nanogpt.cli.main import app, main
app.command("noise")(lambda: exec({NOISE!r}))
main()
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONWARNINGS", raising=False)


def nanogpt(*arguments, typed=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def suggested(result):
    """The arguments of each suggested command, by its name."""
    assert "nanogpt " not in result.stdout
    commands = [shlex.split(line) for line in re.findall(r"(?m): +nanogpt (.*)$", result.stderr)]
    return {command[0]: command for command in commands}


def stderr_of(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True).stderr


def test_the_suggested_commands_lead_from_a_pause_to_an_exported_model():
    paused = nanogpt("train", "run", "--data=sample", "--steps=4", "--until-step=2", "--no-compile", *flags())
    after = suggested(nanogpt(*suggested(paused)["train"]))
    assert Run("run").status().state == "finished"
    assert after.keys() == {"sample", "export", "train"}
    assert "--more" in after["train"]
    exported = nanogpt(*after["export"])
    greedy = ["--temperature=0", "--max-tokens=5"]
    assert nanogpt(*suggested(exported)["sample"], *greedy).stdout == nanogpt(*after["sample"], *greedy).stdout
    assert suggested(nanogpt("fork", "run", "copy"))["train"][1:3] == ["copy", "--more"]


def test_conversations_lead_to_chat(tmp_path):
    (tmp_path / "my pairs.csv").write_text("question,answer\n" + "".join(f"Box {n}?,Here.\n" for n in range(9)))
    base = save_model(tmp_path / "base", llama(), TEMPLATE)
    assert "--init-from" in suggested(nanogpt("data", "my pairs.csv"))["train"]
    train = suggested(nanogpt("data", "my pairs.csv", f"--set=init_from={base}"))["train"]
    after = suggested(nanogpt(*train, "--steps=1", "--device=cpu", "--no-compile"))
    nanogpt(*after["chat"], "--max-tokens=2", typed="Box 1?\n")


def test_plan_and_prepare_suggest_the_run_that_they_describe():
    given = ["--data=sample", "--steps=3", *flags(compile=False)]
    nanogpt(*suggested(nanogpt("plan", *given))["train"])
    assert latest("NAME").record.parameters == json.loads(nanogpt("plan", *given, "--json").stdout)["parameters"]
    train = suggested(nanogpt("prepare", "sample", "my tokens", *flags()))["train"]
    assert train[train.index("--data") + 1] == "my tokens"


@pytest.mark.parametrize("command", ["data sample", "plan --preset=tiny", "list"])
def test_json_comes_alone(command):
    result = nanogpt(*command.split(), "--json")
    assert json.loads(result.stdout) and not suggested(result)


def test_piped_a_stage_is_one_plain_line_however_it_counts(capsys):
    with ProgressLine("Reading") as line:
        for stage in ("Preparing: 5%", "Preparing: 80%", "Reading", "Uploading"):
            line.show(stage)
    printed = capsys.readouterr()
    assert (printed.out, printed.err) == ("", "Reading...\nPreparing: 5%...\nUploading...\n")


def test_piped_training_names_each_stage_that_the_runner_waits_in(capsys):
    settings = MICRO | {"data": "sample", "steps": 2, "compile": False}
    events = foreground.train(TrainRequest(Run("first").files, settings), Backend(), Controls(1))
    stages = {event.message for event in events if isinstance(event, Waiting) and "%" not in event.message}
    Run("second").train(**settings, steps_per_request=1)
    lines = capsys.readouterr().err.splitlines()
    assert stages and all(lines.count(f"{stage}...") == 1 for stage in stages)


def test_piped_a_compile_is_named_while_it_lasts(capsys):
    trained(steps=2, until=1)
    run, printed = Run("run").files, []
    run.live.activity.write(activity := Activity(state="running", message="Training"))
    run.live.report.write(Report(id="job", began=activity.posted, section="compile"))
    with Monitor(run, None, visible=True).watching():
        wait_until(lambda: printed.append(capsys.readouterr().err) or run.live.describe() in "".join(printed))


def test_a_terminal_gets_a_line_that_is_erased_and_its_cursor_back():
    screen, terminal = pty.openpty()
    code = "from nanogpt.io.terminal import ProgressLine\nwith ProgressLine('Reading [b]'): print('result')"
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    result = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=terminal, env=environment)
    drawn, _, after = os.read(screen, 2**16).rpartition(b"Reading [b]")
    assert result.stdout == b"result\n"
    assert drawn and b"\x1b[?25h" in after and after.endswith(b"\x1b[2K")


def test_the_command_hides_warnings_but_not_errors_unless_it_is_asked_for_them():
    assert stderr_of(NOISY_COMMAND, "noise") == "an error\n"
    asked = stderr_of(NOISY_COMMAND, "noise", PYTHONWARNINGS="default")
    assert all(each in asked for each in ("a warning", "a log line", "BaseEventLoop.__del__"))


@pytest.mark.slow
def test_a_program_that_trains_keeps_its_warnings():
    code = f"import nanogpt\nnanogpt.Run('run').train(data='sample', steps=1, compile=False, **{MICRO})\n{NOISE}"
    seen = stderr_of(code + "\nassert 'commit a data file' not in str(warnings.filters)")
    assert all(each in seen for each in ("a warning", "a log line"))
