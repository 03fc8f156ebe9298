from contextlib import suppress

import psutil
import pytest

from nanogpt import UserError
from nanogpt.web import worker
from nanogpt.web.worker import KeptWorker
from tests.loopback import fork_server
from tests.web.jobs import die, never_end, refuse, say_pid, wait_for_child
from tests.web.patience import SECONDS, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed worker cleans nothing up
    monkeypatch.delenv(fork_server.ADDRESS, raising=False)  # these tests are about real children
    yield (kept := KeptWorker())
    for idle in kept._kept:
        idle.close()


def pid_of(kept):
    (pid,) = kept.stream(say_pid, SECONDS)
    return int(pid)


def test_a_process_that_a_job_started_ends_with_it(kept):
    replies = kept.stream(wait_for_child, SECONDS)
    child = psutil.Process(int(next(replies)))
    replies.close()

    def has_ended():
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_ended)


def test_one_process_serves_job_after_job_until_it_dies(kept):
    first = pid_of(kept)
    with pytest.raises(UserError, match="Not that"):
        list(kept.stream(refuse, SECONDS))
    assert pid_of(kept) == first
    with pytest.raises(UserError, match="died"):
        list(kept.stream(die, SECONDS))
    assert pid_of(kept) != first


def test_an_abandoned_job_holds_up_no_other_and_ends_when_it_is_closed(kept):
    abandoned = kept.stream(never_end, SECONDS)
    pid = int(next(abandoned))
    assert pid_of(kept) != pid
    abandoned.close()
    assert not psutil.pid_exists(pid)


def test_a_job_is_stopped_at_its_limit(kept):
    with pytest.raises(UserError, match="its limit"):
        list(kept.stream(never_end, 0.1))


def test_an_idle_process_exits_and_the_next_job_gets_another(kept, monkeypatch):
    monkeypatch.setattr(worker, "IDLE_SECONDS", 1)
    first = pid_of(kept)
    wait_until(lambda: psutil.Process(first).status() == psutil.STATUS_ZOMBIE)
    assert pid_of(kept) != first
