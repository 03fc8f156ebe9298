"""Real llama.cpp and Ollama, each on a free loopback port."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from nanogpt.export.gguf import modelfile_of, ollama_commands
from tests.conftest import skip_outside_ci
from tests.runs import PATIENCE, free_port, wait_until


def program(name):
    return shutil.which(name) or skip_outside_ci(f"{name} is not on PATH")


@contextmanager
def serving(command, port, health, **options):
    """Gives a function that posts JSON."""
    with (
        subprocess.Popen(command, start_new_session=True, **options) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE) as http,
    ):

        def is_ready():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return http.get(health).is_success

        def ask(route, **body):
            response = http.post(route, json=body)
            assert response.is_success, response.text
            return response.json()

        try:
            wait_until(is_ready)
            yield ask
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # Ollama runs each model in a child


def llama_server(file):
    """On a busy machine llama-completion can exit before it has printed all its text, so the server is asked."""
    port = free_port()
    address = ["--host", "127.0.0.1", "--port", str(port), "--offline"]
    exact = ["-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "512", "-np", "1"]
    return serving([program("llama-server"), "-m", file, *address, *exact], port, "/health")


@contextmanager
def ollama_server(home):
    """Gives a function that imports a GGUF file by the line that users are shown, and returns a way to ask it."""
    port, path = free_port(), str(Path(program("ollama")).parent)
    environment = {"PATH": path, "HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    environment |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    with serving(["ollama", "serve"], port, "/", env=environment) as ask:

        def create(file):
            create_line, run_line = ollama_commands(f"My {port} run", modelfile_of(file)).splitlines()
            subprocess.run(create_line, shell=True, env=environment, check=True)
            options = {"temperature": 0, "num_predict": 30, "num_thread": 1, "num_ctx": 512}
            asked = {"model": run_line.split()[-1], "stream": False, "options": options}
            return lambda route, **body: ask(route, **asked | body)

        yield create
