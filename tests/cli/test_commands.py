import json
import math
import os
import pty
import signal
import subprocess
import sys

import pytest
from transformers import pipeline

from nanogpt.store import metrics
from nanogpt.store.run import RunFolder
from tests.runs import (
    PATIENCE,
    add_fineweb,
    cli,
    cli_json,
    documents,
    flags,
    latest,
    rows,
    sample_text,
    trained,
    wait_until,
)

pytestmark = pytest.mark.slow


def imported_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_help_imports_no_torch_and_the_engine_no_front_end():
    assert not {"torch", "numpy"} & imported_by(
        "from nanogpt.cli.main import app\napp(['--help'], standalone_mode=False)"
    )
    assert "torch" not in imported_by("from nanogpt import Run\nrepr(Run('run'))")
    engine = "import nanogpt.train.chunk, nanogpt.hub.repos, nanogpt.data.resolve"
    assert not {"gradio", "spaces", "datasets", "transformers"} & imported_by(engine)


def test_train_status_eval_sample_export(tmp_path):
    (tmp_path / "my.toml").write_text("steps = 99\n[optimizer]\nlr = 0.03\n")
    options = ["--data=sample", f"--config={tmp_path / 'my.toml'}", "--steps=40", "--pick-device"]
    cli("train", "run", *options, *flags(), input="1\n")
    status = cli_json("status", "run")
    assert (status["state"], status["step"], status["total_steps"], status["tokens"]) == ("finished", 40, 40, 40 * 128)
    assert status["checkpoint"] == str(latest().folder) and status["hub_step"] is None and rows()[0]["lr"] == 0.03

    text = "é" + sample_text()[:3000]
    (tmp_path / "a.txt").write_text(text)
    score = cli_json("eval", "run", "--data", tmp_path / "a.txt", "--against", "run")
    assert score["bytes"] == len(text.encode()) and score["perplexity"] == pytest.approx(math.exp(score["loss"]))
    assert score["bits_per_byte"] == pytest.approx(score["loss"] * score["tokens"] / math.log(2) / score["bytes"])
    assert score["against"]["bits_per_byte"] == pytest.approx(score["bits_per_byte"])

    cli("export", "run", tmp_path / "out")
    assert str(tmp_path / "out") in cli("export", "run", tmp_path / "out", ok=False).stderr
    assert not (tmp_path / "out" / "optimizer.safetensors").exists()
    generate = pipeline("text-generation", model=str(tmp_path / "out"), device="cpu")
    expected = generate("[b]The", max_new_tokens=12, do_sample=False)[0]["generated_text"]
    assert cli("sample", "run", "--prompt=[b]The", "--max-tokens=12", "--temperature=0").stdout == expected + "\n"


def test_data_plan_and_hardware(tmp_path):
    (tmp_path / "a.jsonl").write_text('"é"\n"two"\n')
    assert cli_json("data", tmp_path / "a.jsonl") == {"documents": 2, "bytes": 5, "preview": "é"}
    plan = cli_json("plan", "--budget=40m", "--device=zerogpu", "--data=sample", "--set=batch_size=64")
    assert (plan["preset"], plan["free_days"]) == ("tiny", 1)  # the sample is too little for more
    assert plan["passes"] == pytest.approx(4, abs=0.1)
    assert cli_json("hardware")["devices"][-1]["id"] == "cpu"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["train", "run", "--set=dpeth=2"], "depth"),
        (["train", "run", "--set=heads=3"], "heads"),
        (["train", "run"], "--data to sample"),
        (["train", "run", "--data=sample", "--device=xpu:7"], "xpu:7"),
        (["status", "absent", "--json"], "absent"),
        (["data", "nothing.txt"], "nothing.txt"),
    ],
    ids=str,
)
def test_a_mistake_gets_a_message_and_leaves_nothing(arguments, named, home):
    result = cli(*arguments, ok=False)
    assert named in result.stderr.splitlines()[-1] and not result.stdout and not list(home.glob("*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_pushes_first(hub, token, number):
    add_fineweb(hub, documents(400))
    trained(steps=10**6, until=0, hub="owner/run", data="HuggingFaceFW/fineweb-edu:sample-10BT")
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "nanogpt", "train", "run", "--steps-per-request=5000"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}) as process:
        while b"tokens/s" not in os.read(screen, 2**16):  # the progress bar
            pass
        seen = wait_until(lambda: metrics.last_row(RunFolder.named("run").metrics))["step"]
        process.send_signal(number)
        assert process.wait(PATIENCE) == 128 + number
    assert json.loads(hub.model("owner/run").files["run.json"])["step"] == latest().record.step == len(rows()) >= seen
