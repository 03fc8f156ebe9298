"""A worker may be forked while a thread talks to the Hub."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub

from nanogpt.io.hub_client import hub
from tests.runs import PATIENCE


def test_a_fork_does_not_wait_for_the_hub_clients_connection_pool():
    hub()
    worker = multiprocessing.get_context("fork").Process(daemon=True)
    lock = huggingface_hub.get_session()._transport._pool._optional_thread_lock  # every request takes it
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(lock.__enter__).result()
        worker.start()
        other_thread.submit(lock.__exit__).result()
    worker.join(PATIENCE)
    exit_code = worker.exitcode
    worker.kill()
    assert exit_code == 0


def test_the_parent_can_still_close_the_hub_client():
    hub()
    client = huggingface_hub.get_session()
    huggingface_hub.close_session()
    assert client.is_closed
