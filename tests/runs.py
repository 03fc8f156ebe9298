"""Small runs and texts for the tests."""

import functools
import io
import json
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from nanogpt.backends.events import Controls, Ended, Notice, TrainRequest
from nanogpt.backends.local import Backend
from nanogpt.runner.training import train as training
from nanogpt.store import checkpoint
from nanogpt.store.run import RunFolder

ROOT = Path(__file__).parents[1]
PATIENCE = 600  # seconds, for anything that must happen. Only a hang meets this limit, however busy the machine is.
MICRO = {"depth": 1, "width": 32, "heads": 2, "context": 32, "batch_size": 4, "vocab_size": 512, "device": "cpu"}
MICRO |= {"dtype": "fp32", "eval_batches": 2}


def flags(**settings):
    return [f"--set={key}={value}" for key, value in (MICRO | settings).items()]


def train(name="run", *, per_request=None, until=None, more=None, keep=None, backend=None, uploads=(), **given):
    """Trains in this process, by default a micro model on the sample. Returns the ending and the notices."""
    run = RunFolder.named(name)
    if not checkpoint.folders(run) and "init_from" not in given and given.pop("is_new", True):
        given = MICRO | {"data": "sample", "compile": False} | given
    order = TrainRequest(run, given, until_step=until, more=more, keep=keep, uploads=uploads)
    events = [e for e in training(order, backend or Backend(), Controls(per_request)) if isinstance(e, Notice | Ended)]
    return events[-1], " ".join(event.message for event in events if isinstance(event, Notice))


def trained(name="run", **options):
    ending, _ = train(name, **options)
    assert ending.state in ("finished", "paused"), ending.message + RunFolder.named(name).log_tail(3000)
    return latest(name)


def latest(name="run"):
    return checkpoint.latest(RunFolder.named(name), verified=True)


def weights(name="run"):
    return latest(name).digests["model.safetensors"]


def rows(name="run"):
    return [json.loads(line) for line in RunFolder.named(name).metrics.read_text().splitlines()]


def cli(*arguments, ok=True, launcher=(), **options):
    command = [sys.executable, *launcher, "-m", "nanogpt", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert (result.returncode == 0) == ok, result.stderr
    assert "Traceback" not in result.stderr or (launcher and not ok), result.stderr
    return result


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


@functools.cache
def sample_text():
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def documents(count, words=40, seed=0):
    """Each starts with its own number."""
    generator, vocabulary = random.Random(seed), sample_text().split()
    starts = (generator.randrange(len(vocabulary) - 2 * words) for _ in range(count))
    return [
        f"#{n} " + " ".join(vocabulary[at : at + generator.randint(words // 2, words)]) for n, at in enumerate(starts)
    ]


def parquet(texts, group=20, column="text"):
    file = io.BytesIO()
    pq.write_table(
        pa.table({column: texts, "id": [str(n) for n in range(len(texts))]}),
        file,
        row_group_size=group,
        write_statistics=False,
    )
    return file.getvalue()


def add_fineweb(hub, texts, shards=2, group=20):
    card = "---\nlicense: odc-by\nconfigs:\n- config_name: sample-10BT\n  data_files: sample/10BT/*\n---\n"
    files = {f"sample/10BT/{n:03}_00000.parquet": parquet(texts[n::shards], group) for n in range(shards)}
    return hub.add("HuggingFaceFW/fineweb-edu", files | {"README.md": card.encode()}, "dataset")
