"""app.py in a process of its own, behind a proxy that adds the visitor's token as the platform's does."""

import base64
import hashlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
from gradio_client import Client
from itsdangerous import TimestampSigner

from tests.loopback.scheduler import visitor_token
from tests.loopback.server import Reply, Server
from tests.runs import PATIENCE, ROOT, free_port, wait_until
from tests.web.patience import WAITS

_OAUTH_SECRET = "loopback"
HOSTED = {
    "SPACE_ID": "owner/space",
    "SPACE_AUTHOR_NAME": "owner",
    "SYSTEM": "spaces",
    "OAUTH_CLIENT_ID": "loopback",
    "OAUTH_CLIENT_SECRET": _OAUTH_SECRET,
    "OAUTH_SCOPES": "openid profile",
    "OPENID_PROVIDER_URL": os.environ["HF_ENDPOINT"],
}


def session_cookie(user):
    """What Gradio's sign-in leaves in a browser."""
    profile = {"name": user, "preferred_username": user, "profile": "", "picture": ""}
    session = {
        "oauth_info": {"access_token": "none", "scope": "", "expires_at": time.time() + 3600, "userinfo": profile}
    }
    signer = TimestampSigner(hashlib.sha256(f"{_OAUTH_SECRET}-v4".encode()).hexdigest())
    return signer.sign(base64.b64encode(json.dumps(session).encode())).decode()


class Space(Server):
    def __init__(
        self, log, scheduler=None, token_life=PATIENCE, constants=None, app=ROOT / "app.py", python=None, **env
    ):
        super().__init__()
        self.log, self.scheduler, self.token_life = log, scheduler, token_life
        self.command = [python or sys.executable, str(Path(__file__).with_name("launch.py")), str(app)]
        self.env = env | {"TEST_CONSTANTS": json.dumps(WAITS | (constants or {}))}
        self.env |= {"GRADIO_TEMP_DIR": str(log.parent / "gradio")}
        if scheduler:
            self.env |= {"SPACES_ZERO_GPU": "true", "SPACES_ZERO_DEVICE_API_URL": scheduler.url}
            self.env |= {
                "TEST_DURATION_FACTOR": str(scheduler.factor),
                "ZEROGPU_OFFLOAD_DIR": str(log.parent / "packs"),
            }
            self.env |= {"ZEROGPU_PROC_SELF_CGROUP_PATH": str(log.parent / "cgroup")}
            (log.parent / "cgroup").write_text("0::/loopback\n")
        self.groups, self._streams = [], set()
        self.launch()

    def launch(self):
        self.port = free_port()
        with self.log.open("a") as log:
            env = os.environ | self.env | {"GRADIO_SERVER_PORT": str(self.port), "PYTHONUNBUFFERED": "1"}
            self.process = subprocess.Popen(
                self.command, env=env, cwd=self.log.parent, stdout=log, stderr=log, start_new_session=True
            )
        self.groups.append(self.process.pid)
        wait_until(lambda: self.process.poll() is not None or f":{self.port}" in self.log.read_text())
        assert self.process.poll() is None, self.log.read_text()
        wait_until(lambda: httpx.get(f"{self.url}/config", timeout=PATIENCE).status_code == 200)

    def answer(self, call):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        headers = call.headers | ({"x-ip-token": visitor_token(self.token_life)} if self.scheduler else {})
        try:
            connection.request(call.method, call.target, call.body, headers)
            stream, response = connection.sock, connection.getresponse()
        except (OSError, http.client.HTTPException):
            return Reply(status=502)

        def body():
            with suppress(OSError, http.client.HTTPException):
                self._streams.add(stream)
                try:
                    yield from iter(response.read1, b"")
                finally:
                    self._streams.discard(stream)
                    connection.close()

        headers = {key: value for key, value in response.getheaders() if key.lower() != "transfer-encoding"}
        return Reply(body(), response.status, headers)

    def drop_connections(self):
        """As a network that goes away does. A browser that is only told to be offline keeps its open streams."""
        for stream in list(self._streams):
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)

    def client(self, token=None):
        return Client(self.url, token=False, oauth_token=token, verbose=False, analytics_enabled=False)

    def status(self):
        return httpx.post(f"{self.url}/gradio_api/run/status", json={"data": []}, timeout=PATIENCE).json()["data"][0]

    def kill(self, with_workers=False):
        """By default the parent alone: its worker lives on, as on the platform."""
        self.process.kill()
        for group in self.groups if with_workers else ():
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        self.process.wait()

    def close(self):
        self.kill(with_workers=True)
        super().close()
