"""A Llama or Qwen3 block under LoRA, in fewer and larger matmuls than `transformers` and PEFT make."""

from types import ModuleType
from typing import Any

from torch import Tensor

from nanogpt.model import layout
from nanogpt.model.pointwise import rope
from nanogpt.model.tree_attention import InBlocks

BLOCKS = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen3DecoderLayer")
RANKS = (8, 16, 32)  # others would misalign a GPU's matmuls, or put too many zeros into them


class FusedBlock:
    """Another way through a block, for passes without a cache. The block's own `forward` still works."""

    def __init__(self, block: Any, layers: ModuleType, **options: bool) -> None:
        """`layers` is `lora_appended` or `lora_apart`, and takes the `options`."""
        self.block, attention = block, block.self_attn
        self.qkv = layers.Projection(attention.q_proj, attention.k_proj, attention.v_proj, **options)
        self.out, self.mlp = layers.Projection(attention.o_proj, **options), layers.MLP(block.mlp, **options)
        self.is_last = attention.layer_idx == attention.config.num_hidden_layers - 1

    def refresh(self) -> None:
        """Before each pass, and outside the compiled graph, which would copy the whole of each matrix."""
        for copy, original in (*self.qkv.copies, *self.out.copies, *self.mlp.copies):
            copy.data.copy_(original.data)

    def forward(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor], tree: Any = None, **_: Any) -> Tensor:
        block, attention = self.block, self.block.self_attn
        rows, x = x.shape[:2], x.flatten(0, 1)
        qkv = self.qkv(block.input_layernorm(x)).split(self.qkv.widths, dim=1)
        q, k, v = (y.view(*rows, -1, attention.head_dim) for y in qkv)
        if hasattr(attention, "q_norm"):
            q, k = attention.q_norm(q), attention.k_norm(k)
        q, k, v = (y.transpose(1, 2) for y in (*rope(q, k, *position_embeddings), v))
        dropout = attention.attention_dropout if block.training else 0.0
        y = layout.attention(attention, q, k, v, None, tree, scaling=attention.scaling, dropout=dropout)[0]
        y = y.reshape(len(x), -1)
        if isinstance(tree, InBlocks) and self.is_last:  # nothing reads the other nodes again
            return x.index_copy(0, tree.outputs, self._after_attention(x[tree.outputs], y[tree.outputs]))[None]
        return self._after_attention(x, y).unflatten(0, rows)

    def _after_attention(self, x: Tensor, y: Tensor) -> Tensor:
        x = x + self.out(y)
        return x + self.mlp(self.block.post_attention_layernorm(x))
