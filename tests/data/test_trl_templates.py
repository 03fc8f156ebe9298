"""Every template that TRL ships, against the `_training` twin in which TRL marks the assistant's text."""

import functools
import itertools
import json
import re
from importlib import resources

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from nanogpt.data.chat.prompts import with_fitting_prompt
from nanogpt.data.chat.sandbox import TemplateRefusal
from nanogpt.data.chat.template import ChatTemplate, strftime_now
from nanogpt.data.chat.turns import as_parts
from nanogpt.data.earlier_rules import stored_template
from nanogpt.data.tokenizer import Tokenizer, byte_tokenizer

SOURCES = {
    file.name.removesuffix(".jinja"): file.read_text()
    for file in (resources.files("trl") / "chat_templates").iterdir()
    if file.name.endswith(".jinja")
}
NAMES = sorted(name for name in SOURCES if not name.endswith("_training"))
EOS = "<|endoftext|>"
TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
MARKUP = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?INST\]")

THOUGHTS = (None, "inline", "reasoning_content")
NO_SYSTEM_PROMPT = ("gemma", "mistral_v3")

# The twin lays a conversation out unlike the model's own template, or marks other markup round an answer.
DIFFERENT = {
    "it keeps thoughts in earlier answers": r"deepseek_r1.*|deepseekv3(_v2)?",
    "it gives earlier answers a thought": r"qwen3(_v2|_6|_5_think|_instruct_2507_v2|_thinking_2507)?",
    "it doubles an inline thought": r"deepseekv3_v[56]|deepseekv4.*|laguna_v4|qwen3_8.*",
    "it does not train on thoughts": r"laguna|laguna_v2|minicpmv4_7|qwen3_5_nothink",
    "it trains on the end of the prompt": r"gemma4_v10|lfm2_2_5_v3|nemotron.*|qwen3_6_v2",
    "it ends the last answer with another token": r"olmo3_instruct.*",
    "a space or a newline is on the other side": r"glm4moe|llava_next|mistral_v2|tinyllama",
    "there is none, and only its prompt has an empty thought": r"gemma4_v6",
}


def tokenizer_with(source):
    """Bytes, and the template's markup as special tokens."""
    files = byte_tokenizer().files
    encoder = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    encoder.add_special_tokens(sorted(set(MARKUP.findall(source))))
    config = json.loads(files["tokenizer_config.json"]) | {"chat_template": source}
    return Tokenizer(
        {"tokenizer.json": encoder.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
    )


@functools.cache
def template_of(name):
    return ChatTemplate(tokenizer_with(SOURCES[name]))


def conversation(turns, system=False, thought=None):
    messages = [{"role": "system", "content": "Be brief."}] * system
    for n in range(turns):
        answer = {"role": "assistant", "content": f"Answer {n}."}
        if thought == "inline":
            answer["content"] = f"<think>\nThought {n}.\n</think>\n\nAnswer {n}."
        elif thought:
            answer[thought] = f"Thought {n}."
        messages += [{"role": "user", "content": f"Question {n}?"}, answer]
    return messages


def shown(template, messages):
    return "".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in template.segments(messages))


def shown_by_trl(name, messages):
    turns = template_of(name).turns
    keys = {"reasoning_content": turns.thought_key or "reasoning_content"}
    messages = [{keys.get(key, key): value for key, value in each.items()} for each in messages]
    messages = [each | {"content": as_parts(each["content"])} if turns.takes_parts else each for each in messages]
    [text], [spans] = render_jinja_template(
        [messages],
        chat_template=TODAY.sub(
            lambda call: repr(strftime_now(call[2])), SOURCES.get(f"{name}_training", SOURCES[name])
        ),
        return_assistant_tokens_mask=True,
        bos_token=EOS,
        eos_token=EOS,
    )
    for start, end in reversed(spans):
        text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
    return text.replace("⟦⟧", "").replace("⟧⟦", "")


@pytest.mark.parametrize("name", NAMES)
def test_answers_and_their_thoughts_are_trained_on_as_in_the_twin(name):
    template = template_of(name)
    is_alike = not any(re.fullmatch(names, name) for names in DIFFERENT.values())
    for turns, system, thought in itertools.product((1, 3), (False, True), THOUGHTS):
        messages = conversation(turns, system, thought)
        if system and name in NO_SYSTEM_PROMPT:
            with pytest.raises(TemplateRefusal):
                template.render(messages)
            continue
        ours = shown(template, messages)
        trained = re.findall("⟦(.*?)⟧", ours, re.DOTALL)
        assert [re.findall(r"Answer \d|Question|brief", part) for part in trained] == [
            [f"Answer {n}"] for n in range(turns)
        ]
        assert not thought or (f"Thought {turns - 1}." in trained[-1] and trained[-1].count("</think>") <= 1)
        assert trained[-1].partition(f"Answer {turns - 1}.")[2].strip()  # the end of its turn
        if is_alike and (thought != "reasoning_content" or template.turns.thought_key):  # or the twin drops it
            theirs = shown_by_trl(name, messages)
            assert theirs == (ours if "⟦" in theirs else re.sub("[⟦⟧]", "", ours))


@pytest.mark.parametrize("name", NAMES)
def test_an_answer_of_weight_zero_is_context_and_never_a_target(name):
    messages = conversation(3, thought="reasoning_content")
    for bad in (1, 5):
        messages[bad]["weight"] = 0
    ours = shown(template_of(name), messages)
    [trained] = re.findall("⟦(.*?)⟧", ours, re.DOTALL)
    assert set(re.findall(r"(?:Answer|Thought|Question) (\d)", trained)) == {"1"}
    assert "Answer 0." in ours


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen3_5_nothink",
        "qwen3_thinking_2507",
        "deepseek_r1_distill",
        "deepseekv3_v5",
        "glm5",
        "nemotron_3_nano",
    ],
)
def test_a_model_is_prompted_as_it_was_trained_whatever_it_was_trained_on_before(name):
    tokenizer = template_of(name).tokenizer
    for thought in (None, "reasoning_content", None):
        messages = conversation(1, thought=thought)
        template = ChatTemplate(tokenizer := with_fitting_prompt(tokenizer, [messages]))
        ids, is_label, _ = template.render(messages)
        assert ids[~is_label].tolist() == template.prompt(messages[:1])
        assert ("Thought 0." if thought else "Answer 0.") in (trained := tokenizer.decode(ids[is_label].tolist()))
        assert thought or trained.strip() == "Answer 0."


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("cohere2", {"<|END_OF_TURN_TOKEN|>"}),
        ("glm5", {"<|user|>"}),
        ("gptoss", {"<|return|>"}),
        ("inkling", {"<|content_model_end_sampling|>"}),
        ("llama3_1_v2", {"<|eot_id|>"}),
        ("phi3", {"<|end|>"}),
    ],
)
def test_a_reply_stops_at_the_end_of_its_turn_and_not_of_its_thought(name, stops):
    template = template_of(name)
    encoder = tokenizers.Tokenizer.from_buffer(template.tokenizer.files["tokenizer.json"])
    assert set(map(encoder.id_to_token, template.stop_ids())) == {EOS, *stops}


@pytest.mark.parametrize(
    ("name", "thought", "trained", "size"),
    [
        ("qwen3", "inline", [], 76),
        ("qwen3_8", None, ["Answer 0.<|im_end|>\n", "\n</think>\n\nAnswer 1.<|im_end|>\n"], 18),
        ("glm5", None, ["Answer 0.<|user|>", "Answer 1."], 18),
    ],
)
def test_a_stored_run_keeps_the_labels_that_version_0_2_gave(name, thought, trained, size):
    template, messages = stored_template(template_of(name).tokenizer, rules=2), conversation(2, thought=thought)
    assert [text for text, is_trained in template.segments(messages) if is_trained] == trained
    assert template.render_within(messages, 1000)[0].label_bytes == size  # it is packed, even with no label
