"""GGUF for stock llama.cpp, and a Modelfile for Ollama. What they would not compute as we do is refused."""

import json
from contextlib import closing
from pathlib import Path
from typing import Literal, get_args

import gguf
import numpy as np

from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError
from nanogpt.export.folder import check_logits
from nanogpt.export.gguf.architectures import GPT2, Architecture, Gemma3, Llama, Qwen2, Qwen3, require
from nanogpt.export.gguf.nanochat import NanoChat
from nanogpt.export.gguf.ollama import hub_files, modelfile_of, modelfile_path, modelfile_text, ollama_commands
from nanogpt.export.gguf.tokenizer import Prompting, Vocabulary
from nanogpt.io.files import atomic_write
from nanogpt.model.spec import WEIGHTS

__all__ = [
    "QUANTIZATIONS",
    "Quantization",
    "export_gguf",
    "modelfile_of",
    "ollama_commands",
    "ollama_files",
    "why_not_gguf",
]

Quantization = Literal["q8_0", "f16", "f32"]
QUANTIZATIONS: tuple[Quantization, ...] = get_args(Quantization)

_FAMILIES = {"nanochat": NanoChat, "gpt2": GPT2, "llama": Llama, "qwen2": Qwen2, "qwen3": Qwen3, "gemma3_text": Gemma3}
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


def export_gguf(model: Path, out: Path, name: str, *, quantize: Quantization = "f32") -> Path:
    """Also writes `modelfile_of` the file that it returns."""
    if quantize not in QUANTIZATIONS:
        raise UserError(f"quantize must be one of {', '.join(QUANTIZATIONS)}, not {quantize!r}.")
    architecture, vocabulary = _read(model)
    prompting = Prompting(Tokenizer.load(model), vocabulary)
    out = out / f"{name}.gguf" if out.is_dir() else out
    text = modelfile_text(out, prompting, architecture.context)
    if out.exists():
        raise UserError(f"{out} already exists, and was left alone. Name a new file.")
    modelfile = modelfile_path(out, text)
    check_logits(model)  # the conversion assumes the architecture that `transformers` has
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
        for tensor_name, tensor in architecture.tensors(model / WEIGHTS):
            _add_tensor(writer, tensor_name, np.ascontiguousarray(tensor, np.float32), quantize)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        modelfile.write_bytes(text.encode())
    return out


def ollama_files(model: Path) -> dict[str, str]:
    """What takes the place of a Modelfile in a repo on the Hub, by file name."""
    architecture, vocabulary = _read(model)
    return hub_files(Prompting(Tokenizer.load(model), vocabulary), architecture.context)


def _read(model: Path) -> tuple[Architecture, Vocabulary]:
    config = json.loads((model / "config.json").read_bytes())
    family = config["model_type"]
    if family == "nanogpt_ngram":
        raise UserError(
            "A model with n-gram memory cannot be written as GGUF, so it does not run in llama.cpp or Ollama. "
            "Its folder loads in transformers."
        )
    require(family in _FAMILIES, f"it is a {family} model, and the types covered are {', '.join(_FAMILIES)}")
    architecture = _FAMILIES[family](config)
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
