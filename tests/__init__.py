"""Importing this package points every library at a loopback Hub and away from the user's token and caches."""

import atexit
import os
import shutil
import tempfile

from tests.loopback.hub import Hub

_SAVED = "TEST_OUTER_"  # so that a pytest-xdist worker, which inherits our changes, can undo them
for _name in ("HF_ENDPOINT", "HF_HOME"):
    os.environ.setdefault(_SAVED + _name, os.environ.get(_name, ""))
for _name in [name for name in os.environ if name.startswith(("NANOGPT_", "SPACE", "HF_TOKEN", "HF_HUB_CACHE"))]:
    del os.environ[_name]

HUB = Hub()
_home = tempfile.mkdtemp(prefix="hf-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=_home,
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    GRADIO_ANALYTICS_ENABLED="False",
    OMP_NUM_THREADS="1",
    OMP_WAIT_POLICY="passive",  # a test with more threads must not spin on cores that other tests need
    TORCHINDUCTOR_VEC_ISA_OK="1",  # or each process that compiles starts a Python with torch for each instruction set
)


def outer_environment():
    """For downloading a real model."""
    outer = {name.removeprefix(_SAVED): value for name, value in os.environ.items() if name.startswith(_SAVED)}
    return {name: value for name, value in (os.environ | outer).items() if value}
