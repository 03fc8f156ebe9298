"""Our own model's weights, rearranged for the `gemma3` graph, which has the soft cap and the norms of q and k.

Two parts of that graph are not ours:

- Its MLP is gelu(gate) * up. With fc1 as both, and the gate scaled up until GELU acts as ReLU, that is ReLU squared.
- It norms the output of each branch. An RMS norm is linear for inputs far below the root of its epsilon, so branches
  are scaled down, and that norm's weight scales them back. All norms share one epsilon, so the inputs of the real
  ones (the residual stream, q and k) are scaled up along with it.

Matrices are scaled to fixed row norms, so that however far training has grown them, the weights and what goes in and
out of each matmul stay in the range of f16. Only the residual stream, which llama.cpp keeps in f32, leaves that range.
"""

import math
from pathlib import Path

import gguf
import numpy as np

from nanogpt.export.gguf.architectures import (
    GEMMA_PERIOD,
    Architecture,
    Tensors,
    add_gemma_settings,
    read_tensor,
    require,
)
from nanogpt.model.spec import Config

STREAM_SCALE = 2.0**13  # epsilon is scaled by its square
_F16_LIMIT = 60_000.0
_SMALL_ROW_NORM = 2.0**-4  # any smaller, and the f16 scales of Q8_0 blocks lose precision
_MLP_INPUT_SCALE = 2.0**-5
_GATE_ROW_NORM = 32 / _MLP_INPUT_SCALE


class NanoChat(Architecture):
    graph, tokenizers, activations = "gemma3", ("gpt-2",), ("relu2",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        require(not config.get("tie_word_embeddings"), "its head is tied to its normed embedding")
        self.eps *= STREAM_SCALE**2
        # The graph's first layer of full attention is its sixth. Without one, llama.cpp crashes if there is a window,
        # and Ollama when the context is full. So a shallow model gets blocks of zeros, which add nothing.
        self.blocks = max(self.blocks, GEMMA_PERIOD)

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        """At the depths of Google's models, Ollama overrides settings unless the window is the whole context."""
        super().add_settings(writer)
        add_gemma_settings(writer, self.config, self.context, self.rope["rope_theta"])

    def tensors(self, weights: Path) -> Tensors:
        depth, width, eps = (self.config[key] for key in ("num_hidden_layers", "hidden_size", "rms_norm_eps"))
        undo_post_norm = np.full(width, STREAM_SCALE * math.sqrt(eps) * STREAM_SCALE)

        table = read_tensor(weights, "model.embed_tokens.weight")
        normed = table / np.sqrt(np.square(table).mean(axis=1, keepdims=True) + eps)
        yield "token_embd.weight", normed * (STREAM_SCALE / math.sqrt(width))  # the graph multiplies by that root
        yield "output_norm.weight", np.ones(width)
        yield "output.weight", read_tensor(weights, "lm_head.weight")
        for index in range(depth):
            q, k, v, o = (read_tensor(weights, f"model.layers.{index}.self_attn.{name}_proj.weight") for name in "qkvo")
            fc1, fc2 = (read_tensor(weights, f"model.layers.{index}.mlp.{name}.weight") for name in ("fc1", "fc2"))
            v_scale, o_scale, up_scale, down_scale = (_SMALL_ROW_NORM / _row_norm(each) for each in (v, o, fc1, fc2))
            gate_scale = _GATE_ROW_NORM / _row_norm(fc1)
            block = {
                "attn_norm": np.ones(width),
                "attn_q": _query_or_key(q, self.head_width),
                "attn_k": _query_or_key(k, self.head_width),
                "attn_q_norm": np.ones(self.head_width),
                "attn_k_norm": np.ones(self.head_width),
                "attn_v": v * v_scale,
                "attn_output": o * o_scale,
                "post_attention_norm": undo_post_norm / (v_scale * o_scale),
                "ffn_norm": np.full(width, _MLP_INPUT_SCALE),
                "ffn_gate": fc1 * gate_scale,
                "ffn_up": fc1 * up_scale,
                "ffn_down": fc2 * down_scale,
                "post_ffw_norm": undo_post_norm / (_MLP_INPUT_SCALE**2 * gate_scale * up_scale * down_scale),
            }
            yield from ((f"blk.{index}.{name}.weight", tensor) for name, tensor in block.items())
        for index in range(depth, self.blocks):
            yield from ((f"blk.{index}.{name}.weight", np.zeros_like(tensor)) for name, tensor in block.items())


def _row_norm(matrix: np.ndarray) -> float:
    """The root mean square over the rows. Some matrices start as zeros, and any scale suits those."""
    return float(np.linalg.norm(matrix)) / math.sqrt(len(matrix)) or 1.0


def _query_or_key(projection: np.ndarray, head_width: int) -> np.ndarray:
    """Each head is scaled as the stream is, or less if some normed input could then overflow f16.

    Its halves are swapped, because our rotary embedding turns the other way.
    """
    width = projection.shape[1]
    heads = projection.reshape(-1, 2, head_width // 2, width)[:, ::-1]
    largest_output = np.linalg.norm(heads, axis=-1, keepdims=True).max(axis=(1, 2), keepdims=True) * math.sqrt(width)
    return (heads * (_F16_LIMIT / np.maximum(largest_output, _F16_LIMIT / STREAM_SCALE))).reshape(projection.shape)
