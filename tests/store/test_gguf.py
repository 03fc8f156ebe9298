import json
import shutil
import subprocess

import pytest

from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError
from nanogpt.model.folder import load_model
from nanogpt.model.sampling import Sampling
from nanogpt.store.gguf import export_gguf
from nanogpt.train.evaluation import continuation
from tests.conftest import skip_outside_ci
from tests.runs import documents, trained

PROMPT = "The value of the café's 12 objects is"


def llama(tool, *arguments):
    if not shutil.which(f"llama-{tool}"):
        skip_outside_ci("llama.cpp is not on PATH")
    command = [f"llama-{tool}", "-p", PROMPT, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode()


@pytest.mark.slow
@pytest.mark.parametrize(
    "given", [{"kv_heads": 1}, {"tokenizer": "bytes"}, {"preset": "classic", "lr": 3e-3, "warmup_steps": 5}], ids=str
)
def test_llama_cpp_gives_the_same_tokens_and_the_same_greedy_text(tmp_path, given):
    (tmp_path / "a.txt").write_text(" ".join(documents(60) * 9))
    folder = trained(data=str(tmp_path / "a.txt"), steps=150, depth=2, width=64, context=96, **given).folder
    file, tokenizer = export_gguf(folder, tmp_path / "a.gguf", "run"), Tokenizer.load(folder)
    assert json.loads(llama("tokenize", "-m", file, "--ids", "--log-disable")) == tokenizer.prompt(PROMPT)
    ours = "".join(continuation(load_model(folder), tokenizer, PROMPT, Sampling(30, temperature=0), 96, "fp32"))
    exact = "--temp", 0, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-no-cnv"
    assert (
        len(ours.strip()) > 10
        and llama("completion", "-m", file, "-n", 30, *exact).rstrip() == (PROMPT + ours).rstrip()
    )


def test_other_architectures_and_existing_files_are_refused(tmp_path):
    folder = shutil.copytree(trained(steps=1).folder, tmp_path / "model")
    (tmp_path / "a.gguf").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        export_gguf(folder, tmp_path / "a.gguf", "run")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UserError, match="convert_hf_to_gguf"):
        export_gguf(folder, tmp_path / "b.gguf", "run")
