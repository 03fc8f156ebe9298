"""Jobs for a worker process, which imports them by name."""

import os
import signal
import subprocess

from nanogpt import UserError


def say_pid(send):
    send(str(os.getpid()))


def refuse(send):
    raise UserError("Not that.")


def die(send):
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for_child(send):
    with subprocess.Popen(["sleep", "600"]) as child:
        send(str(child.pid))


def never_end(send):
    say_pid(send)
    signal.pause()
