import pytest
from transformers import pipeline

from nanogpt import Run, UserError
from nanogpt.config.settings import Sampling
from nanogpt.web import worker
from tests.models import TEMPLATE, llama, save_model
from tests.runs import trained

MESSAGES = [{"role": "user", "content": "Is 7 fine?"}]


@pytest.fixture
def base(tmp_path, hub):
    return save_model(tmp_path / "base", llama(initializer_range=0.5), TEMPLATE, hub)


@pytest.fixture
def tuning(tmp_path):
    (tmp_path / "pairs.csv").write_text("question,answer\n" + "".join(f"Is {n} fine?,Aye\n" for n in range(40)))
    return {"data": str(tmp_path / "pairs.csv"), "steps": 8, "lr": 0.05, "compile": False, "device": "cpu"}


def reply(*, of_base=False):
    pieces, greedy = [], Sampling(20, 0, 0, 1, 0)
    worker.chat(Run("run"), MESSAGES, greedy, pieces.append, best=False, of_base=of_base)
    return "".join(pieces)


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_the_base_answers_as_in_transformers_and_leaves_ours_as_it_was(base, tuning, lora_rank):
    trained(init_from="owner/base", lora_rank=lora_rank, **tuning)
    stock = pipeline("text-generation", model=str(base), device="cpu")
    expected = stock(MESSAGES, do_sample=False, max_new_tokens=20)[0]["generated_text"][-1]["content"]
    expected = expected.rstrip("\ufffd")  # we hold back an unfinished character
    ours = reply()
    assert ours != expected
    assert reply(of_base=True) == expected
    assert reply() == ours


def test_the_model_is_loaded_once_for_each_checkpoint(base, tuning, monkeypatch):
    steps, load = [], Run.load
    monkeypatch.setattr(Run, "load", lambda run, **options: steps.append(run.status().step) or load(run, **options))
    trained(init_from="owner/base", until=2, **tuning)
    for of_base in (False, True, False):
        reply(of_base=of_base)
    trained()
    reply()
    assert steps == [2, 8]


def test_a_run_from_scratch_has_no_base(tuning):
    trained(**tuning, tokenizer="bytes", vocab_size=320, context=64)
    with pytest.raises(UserError, match="from scratch"):
        reply(of_base=True)


def test_a_folder_that_a_run_names_is_not_read(base, tuning):
    trained(init_from=str(base), lora_rank=0, **tuning)
    with pytest.raises(UserError, match="neither a run here nor a model on the Hub"):
        reply(of_base=True)
