"""Tiny random models of real `transformers` classes, with a tokenizer of bytes."""

import torch
import transformers

from nanogpt.data.tokenizer import byte_tokenizer

TINY = {"vocab_size": 264, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN3_5 = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4}
GEMMA4 |= {"num_kv_shared_layers": 2, "global_head_dim": 8}
GEMMA4 |= {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 4}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def llama(**changes):
    torch.manual_seed(0)
    config = TINY | {"num_key_value_heads": 1, "bos_token_id": 256, "eos_token_id": 256} | changes
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))


def save_model(folder, model, template=None, hub=None):
    """With a template, ids 257 and 258 start and end a turn. Given a `hub`, it is also owner/FOLDER there."""
    model.save_pretrained(folder)
    byte_tokenizer().save(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=False)
    tokenizer.init_kwargs.pop("ids_are_merge_ranks")
    if template:
        tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
        tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    if hub:
        hub.add(f"owner/{folder.name}", {path.name: path.read_bytes() for path in folder.iterdir()})
    return folder
