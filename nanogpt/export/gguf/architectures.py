"""For each family of models: which of llama.cpp's graphs computes it, with what settings and tensors."""

import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from safetensors import safe_open

from nanogpt.errors import UserError
from nanogpt.model.spec import Config

Tensors = Iterator[tuple[str, np.ndarray]]  # under their GGUF names

GEMMA_PERIOD = 6  # every sixth layer has full attention, and the others a sliding window
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh")


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UserError(
            f"This model cannot be written exactly as GGUF: {reason}. "
            "Export a folder instead, which llama.cpp's convert_hf_to_gguf.py may be able to convert."
        )


def read_tensor(weights: Path, name: str) -> np.ndarray:
    """One at a time, so that a large model is never in memory whole. In fp32, through torch: NumPy has no bf16."""
    with safe_open(weights, "pt") as file:
        return file.get_tensor(name).float().numpy()


class Architecture:
    """The decoder that most families share. A config that the graph would not compute exactly is refused."""

    graph: str
    # The kinds of tokenizer that it may have, if not all. For some graphs Ollama ignores the kind named in the file.
    tokenizers: tuple[str, ...] = ()
    activations: tuple[str, ...] = ("silu",)
    rope_types: tuple[str, ...] = ("default",)

    def __init__(self, config: Config) -> None:
        self.config, self.blocks, self.context = config, config["num_hidden_layers"], config["max_position_embeddings"]
        self.head_width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self.eps = config["rms_norm_eps"]
        self.rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
        activation = config.get("hidden_activation") or config["hidden_act"]
        require(activation in self.activations, f"its activation is {activation}")
        require(not config.get("attention_bias") and not config.get("mlp_bias"), "its layers have biases")
        require(not config.get("use_sliding_window"), "it has a sliding window")
        require(self.rope["rope_type"] in self.rope_types, f"its rope scaling is {self.rope['rope_type']}")

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_block_count(self.blocks)
        writer.add_context_length(self.context)
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_key_length(self.head_width)
        writer.add_value_length(self.head_width)
        writer.add_layer_norm_rms_eps(self.eps)
        writer.add_rope_freq_base(self.rope["rope_theta"])
        writer.add_rope_dimension_count(self.head_width)

    def tensors(self, weights: Path) -> Tensors:
        graph = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.graph)
        names = gguf.get_tensor_name_map(graph, self.blocks)
        with safe_open(weights, "pt") as file:
            our_names = file.keys()
        for ours in our_names:
            name = names.get_name(ours, try_suffixes=(".weight", ".bias"))
            require(name, f"llama.cpp has no place for its tensor {ours}")
            yield str(name), self.converted(str(name), read_tensor(weights, ours))

    def converted(self, name: str, tensor: np.ndarray) -> np.ndarray:
        return tensor


class Qwen2(Architecture):
    graph, tokenizers = "qwen2", ("qwen2",)


class Qwen3(Architecture):
    graph, tokenizers = "qwen3", ("qwen2",)


class Llama(Architecture):
    graph, rope_types = "llama", ("default", "llama3")

    def tensors(self, weights: Path) -> Tensors:
        yield from super().tensors(weights)
        if self.rope["rope_type"] == "llama3":
            yield "rope_freqs.weight", self._frequency_divisors()

    def converted(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """This graph rotates neighbouring channels together, where `transformers` pairs a head's two halves."""
        if not name.endswith(("attn_q.weight", "attn_k.weight")):
            return tensor
        return tensor.reshape(-1, 2, self.head_width // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)

    def _frequency_divisors(self) -> np.ndarray:
        """Llama 3 slows the channels that turn few times in its original context, and blends into those that do not."""
        rope = self.rope
        frequencies = rope["rope_theta"] ** -(np.arange(0, self.head_width, 2) / self.head_width)
        turns = frequencies * rope["original_max_position_embeddings"] / math.tau
        return 1 / np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])


class Gemma3(Architecture):
    graph, tokenizers, activations = "gemma3", ("sentencepiece",), _TANH_GELU

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.local_rope = config["rope_parameters"]["sliding_attention"]
        full = [number for number, kind in enumerate(config["layer_types"], 1) if kind == "full_attention"]
        is_usual = full and full == list(range(GEMMA_PERIOD, self.blocks + 1, GEMMA_PERIOD))
        require(is_usual, "its layers of full attention are not every sixth")
        require(self.local_rope["rope_type"] == "default", "its sliding layers have rope scaling")
        require(not config.get("attn_logit_softcapping"), "its attention has a soft cap")
        require(not config.get("use_bidirectional_attention"), "its attention is not causal")
        require(config["query_pre_attn_scalar"] == self.head_width, "its queries are not scaled by the head's width")

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        super().add_settings(writer)
        add_gemma_settings(writer, self.config, self.config["sliding_window"], self.local_rope["rope_theta"])

    def converted(self, name: str, tensor: np.ndarray) -> np.ndarray:
        return tensor + 1 if name.endswith("norm.weight") else tensor  # Gemma stores a norm's weight less one


class GPT2(Architecture):
    """It shares only the naming of tensors."""

    graph = "gpt2"

    def __init__(self, config: Config) -> None:
        self.config, self.blocks, self.context = config, config["n_layer"], config["n_positions"]
        require(config["activation_function"] in _TANH_GELU, f"its activation is {config['activation_function']}")
        is_usual = config.get("scale_attn_weights", True) and not config.get("scale_attn_by_inverse_layer_idx")
        require(is_usual, "its attention is not scaled as GPT-2's is")

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_block_count(self.blocks)
        writer.add_context_length(self.context)
        writer.add_embedding_length(config["n_embd"])
        writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
        writer.add_head_count(config["n_head"])
        writer.add_layer_norm_eps(config.get("layer_norm_epsilon", 1e-5))

    def converted(self, name: str, tensor: np.ndarray) -> np.ndarray:
        return tensor.T if name.startswith("blk.") else tensor  # GPT-2 keeps its layers' matrices transposed


def add_gemma_settings(writer: gguf.GGUFWriter, config: Config, window: int, local_rope_base: float) -> None:
    writer.add_sliding_window(window)
    writer.add_rope_freq_base_swa(local_rope_base)
    # Ollama's name for it, unless it is Ollama's default. From 0.30, a file with this key is given Gemma's template.
    if local_rope_base != 10_000:
        writer.add_float32("gemma3.rope.local.freq_base", local_rope_base)
    if cap := config.get("final_logit_softcapping"):
        writer.add_final_logit_softcapping(cap)
