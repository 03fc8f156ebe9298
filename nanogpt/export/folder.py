"""Exports a model as a `transformers` folder that gives the same logits."""

import gc
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanogpt.errors import UserError
from nanogpt.io.files import atomic_write
from nanogpt.model.adapter import read_adapter
from nanogpt.store.checkpoint import DESCRIPTION_FILES, MODEL_FILES, scratch
from nanogpt.store.run import RunFolder

TOLERANCE = 1e-3  # absolute and relative; rounding in fp32 stays far below it
MAX_TOKENS = 1024
# A large model is merged in 16 bits, which rounds its logits by about a hundredth of their spread.
LARGE_TOLERANCE, LARGE_MAX_TOKENS = 0.1, 32


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears at `path` only if that succeeds."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists, and was left alone. Name a new or empty folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as partial:
        partial.mkdir()
        yield partial


@contextmanager
def merged(model: Path) -> Iterator[Path]:
    """A stock model's folder: `model` itself, or a temporary one with its adapter merged into the base, and checked."""
    if read_adapter(model) is None:
        yield model
        return
    with scratch(RunFolder(model.parent), "snapshot") as folder:  # a Start removes it only if this process dies
        _merge(model, folder)
        yield folder


def _merge(adapter: Path, out: Path) -> None:
    from nanogpt.model.folder import load_merged, read_config

    model = load_merged(adapter)
    model.save_pretrained(out, max_shard_size="10000GB")
    dtype = str(model.get_input_embeddings().weight.dtype).removeprefix("torch.")
    del model
    gc.collect()  # one model in memory at a time
    for name in DESCRIPTION_FILES:
        shutil.copyfile(adapter / name, out / name)
    (out / "config.json").write_text(json.dumps(read_config(adapter) | {"dtype": dtype}, indent=2))
    shutil.copymode(out / "config.json", out / "model.safetensors")  # safetensors writes for its owner alone
    check_logits(out, original=adapter)


def export_folder(model: Path, out: Path) -> Path:
    if read_adapter(model) is not None:
        with new_folder(out) as folder:
            _merge(model, folder)
        return out
    from nanogpt.model.folder import read_config, spec_for_config

    check_logits(model)
    with new_folder(out) as folder:
        for name in MODEL_FILES:
            shutil.copyfile(model / name, folder / name)  # not linked: an edit must not reach the run
        spec_for_config(read_config(model)).write_code(folder)
    return out


def check_logits(folder: Path, original: Path | None = None) -> None:
    """Refuse a model whose logits in `transformers` are not ours, as once its code is changed. On the CPU, in fp32.

    Given the `original` adapter that was merged into `folder`, nanogpt runs that instead.
    """
    import torch

    from nanogpt.model import hf
    from nanogpt.model.folder import load_model

    try:
        reference = hf.load(folder, "it")
    except UserError as error:
        raise _refusal(f"transformers cannot load it ({str(error).splitlines()[0]})") from None
    config, is_large = reference.config.get_text_config(), hf.is_large(folder)
    length = min(getattr(config, "max_position_embeddings", MAX_TOKENS), LARGE_MAX_TOKENS if is_large else MAX_TOKENS)
    tokens = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    prompts = [tokens[:, :end] for end in (1, 4, 16, length)]
    with torch.no_grad():
        expected = torch.cat([reference(prompt, logits_to_keep=1).logits[:, -1] for prompt in prompts])
        del reference
        gc.collect()  # one model in memory at a time
        model = load_model(original or folder).eval()
        actual = torch.cat([model.next_logits(prompt)[0] for prompt in prompts])
        del model
        gc.collect()
    if is_large:
        is_same = bool((actual - expected).std() <= LARGE_TOLERANCE * expected.std())
    else:
        is_same = torch.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)
    if not is_same:
        raise _refusal(
            f"its logits in transformers differ from nanogpt's by up to {(actual - expected).abs().max():.2g}"
        )


def _refusal(reason: str) -> UserError:
    return UserError(
        f"This model was not exported: {reason}. The run is untouched, and nanogpt can still sample from it. "
        "If you changed the model's code, only a model that equals its transformers class can be exported."
    )
