"""Writes a model's folder as a GGUF file, one tensor at a time."""

import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Literal, get_args

import gguf
import numpy as np

from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError
from nanogpt.export.gguf.architectures import Architecture, architecture_of
from nanogpt.export.gguf.ollama import can_hold, modelfile_path, modelfile_text
from nanogpt.export.gguf.prompting import prompting_of
from nanogpt.export.gguf.refusal import require
from nanogpt.export.gguf.vocabulary import Vocabulary
from nanogpt.export.gguf.weights import Weights
from nanogpt.export.verify import check_logits
from nanogpt.io.files import atomic_write
from nanogpt.model.spec import WEIGHTS

Quantization = Literal["q8_0", "f16", "f32"]
QUANTIZATIONS: tuple[Quantization, ...] = get_args(Quantization)

_FILE_TYPES = {
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "f32": gguf.LlamaFileType.ALL_F32,
}
_Q8_BLOCK = 32


def why_not_gguf(model: Path) -> str | None:
    """From the config and the tokenizer alone, so it is quick and imports no torch."""
    try:
        _read(model)
    except UserError as error:
        return str(error)
    return None


def export_gguf(
    model: Path, out: Path, name: str, *, quantize: Quantization = "f32", check: Callable[[Path], None] = check_logits
) -> Path:
    """Also writes `modelfile_of` the file that it returns.

    `check` is as in `export_folder`: the conversion assumes the architecture that `transformers` has.
    """
    if quantize not in QUANTIZATIONS:
        raise UserError(f"quantize must be one of {', '.join(QUANTIZATIONS)}, not {quantize!r}.")
    architecture, vocabulary = _read(model)
    prompting = prompting_of(Tokenizer.load(model), vocabulary)
    out = out / f"{name}.gguf" if out.is_dir() else out
    text = modelfile_text(out, prompting, architecture.context)
    modelfile = modelfile_path(out, text)
    if out.exists() or out == modelfile or not can_hold(modelfile, text):
        raise UserError(f"{out if out.exists() else modelfile} already exists, and was left alone. Name a new file.")
    check(model)
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        atomic_write(out) as partial,
        closing(gguf.GGUFWriter(partial, architecture.graph, use_temp_file=True)) as writer,
    ):
        writer.add_name(name)
        writer.add_file_type(_FILE_TYPES[quantize])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.add_settings(writer)
        vocabulary.add_to(writer, architecture.config["vocab_size"])
        prompting.add_to(writer)
        for tensor_name, tensor in architecture.tensors(Weights(model / WEIGHTS)):
            _add_tensor(writer, tensor_name, np.ascontiguousarray(tensor, np.float32), quantize)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        modelfile.write_bytes(text.encode())
    return out


def _read(model: Path) -> tuple[Architecture, Vocabulary]:
    architecture = architecture_of(json.loads((model / "config.json").read_bytes()))
    vocabulary = Vocabulary(json.loads((model / "tokenizer.json").read_bytes()))
    kinds = architecture.tokenizers or (vocabulary.kind,)
    require(vocabulary.kind in kinds, f"Ollama would run its {vocabulary.kind} tokenizer as a {kinds[0]} one")
    return architecture, vocabulary


def _add_tensor(writer: gguf.GGUFWriter, name: str, tensor: np.ndarray, quantize: Quantization) -> None:
    """llama.cpp needs vectors and the table of positions in f32. Rows that are not whole Q8_0 blocks are f16."""
    types = gguf.GGMLQuantizationType
    if quantize == "f32" or tensor.ndim == 1 or name == "position_embd.weight":
        kind = types.F32
    elif max(tensor.max(), -tensor.min()) > np.finfo(np.float16).max:
        raise UserError(f"The tensor {name} has values too large for {quantize}. Export it as f32.")
    else:
        kind = types.Q8_0 if quantize == "q8_0" and tensor.shape[1] % _Q8_BLOCK == 0 else types.F16
    writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
