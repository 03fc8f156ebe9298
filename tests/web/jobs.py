"""Jobs for a worker process, which imports them by name."""

import os
import signal
import subprocess

from nanogpt import UserError


def say_pid(on_text):
    on_text(str(os.getpid()))


def refuse(on_text):
    raise UserError("Not that.")


def die(on_text):
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for_child(on_text):
    with subprocess.Popen(["sleep", "600"]) as child:
        on_text(str(child.pid))


def never_end(on_text):
    say_pid(on_text)
    signal.pause()
