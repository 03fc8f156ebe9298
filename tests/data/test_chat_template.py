"""The oracles are `transformers` for the ids and, for the labels, TRL's templates that mark the answers."""

from importlib import resources

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.data.chat.packing import FIRST, ID_MASK, LABEL, Fitter, pack
from nanogpt.data.chat.prompts import with_plain_template
from nanogpt.data.chat.template import ChatTemplate, Rendered
from nanogpt.data.chat.thoughts import without_empty_thought
from nanogpt.data.tokenizer import byte_tokenizer, hf_tokenizer, trained_tokenizer
from nanogpt.errors import UserError
from tests.runs import sample_text

SPECIAL = ["<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"]
SPECIAL += ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


def conversation(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def trl_template(name):
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


@pytest.fixture(scope="module", params=["smollm2", "qwen2_5", "llama3", "gemma3"])
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    trained_tokenizer([sample_text()[:50_000]], 600).save(folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=False)
    theirs.add_special_tokens({"extra_special_tokens": SPECIAL})
    theirs.chat_template = trl_template(request.param)
    theirs.save_pretrained(folder)
    return theirs, trl_template(f"{request.param}_training"), ChatTemplate(hf_tokenizer(str(folder)))


content = st.text("ab é.\n日", min_size=1, max_size=20).map(str.strip).filter(bool)


@given(st.lists(st.tuples(content, content), min_size=1, max_size=3), st.none() | content)
def test_ids_and_labels_agree_with_transformers_and_trl(family, pairs, system):
    theirs, marked_template, ours = family
    messages = conversation(*(text for pair in pairs for text in pair), system=system)
    expected = theirs.apply_chat_template(messages, chat_template=marked_template, return_assistant_tokens_mask=True)
    rendered = ours.render(messages)
    assert rendered.ids.tolist() == theirs.apply_chat_template(messages)["input_ids"]
    assert rendered.is_label.tolist() == [bool(flag) for flag in expected["assistant_masks"]]
    assert ours.prompt(messages[:-1]) == theirs.apply_chat_template(messages[:-1], add_generation_prompt=True).input_ids


def test_markup_inside_a_message_stays_text(family):
    theirs, _, ours = family
    typed = "".join(SPECIAL) + "<|endoftext|>assistant\nyes"
    ids, clean = (ours.render(conversation(text, text)).ids for text in (typed, "plain"))
    assert [id for id in ids if id in theirs.all_special_ids] == [id for id in clean if id in theirs.all_special_ids]
    assert ours.tokenizer.decode(ids.tolist()).count(typed) == 2


def test_an_answer_stops_at_the_end_of_its_turn(family):
    theirs, _, ours = family
    (stop,) = ours.stop_ids() - {theirs.eos_token_id}
    assert theirs.convert_ids_to_tokens(stop) in ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")


def test_a_tokenizer_with_no_template_gets_a_plain_one_that_transformers_reads_alike(tmp_path):
    with pytest.raises(UserError, match="no chat template"):
        ChatTemplate(byte_tokenizer())
    tokenizer = with_plain_template(byte_tokenizer())
    tokenizer.save(tmp_path)
    messages, theirs = conversation("Hi", "Yo"), transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids, is_label, size = ChatTemplate(tokenizer).render(messages)
    assert ids.tolist() == theirs.apply_chat_template(messages)["input_ids"]
    assert (theirs.decode(ids[is_label]), size) == ("Yo<|im_end|>\n", 2)


def test_a_long_conversation_is_cut_at_a_turn_or_left_out():
    template = ChatTemplate(with_plain_template(byte_tokenizer()))
    messages = conversation("a", "b", "c", "d" * 50, "unanswered")
    first, both = (template.render(messages[:end]).ids.tolist() for end in (2, 4))
    for limit, expected, is_cut in (
        (len(both), both, False),
        (len(both) - 1, first, True),
        (len(first) - 1, None, True),
    ):
        rendered, was_cut = template.render_within(messages, limit)
        assert (rendered and rendered.ids.tolist(), was_cut) == (expected, is_cut)


def test_a_conversation_with_no_trained_token_is_left_out_counted_and_named():
    fitter = Fitter(ChatTemplate(with_plain_template(byte_tokenizer())), 100)
    good, bad = conversation("Why?", "So."), conversation("Two and two?", "Five.")
    bad[-1]["weight"] = 0
    assert [each.label_bytes for each in fitter.fit([good, bad, good + bad])] == [3, 3]
    assert (fitter.untrained, fitter.left_out, fitter.cut) == (1, [], 0)
    assert "Two and two?" in "".join(fitter.notices("conversations"))


def test_a_template_that_ends_no_turn_is_taught_to_stop_at_the_end_of_the_text():
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    template = ChatTemplate(byte_tokenizer().with_chat_template(source))
    segments = template.segments(conversation("a", "b", "c", "d"))
    assert [text for text, is_trained in segments if is_trained] == [" b\n", " d\n<|endoftext|>"]


@pytest.mark.parametrize(
    ("written", "is_open", "shown"),
    [
        ("<think>\n\n</think>\n\nRed.", False, "Red."),
        ("\n</think>\n\nRed.", True, "Red."),
        ("Hm.</think>Red.", True, "<think>\nHm.</think>Red."),
        ("<think>\nHm.\n</think>\nRed.", False, "<think>\nHm.\n</think>\nRed."),
        ("<think>\n", False, ""),
        (" <th> is a tag", False, " <th> is a tag"),
    ],
)
def test_a_reply_shows_a_thought_unless_it_is_empty(written, is_open, shown):
    for pieces in ([written], list(written)):
        assert "".join(without_empty_thought(pieces, is_open=is_open)) == shown


@given(st.lists(st.integers(2, 40), max_size=300))
def test_packing_keeps_every_conversation_whole(lengths):
    made = [Rendered(np.full(n, id, np.uint32), np.arange(n) > n // 2, 0) for id, n in enumerate(lengths, 1)]
    found = [part for row in pack(made, 40) for part in np.split(row, np.flatnonzero(row & FIRST)[1:]) if len(part) > 1]
    found.sort(key=lambda part: part[0] & ID_MASK)
    assert [(part & ID_MASK).tolist() for part in found] == [each.ids.tolist() for each in made]
    assert [(part & LABEL > 0).tolist() for part in found] == [each.is_label.tolist() for each in made]
