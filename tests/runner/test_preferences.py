"""DPO, on a tiny model that should come to say Aye and not Nay."""

import io
import math
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from nanogpt import Run, UserError
from nanogpt.store.record import Record
from nanogpt.train import objectives
from tests.hub.test_privacy import MARK, marked
from tests.models import TEMPLATE, llama, save_model
from tests.runner.test_assistants import ROWS, adapter, own_rows, sheet
from tests.runs import MICRO, cli, latest, rows, train, trained
from tests.train.test_distributed import loopback_only, torchrun  # noqa: F401

SETTINGS = {"device": "cpu", "dtype": "fp32", "compile": False, "context": 96, "batch_size": 2}
PAIRS = [(f"Is {n} fine{'?' * (n % 4)}", "Aye" + "!" * (n % 3), "Nay") for n in range(40)]
COLUMNS = ("prompt", "chosen", "rejected")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "base"
    return save_model(folder, llama(hidden_size=64, initializer_range=0.2), TEMPLATE)


@pytest.fixture
def pairs(tmp_path):
    return sheet(tmp_path / "pairs.csv", PAIRS, COLUMNS)


@pytest.fixture
def new(base, pairs):
    return SETTINGS | {"init_from": str(base), "data": str(pairs)}


def test_a_file_of_pairs_is_learnt_by_dpo_and_reported_on_unseen_pairs(new, base):
    record = trained(**new, lr=0.003).record
    assert (record.settings.objective, record.settings.replay, record.data.pairs) == ("dpo", 0, 40)
    assert rows()[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert rows()[-1]["loss"] < 0.1
    found = Run("run").last_report()
    assert (found.metric, found.items, found.unseen, found.model, found.moved) == ("ranking", 4, True, 1, 4)
    assert found.lengths["model"] == pytest.approx(sum(len(row.model) for row in found.rows) / 4)

    stock, tokenizer = (
        kind.from_pretrained(base) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )

    def mean_loss(question, answer):
        asked = [{"role": "user", "content": question}]
        start = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(
            [tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": answer}])["input_ids"]]
        )
        return stock(ids, labels=ids.where(torch.arange(ids.size(1)) >= start, -100)).loss

    right = [mean_loss(row.question, row.wanted) < mean_loss(row.question, "Nay") for row in found.rows]
    assert found.base == sum(right) / 4


@pytest.mark.parametrize("more", [{}, {"lora_rank": 0, "micro_batch": 1}])
def test_chunked_equals_unbroken_and_each_reference_is_computed_once(new, more, monkeypatch):
    references, margins_of = [], objectives.margins_of

    def counted(model, batch):
        references.extend([1] * (not torch.is_grad_enabled()))
        return margins_of(model, batch)

    monkeypatch.setattr(objectives, "margins_of", counted)
    settings = new | more | {"steps": 24, "lr": 0.001}
    record = trained("whole", **settings).record
    assert len(references) * record.execution.micro_batch <= 2 * (record.settings.epoch_length(record.data.tokens) + 1)
    trained(**settings, until=5, per_request=2)
    trained(per_request=7)
    assert adapter() == adapter("whole")
    for name in ("whole", "run"):
        trained(name, more=4, per_request=3 if name == "run" else None)
    assert adapter() == adapter("whole")
    assert rows()[24]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_pairs_follow_a_fine_tune_and_its_rows_wait_through_a_wiped_disk(new, pairs, hub, token, home, tmp_path):
    secret = [(f"{MARK} {question}", answer) for question, answer in ROWS]
    data = {"data": str(sheet(tmp_path / "rows.csv", secret)), "hub": "owner/nanogpt-run"}
    first = trained(**new | data, val_data=str(sheet(tmp_path / f"{MARK}.csv", secret[:2])), steps=6).record
    Run("run").train(add=pairs, until_step=9, progress=False)
    assert rows()[6]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert latest().record.settings.lr == pytest.approx(first.settings.lr / 100)
    assert latest().record.tokens == (6 + 2 * 3) * first.settings.tokens_per_step
    with pytest.raises(UserError, match="to its end"):
        Run("run").train(add=sheet(tmp_path / "more.csv", [("New?", "pay")]))
    Run("run").fork("unbroken").train(progress=False)

    Run("run").correct("And this?", "post")
    Run("run").push("owner/nanogpt-run")
    shutil.rmtree(home / "run")
    Run("run").train(progress=False)
    assert adapter() == adapter("unbroken")
    found = Run("run").last_report()
    assert (found.metric, found.unseen) == ("ranking", True)
    assert found.before is not None and found.lengths.keys() == {"model", "before", "base"}

    Run("run").train(until_step=latest().record.step + 1, progress=False)
    assert own_rows() == {*secret, ("And this?", "post")}
    assert latest().record.settings.lr == pytest.approx(first.settings.lr)
    assert not marked(hub.repos["model", "owner/nanogpt-run"])
    assert Record.model_validate_json(latest().record.model_dump_json()) == latest().record


def test_our_own_gpt_learns_pairs_after_its_conversations(pairs, tmp_path):
    trained(data=str(sheet(tmp_path / "rows.csv", ROWS)), tokenizer="bytes", context=96, steps=3)
    Run("run").train(add=pairs, progress=False)
    assert rows()[3]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert Run("run").last_report().moved == 4


def test_pairs_that_teach_nothing_are_counted_and_named(new, tmp_path):
    useless = [("Same?", "Yes", "Yes "), ("Late?", "x" * 200 + "a", "x" * 200 + "b"), ("Alone?", "Yes", "")]
    data = sheet(tmp_path / "some.csv", [*useless, *PAIRS], COLUMNS)
    _, said = train(**new | {"data": str(data), "val_data": new["data"]}, until=0)
    assert "1 row whose two answers are equal, first at line 2" in said
    assert "1 row with no rejected answer, first at line 4" in said
    assert "1 is left out, because the answers differ only past the context of 96 tokens: 'Late?'" in said


@pytest.mark.parametrize("told", [{"objective": "sft"}, {"response_column": "chosen"}])
def test_the_chosen_answers_alone_are_learnt_if_the_user_says_so(new, told):
    assert trained(**new, **told, until=0).record.data.train.objective == "sft"


def test_dpo_without_pairs_or_without_a_chat_model_is_refused(new, tmp_path):
    ending, _ = train(**new | {"data": str(sheet(tmp_path / "rows.csv", ROWS))}, objective="dpo")
    assert "holds no pairs" in ending.message
    ending, _ = train(**MICRO, data=new["data"], objective="dpo")
    assert "needs a model that chats" in ending.message


def test_a_lost_copy_of_a_hub_datasets_pairs_is_made_again(new, hub):
    pq.write_table(pa.table(list(zip(*PAIRS * 3, strict=True)), names=COLUMNS), file := io.BytesIO())
    hub.add("owner/pairs", {"train.parquet": file.getvalue()}, "dataset")
    settings = new | {"data": "owner/pairs", "steps": 4}
    trained("whole", **settings)
    trained(**settings, until=2)
    (Run("run").files.data / "train.parquet").unlink()
    assert trained().record.settings.objective == "dpo"
    assert adapter() == adapter("whole")


@pytest.mark.slow
def test_two_processes_track_one(new):
    trained("alone", **new, steps=16, lr=0.001)
    trained(**new, steps=16, lr=0.001, until=0)
    cli("train", "run", "--until-step=14", "--steps-per-request=8", launcher=torchrun(2))
    assert [row["loss"] for row in rows()] == pytest.approx([row["loss"] for row in rows("alone")[:14]], abs=1e-3)
