import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import pipeline

from nanogpt import Run, UserError
from nanogpt.api import open_model
from nanogpt.config.settings import Sampling
from nanogpt.data.chat.prompts import with_plain_template
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.tokenizer import byte_tokenizer
from nanogpt.evaluate.inference import newest_turns
from tests.models import TEMPLATE, llama, save_model
from tests.runs import cli, trained

PLAIN = ChatTemplate(with_plain_template(byte_tokenizer()))
GREEDY = Sampling(max_tokens=12, temperature=0, top_k=0, top_p=1, seed=None)


def conversation(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.fixture
def base(tmp_path, hub):
    model = llama(vocab_size=259, initializer_range=1.0)  # large weights, so that every token of the prompt matters
    model.lm_head.weight.data[128:] = 0  # it writes ASCII
    return save_model(tmp_path / "base", model, TEMPLATE, hub)


def stock_reply(folder, messages):
    chat = pipeline("text-generation", model=str(folder), device="cpu")
    return chat(messages, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"]


def test_a_reply_is_that_of_transformers_even_past_the_training_context(base):
    run, pieces = Run("run"), []
    run.train(init_from=base, data="sample", context=16, until_step=0)
    messages = conversation("The first question", "Its answer", "And a second")
    reply = run.chat(messages, max_tokens=12, temperature=0, on_text=pieces.append)
    assert reply == stock_reply(base, messages)
    assert reply != run.chat(messages[2:], max_tokens=12, temperature=0)
    assert "".join(pieces) == reply


def test_a_folder_and_a_hub_model_answer_as_in_transformers(base):
    messages = conversation("Hello")
    replies = {open_model(name).chat(messages, GREEDY) for name in (str(base), "owner/base")}
    assert replies == {stock_reply(base, messages)}


@given(st.lists(st.text("ab", max_size=30), min_size=1, max_size=6), st.integers(80, 400))
def test_a_long_conversation_keeps_its_system_prompt_and_the_most_whole_turns_that_fit(questions, context):
    system = [{"role": "system", "content": "S"}]
    turns = conversation(*[text for question in questions for text in (question, "answer")][:-1])
    endings = [system + turns[start:] for start in range(0, len(turns), 2)]
    expected = next((ending for ending in endings if len(PLAIN.prompt(ending)) + 10 <= context), endings[-1])
    assert newest_turns(PLAIN, system + turns, context, 10) == expected


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ("Hello", "must be a list"),
        ([], "one or more"),
        (["Hello"], "Message 1 must have a role and text"),
        ([{"role": "user", "content": 1}], "Message 1 must have a role and text"),
        ([{"role": "human", "content": "Hello"}], "The roles are"),
        (conversation("Hello", "Hi"), "must be the user's"),
        (conversation("a" * 3000), "context is 2,048"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_messages_are_refused_with_the_cause(base, messages, words):
    with pytest.raises(UserError, match=words):
        open_model(str(base)).chat(messages, GREEDY)


def test_a_model_without_a_template_is_told_to_train_on_conversations():
    trained("run", steps=2)
    with pytest.raises(UserError, match="run has no chat template"):
        Run("run").chat(conversation("Hello"))


@pytest.mark.slow
def test_the_command_prints_one_reply_alone_or_holds_a_conversation(base):
    command = ("chat", "owner/base", "--max-tokens=12", "--temperature=0")
    first = stock_reply(base, conversation("One"))
    second = stock_reply(base, conversation("One", first, "Two"))
    assert cli(*command, "--prompt=One").stdout.splitlines() == f"{first}\n".splitlines()
    assert cli(*command, input="One\n\nTwo\n").stdout.splitlines() == f"{first}\n{second}\n".splitlines()
