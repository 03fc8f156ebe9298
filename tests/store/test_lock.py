import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nanogpt.store import lock
from nanogpt.store.run import RunFolder

FORKS_A_WORKER = """
import os, sys
from nanogpt.store import lock
with lock.hold(lock.RunFolder.named("run"), "the parent"):
    if os.fork() == 0:
        print(os.getpid(), flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def test_a_worker_that_outlives_its_parent_does_not_keep_the_run_locked():
    run, pipes = RunFolder.named("run"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKS_A_WORKER], **pipes) as parent:
        worker = int(parent.stdout.readline())
        assert lock.holder(run).who == "the parent"
        parent.kill()
        parent.wait()
        os.kill(worker, 0)  # raises if it has ended
        assert lock.holder(run) is None


def test_watchers_are_not_mistaken_for_a_start():
    run, done = RunFolder.named("run"), threading.Event()
    with lock.hold(run, "me"):
        pass
    with ThreadPoolExecutor(2) as pool:
        assert not any(pool.map(lock.holder, [run] * 200))

        def watch():
            while not done.wait(0.0001):
                lock.holder(run)

        pool.submit(watch)
        try:
            for _ in range(100):
                with lock.hold(run, "me"):  # raises Busy if it meets the watcher's test of the lock
                    pass
        finally:
            done.set()


def test_a_start_can_end_in_another_thread():
    run = RunFolder.named("run")
    held = lock.hold(run, "a tab")
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(held.__enter__).result()
    with pytest.raises(lock.Busy, match="a tab"), lock.hold(run, "another tab"):
        pass
    held.__exit__(None, None, None)
    assert lock.holder(run) is None


def test_asking_who_holds_a_missing_run_creates_nothing():
    run = RunFolder.named("run")
    assert (lock.holder(run), run.folder.exists()) == (None, False)
