"""Runs an unmodified app.py under the real `spaces`, supplying the little that a CPU build of torch lacks."""

import ast
import importlib
import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import fork_server
import torch
from simulated_clock import SimulatedClock

app = Path(sys.argv[1])
sys.path[0] = str(app.parent)
subprocess.Popen = fork_server.Popen  # for the page's workers
if sys.version_info < (3, 12):  # Gradio splits its own source with this as it loads, one character at a time
    ast._splitlines_no_ff = lambda source: io.StringIO(source, newline="").readlines()

if os.environ.get("SPACES_ZERO_GPU"):
    cuda = torch.version.cuda
    torch.version.cuda = cuda or "13.0"
    if not hasattr(torch._C, "_cuda_init"):
        torch._C._cuda_init = lambda: None
        torch.cuda._is_in_bad_fork = bool  # False, and can be pickled
    import spaces.zero

    torch.version.cuda = cuda
    spaces.zero.torch.init = spaces.zero.torch.move = lambda *args, **kwargs: None
    spaces.zero.config.get_config()["duration_factor"] = float(os.environ["TEST_DURATION_FACTOR"])

# The order of imports matters under `spaces`, so the app's own come before those of the changes below.
imports = [line for line in ast.parse(app.read_text()).body if isinstance(line, ast.Import | ast.ImportFrom)]
exec(compile(ast.Module(imports, []), app, "exec"), {})

for name, value in json.loads(os.environ.get("TEST_CONSTANTS", "{}")).items():  # to scale waits down
    module, _, constant = name.rpartition(".")
    assert hasattr(importlib.import_module(module), constant)
    setattr(sys.modules[module], constant, value)

if clock_file := os.environ.get("TEST_CLOCK"):
    SimulatedClock(clock_file).install(setattr)

runpy.run_path(sys.argv[1], run_name="__main__")
