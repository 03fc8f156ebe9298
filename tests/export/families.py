"""Tiny random chat models, each with the kind of tokenizer and template that its family has."""

import functools
import json

import tokenizers
import torch
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.tokenizer import Tokenizer
from tests.runs import sample_text

CHATML = (
    "{% if messages[0].role != 'system' %}"
    '<|im_start|>system\nSay """{{ \'{{\' }}hi}}""",\tplease.<|im_end|>\n{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HEADERS = (
    "{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\nToday: 26 Jul 2024\n\n"
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}<|eot_id|>"
    "{% for m in messages if m.role != 'system' %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
TAGS = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
TURNS = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
TEXT = sample_text()[:60_000] + " 12345 2024" * 200


def learnt(splitter, **options):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=700, show_progress=False, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


@functools.cache
def byte_level():
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return learnt(pre_tokenizers.ByteLevel(add_prefix_space=False), initial_alphabet=alphabet)


def sentencepiece(specials):
    pieces, merges = learnt(pre_tokenizers.Metaspace())
    ordered = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    return {"vocab": {piece: id for id, piece in enumerate(ordered)}, "merges": merges}


def qwen_tokenizer():
    vocab, merges = byte_level()
    specials = ["<|im_start|>", "<|im_end|>"]
    return transformers.Qwen2Tokenizer(dict(vocab), merges, extra_special_tokens=specials, chat_template=CHATML)


def llama3_tokenizer():
    tokenizer = tokenizers.Tokenizer(models.BPE(*byte_level(), ignore_merges=True))
    words = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder, bos = decoders.ByteLevel(), "<|begin_of_text|>"
    tokenizer.add_special_tokens([bos, "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, tokenizer.token_to_id(bos))])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=bos, eos_token="<|end_of_text|>", chat_template=HEADERS
    )


def llama2_tokenizer():
    return transformers.LlamaTokenizer(
        **sentencepiece(["<unk>", "<s>", "</s>"]), add_bos_token=True, chat_template=TAGS
    )


def legacy_llama2_tokenizer():
    """As older files have it: a space goes after every special token too."""
    tokenizer = llama2_tokenizer().backend_tokenizer
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template="{{ bos_token }}" + TAGS
    )


def gemma_tokenizer():
    turns = ["<start_of_turn>", "<end_of_turn>"]  # Ollama expects the second at id 106
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<unused{n}>" for n in range(100)), *turns]
    return transformers.GemmaTokenizer(
        **sentencepiece(specials), extra_special_tokens=turns, add_bos_token=True, chat_template=TURNS
    )


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e3, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 512}
FAMILIES = {
    "llama2": ("llama", llama2_tokenizer, {}),
    "llama2-legacy": ("llama", legacy_llama2_tokenizer, {}),
    "llama3": ("llama", llama3_tokenizer, {"rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("qwen2", qwen_tokenizer, {}),
    "qwen3": ("qwen3", qwen_tokenizer, {"head_dim": 64}),
    "gemma3": ("gemma3_text", gemma_tokenizer, GEMMA),
}


def save_family(folder, family, messages=None, dtype=torch.float32):
    """The model writes only ASCII words. Given `messages`, it ends its turn a dozen tokens into its reply to them."""
    model_type, new_tokenizer, changes = FAMILIES[family]
    tokenizer = new_tokenizer()
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    shape = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "max_position_embeddings": 512}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer) + 3}
    shape |= {"tie_word_embeddings": False, "initializer_range": 0.15, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **shape | changes)
    )
    head = model.requires_grad_(False).eval().lm_head.weight
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector += 0.2 * torch.randn_like(vector)
    texts = (tokenizer.decode([id]).strip() for id in range(len(head)))
    head[[not (text.isascii() and text.isalpha()) for text in texts]] = 0
    for parameter in model.parameters():
        parameter.copy_(parameter.to(dtype))
    if messages:
        template = ChatTemplate(Tokenizer.load(folder))
        prompt = torch.tensor([template.prompt(messages)])
        reply = model.generate(prompt, max_new_tokens=20, do_sample=False)[0, prompt.size(1) :].tolist()
        late = next(id for at, id in enumerate(reply) if at >= 12 and id not in reply[:at])
        head = model.lm_head.weight
        head[max(template.stop_ids())], head[late] = head[late].clone(), 0
    model.to(dtype).save_pretrained(folder)
    return folder
