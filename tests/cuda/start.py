"""One Start of two chunks, each in a fresh worker of the real `spaces`: python start.py FOLDER SETTINGS [CALL]...

Each CALL is a function of the driver for the parent to call, which the product must never do.
If FOLDER holds questions.csv, a second Start replies to them.
"""

import ctypes
import json
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import spaces

import nanogpt.backends.zerogpu.unpatch  # noqa: F401  # first, as in app.py
from nanogpt.backends.events import Controls, Predict, TrainRequest
from nanogpt.backends.zerogpu.backend import backend_for, run_in_worker
from nanogpt.model import probes
from nanogpt.runner.training import train
from nanogpt.store.run import RunFolder
from nanogpt.train import replies
from nanogpt.train.trainer import Trainer
from nanogpt.web import page  # noqa: F401  # the rest of the app must not call the driver as it is imported

STEPS = 3  # in a chunk
folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
if settings.get("init_from", "").endswith(("1.7B", "4B", "8B")):  # a sparse file of zeros, standing for a chat model
    probes.check_causal = probes.check_packing = probes.last_token_probability = lambda *_: 1


@spaces.GPU(duration=1000)  # a busy machine must not be taken for a compile that hangs
def train_chunk(request):
    from probe import Probe  # not in the parent, where it would import the compiler ahead of the product

    probe, began = Probe(Trainer, replies), time.process_time()
    report = run_in_worker(replace(request, seconds=1000))
    findings = probe.findings() | {"seconds": report.seconds, "cpu_seconds": time.process_time() - began}
    findings["disk_bytes"] = 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    with (folder / "workers.jsonl").open("a") as file:
        print(json.dumps(findings), file=file)
    return report


def start():
    order = TrainRequest(RunFolder(folder / "run"), settings, until_step=2 * STEPS, cap=10**4)
    *_, ending = train(order, backend_for(train_chunk), Controls(STEPS))
    print(ending.message)
    if (questions := folder / "questions.csv").exists():
        order = TrainRequest(order.run, errand=Predict(questions, folder / "replies.csv"), cap=10**4)
        *_, ending = train(order, backend_for(train_chunk), Controls())
        print(ending.message)


for name in sys.argv[3:]:
    getattr(ctypes.CDLL("libcuda.so.1"), name)(0)
with ThreadPoolExecutor(1) as pool:  # as Gradio runs a handler
    pool.submit(start).result()
