import multiprocessing
import threading
from pathlib import Path

import pytest

from nanogpt.store.run import LOG_BYTES, RunFolder
from tests.runs import PATIENCE


def test_the_log_is_bounded_and_its_tail_spans_a_rotation(tmp_path):
    run = RunFolder(tmp_path)
    for number in range(1000):
        run.log(f"{'100%s ' * 15}{number}")
    numbers = [int(line.split()[-1]) for line in run.log_tail(LOG_BYTES // 2).splitlines()]
    assert numbers == list(range(1000 - len(numbers), 1000))
    assert len(numbers) > 250
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= LOG_BYTES


def test_a_worker_forked_while_a_thread_logs_can_log(tmp_path):
    run, done = RunFolder(tmp_path), threading.Event()

    def keep_logging():
        while not done.is_set():
            run.log("parent")

    workers = [multiprocessing.get_context("fork").Process(target=run.log, args=["worker"]) for _ in range(10)]
    thread = threading.Thread(target=keep_logging)
    thread.start()
    try:
        for worker in workers:
            worker.start()
            worker.join(PATIENCE)
            assert worker.exitcode == 0
    finally:
        done.set()
        thread.join()
        for worker in filter(lambda worker: worker.is_alive(), workers):
            worker.kill()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_logging_to_a_full_disk_is_silent(tmp_path, capsys):
    (tmp_path / "log.txt").symlink_to("/dev/full")
    RunFolder(tmp_path).log("lost")
    assert capsys.readouterr().err == ""
