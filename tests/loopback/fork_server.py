"""Starts Python processes with the libraries already imported, which saves each of them about ten seconds.

A server imports the libraries once, and forks for each process. It imports nothing of nanogpt, nor `spaces` or
`gradio`, which read their settings as they load. A fork has its own id, files, environment, signals and exit code.

This file is also the server's script, and is imported inside a launched app, so it imports nothing of `tests`.
"""

import fcntl
import functools
import gc
import importlib
import inspect
import os
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import reduction
from multiprocessing.connection import Client, Connection
from pathlib import Path
from unittest.mock import patch

LIBRARIES = """
    torch torch._dynamo torch._inductor.compile_fx safetensors.torch tokenizers pyarrow.parquet pandas datasets peft
    transformers.models.gpt2.modeling_gpt2 transformers.models.llama.modeling_llama
    transformers.models.nanochat.modeling_nanochat huggingface_hub.hf_api fastapi httpx typer uvicorn PIL.Image gguf
""".split()  # noqa: SIM905
ADDRESS = "TEST_FORK_SERVER"
FRESH = {ADDRESS: ""}  # in a process's environment, makes it import everything itself
_OURS = re.compile(r"(-P )?-m nanogpt|\S*/launch\.py ")
_READ_ON_IMPORT = re.compile(
    r"LD_|OMP_|MKL_|LC_|LANG|CXX|HF_(?!TOKEN|XET_CLIENT)|TORCH(?!INDUCTOR_CACHE_DIR)|PYTHON(?!PATH|UNBUFFERED)"
)
_PIPES = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")  # as `subprocess` names them


@contextmanager
def serving():
    """From here on `subprocess` forks what it can. The server starts when it is first needed."""
    with ExitStack() as stack:
        if sys.platform == "linux":
            address = os.environ[ADDRESS] = stack.enter_context(tempfile.TemporaryDirectory()) + "/socket"
            listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            command, env = [sys.executable, "-P", __file__, str(listener.fileno())], dict(os.environ)
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

            @functools.cache
            def start():
                server = Popen(command, env=env, pass_fds=[listener.fileno()], **streams)
                listener.close()  # so that a server that has died refuses its callers, and none waits for it
                stack.callback(server.communicate, b"end")

            stack.enter_context(patch.object(Popen, "start_server", staticmethod(start)))
            stack.enter_context(patch.object(subprocess, "Popen", Popen))
        yield


class Popen(subprocess.Popen):
    """Forks `python -m nanogpt...` and launch.py. Any other command starts as usual."""

    start_server = staticmethod(lambda: None)  # in a launched app, it runs already
    _server = None

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        command = [str(part) for part in given["args"]] if isinstance(given["args"], list) else []
        env = dict(os.environ if given["env"] is None else given["env"])
        if not (env.get(ADDRESS) and command[:1] == [sys.executable] and _OURS.match(" ".join(command[1:]))):
            return super()._execute_child(*arguments)
        self.start_server()
        server = Client(env[ADDRESS])
        streams = given["p2cread"], given["c2pwrite"], given["errwrite"]
        files = {number: number if file == -1 else file for number, file in enumerate(streams)}
        files |= {number: number for number in given["pass_fds"]}
        group = "session" if given["start_new_session"] else given["process_group"] == 0
        server.send((command[1:], env, str(Path(given["cwd"] or ".").absolute()), group, list(files)))
        with socket.socket(fileno=os.dup(server.fileno())) as same:
            reduction.sendfds(same, list(files.values()))
        if (pid := server.recv()) is None:
            server.close()
            return super()._execute_child(*arguments)
        self.pid, self._server, self._child_created = pid, server, True
        return self._close_pipe_fds(*map(given.get, _PIPES))

    def _try_wait(self, flags):
        if self._server is None:
            return super()._try_wait(flags)
        if not self._server.poll(0 if flags & os.WNOHANG else None):
            return 0, 0
        with self._server:
            return self.pid, self._server.recv()

    def _internal_poll(self, **options):
        if self._server is None:
            return super()._internal_poll(**options)
        with suppress(subprocess.TimeoutExpired):
            self._wait(0)
        return self.returncode


def _serve(listener):
    """Returns only in a fork, with its command. The server ends, and ends its forks, at any input or the end of it."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    before, forks = dict(os.environ), {}
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()  # a collection would copy every page in each fork
    gc.enable()
    while sys.stdin not in (ready := select.select([listener, sys.stdin], [], [], 0.02 if forks else None)[0]):
        while forks and (ended := os.waitpid(-1, os.WNOHANG))[0]:  # not every build of Python has `pidfd_open`
            with forks.pop(ended[0]) as caller, suppress(OSError):
                caller.send(ended[1])
        if listener not in ready:
            continue
        with listener.accept()[0] as connection, suppress(EOFError, OSError):  # a caller may be killed
            caller = Connection(os.dup(connection.fileno()))
            command, env, folder, group, numbers = caller.recv()
            files = dict(zip(numbers, reduction.recvfds(connection, len(numbers)), strict=True))
            pid = os.fork() if _would_import_the_same(env, before) else None
            if pid == 0:
                break
            for file in files.values():
                os.close(file)
            if pid:
                forks[pid] = caller
            else:
                caller.send(None)
    else:
        for pid in forks:
            with suppress(ProcessLookupError):
                (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, signal.SIGKILL)
        os._exit(0)

    if group:
        os.setsid() if group == "session" else os.setpgid(0, 0)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    caller.send(os.getpid())
    for each in (listener, caller, *forks.values()):
        each.close()
    _take_files(files)
    os.chdir(folder)
    old_path = {os.path.abspath(entry) for entry in _python_path(before)}  # noqa: PTH100
    sys.path[:] = [*_python_path(env), *(entry for entry in sys.path if entry not in old_path)]
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    return command


def _would_import_the_same(env, before):
    changed = {name for name, _ in env.items() ^ before.items()}
    hidden = any(Path(entry, name.split(".")[0]).exists() for entry in _python_path(env) for name in LIBRARIES)
    return not hidden and not any(map(_READ_ON_IMPORT.match, changed))


def _python_path(env):
    return [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _take_files(files):
    """Gives each the number that it has in the caller."""
    aside = {number: fcntl.fcntl(file, fcntl.F_DUPFD, max(files) + 1) for number, file in files.items()}
    for file in files.values():
        os.close(file)
    for number, file in aside.items():
        os.dup2(file, number)
        os.close(file)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)


def _run(command):
    if os.environ.get("PYTHONUNBUFFERED"):
        sys.stdout.reconfigure(line_buffering=True)
    if is_safe := command[0] == "-P":
        del command[0]
    first, *rest = command
    if not is_safe:
        sys.path.insert(0, str(Path.cwd() if first == "-m" else Path(first).parent))
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _run(_serve(socket.socket(fileno=int(sys.argv[1]))))
