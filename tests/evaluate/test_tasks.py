import json
import shutil
from importlib.resources import files

import datasets
import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from nanogpt import Run, UserError
from nanogpt.cli.main import app
from nanogpt.evaluate.harness import HarnessModel
from nanogpt.evaluate.tasks import load_items, parse
from nanogpt.store.scores import Accuracy
from tests.loopback.hub import Fault
from tests.models import llama, save_model
from tests.runs import trained
from tests.tasks import add_tasks, task_file, task_rows


@pytest.fixture(autouse=True)
def tasks_on_the_hub(hub, tmp_path, monkeypatch):
    add_tasks(hub)
    shutil.rmtree(constants.HF_ASSETS_CACHE, ignore_errors=True)  # GPT-2's scores
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture
def blimp(tmp_path):
    return [f"blimp={task_file(tmp_path, 'blimp', task_rows()['blimp'])}"]


def stock_model(folder):
    from lm_eval.models.huggingface import HFLM

    return HFLM(pretrained=str(folder), device="cpu", dtype="float32")


def evaluated(*arguments):
    result = CliRunner().invoke(app, ["eval", *map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_the_scores_are_those_of_stock_lm_eval_for_the_run_and_for_gpt2(hub, tmp_path):
    from lm_eval import evaluator
    from lm_eval.api.task import ConfigurableTask
    from yaml import safe_load

    def stock_scores(model, definition, **changes):
        config = safe_load((files("lm_eval") / "tasks" / definition).read_text()) | {"task": "it"} | changes
        results = evaluator.evaluate(stock_model(model), {"it": ConfigurableTask(config=config)}, bootstrap_iters=2)
        return results["results"]["it"]

    trained(steps=120, vocab_size=1024)
    ours, folder = Run("run").evaluate_tasks(), Run("run").export(tmp_path / "model")
    for task, definition in (("lambada", "lambada/lambada_openai.yaml"), ("arc-easy", "arc/arc_easy.yaml")):
        for model, score in ((folder, ours[task]), ("openai-community/gpt2", ours[task].gpt2)):
            stock = stock_scores(model, definition)
            expected = (stock["acc,none"], stock["acc_stderr,none"], stock.get("acc_norm,none"))
            assert (score.accuracy, score.stderr, score.accuracy_norm) == pytest.approx(expected)
    sets = [stock_scores(folder, "blimp/_template_yaml", dataset_name=name) for name in ("islands", "agreement")]
    assert ours["blimp"].accuracy == pytest.approx(sum(stock["acc,none"] for stock in sets) / 2)
    assert all(score.accuracy > 0 for score in ours.values())
    assert [score.chance for score in ours.values()] == pytest.approx([0, 1 / 2, (1 / 3 + 1 / 4) / 2])


@pytest.mark.parametrize("kind", ["ours", "classic", "lora"])
def test_log_likelihoods_are_those_of_stock_lm_eval_even_past_the_context(tmp_path, kind):
    from lm_eval.api.instance import Instance

    given = {"preset": "classic"} if kind == "classic" else {}
    if kind == "lora":
        base = save_model(tmp_path / "base", llama(max_position_embeddings=32))
        given = {"init_from": str(base), "lora_rank": 2, "data": "sample", "device": "cpu", "dtype": "fp32", "lr": 0.1}
    trained(steps=3, eval_batches=1, **given)
    pairs = [("", " The value."), ("A list ", "is"), ("An object of the class " * 9, " that"), ("a", " café")]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    expected = stock_model(Run("run").export(tmp_path / "model")).loglikelihood(requests)
    ours = HarnessModel(Run("run").load()).loglikelihood(requests)
    assert [log_prob for log_prob, _ in ours] == pytest.approx([log_prob for log_prob, _ in expected], rel=1e-4)


def test_an_answer_longer_than_the_context_is_scored_whole():
    trained(steps=3)
    score, tokens = HarnessModel(Run("run").load())._loglikelihood_tokens, list(range(41))
    whole, start, end = score([((), tokens[:a], tokens[a:b]) for a, b in ((1, 41), (1, 9), (9, 41))])
    assert whole[0] == pytest.approx(start[0] + end[0])


@pytest.mark.parametrize("task", ["lambada", "blimp", "arc-easy"])
def test_a_file_gives_the_items_that_the_hub_does_and_the_same_sample(tmp_path, task):
    file = task_file(tmp_path, task, task_rows()[task][::-1])
    assert load_items(task, file, 5, print).rows == load_items(task, None, 0, print).rows[:5]


@pytest.mark.parametrize(
    ("task", "row", "key"),
    [
        ("lambada", {"text": "word"}, "text"),
        ("blimp", {"sentence_good": "It is.", "sentence_bad": ""}, "sentence_bad"),
        ("arc-easy", {"query": "Why?", "choices": ["a", "b"], "gold": 2}, "gold"),
        ("arc-easy", {"query": "Why?", "choices": "a, b", "gold": 0}, "choices"),
    ],
)
def test_a_broken_item_gets_its_file_line_and_key(tmp_path, task, row, key):
    with pytest.raises(UserError, match=f"{task}.jsonl, line 2 .*'{key}'"):
        load_items(task, task_file(tmp_path, task, [task_rows()[task][0], row]), 0, print)


@pytest.mark.parametrize(
    ("names", "culprit"), [(["mmlu"], "mmlu"), (["blimp=nowhere"], "nowhere"), (["lambada", "blimp", "blimp"], "blimp")]
)
def test_a_mistake_in_the_tasks_is_named(names, culprit):
    with pytest.raises(UserError) as refusal:
        parse(names)
    assert culprit in refusal.value.problem.text and refusal.value.problem.remedy


def test_the_hub_is_sampled_and_a_file_is_scored_whole(monkeypatch, blimp):
    monkeypatch.setattr("nanogpt.evaluate.task_scoring.SAMPLE_ITEMS", 5)
    trained(steps=1)
    scores = Run("run").evaluate_tasks(["lambada", *blimp], baseline=False)
    assert [score.items for score in scores.values()] == [5, 12]


def test_progress_only_rises_and_gpt2_is_measured_once_for_the_same_items(blimp):
    first, second, third = [], [], []
    for name, seen, limit in (("first", first, None), ("second", second, None), ("second", third, 3)):
        trained(name, steps=1)
        assert Run(name).evaluate_tasks(blimp, limit=limit, on_progress=seen.append)["blimp"].gpt2
    fractions = [progress.fraction for progress in first]
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-2]) == (0, 1)
    assert ["GPT-2" in str(seen) for seen in (first, second, third)] == [True, False, True]


def test_a_run_is_scored_even_if_gpt2_cannot_be_had(hub, blimp):
    trained(steps=1)
    del hub.repos["model", "openai-community/gpt2"]
    notices = []
    assert Run("run").evaluate_tasks(blimp, on_notice=notices.append)["blimp"].gpt2 is None
    assert "openai-community/gpt2" in notices[-1]


def test_scores_reach_the_card_keep_their_step_and_survive_an_empty_disk(hub, token, home, blimp):
    def card():
        return hub.model("owner/run").files["README.md"].decode()

    trained(steps=6, until=2, hub="owner/run")
    early = Run("run").evaluate_tasks(["lambada", *blimp])
    assert f"| BLiMP | {early['blimp']} | 50.0% | {early['blimp'].gpt2} | 12 | 2 |" in card()
    shutil.rmtree(home)
    trained(hub="owner/run", is_new=False)
    assert Run("run").task_scores() == early
    late = Run("run").evaluate_tasks(blimp)
    assert Run("run").task_scores() == early | late
    assert [line.split()[-2] for line in card().splitlines() if line.startswith(("| LAMBADA", "| BLiMP"))] == ["2", "6"]


def test_scores_that_the_hub_refused_go_with_the_next_push(hub, token, blimp):
    trained(steps=2, until=1, hub="owner/run")
    hub.faults.append(Fault("POST .*/commit/", 403))
    Run("run").evaluate_tasks(blimp, baseline=False)
    assert b"BLiMP" not in hub.model("owner/run").files["README.md"]
    trained()
    assert b"BLiMP" in hub.model("owner/run").files["README.md"]


def test_the_scores_of_a_copy_that_was_trained_apart_are_not_the_runs(home, blimp):
    trained(steps=4, until=1)
    shutil.copytree(home / "run", home / "copy")
    trained()
    trained("copy")
    Run("copy").evaluate_tasks(blimp, baseline=False)
    shutil.copy(home / "copy" / "scores.json", home / "run")
    assert Run("run").task_scores() == {}


def test_eval_gives_a_folder_the_scores_of_its_run(tmp_path, blimp):
    trained(steps=3)
    (text := tmp_path / "a.txt").write_text("An object of the class. " * 20)
    folder = Run("run").export(tmp_path / "model")
    run = evaluated("run", "--data", text, "--task", *blimp, "--against", folder)
    model = evaluated(folder, "--data", text, "--task", *blimp)
    assert model["loss"] == pytest.approx(run["loss"], rel=1e-5)
    assert model["tasks"]["blimp"] == run["tasks"]["blimp"] | {"step": None} == run["against"]["tasks"]["blimp"]


@pytest.mark.parametrize(("right", "items"), [(0, 500), (81, 263), (7, 7)])
def test_the_interval_is_wilsons(right, items):
    from scipy.stats import binomtest

    expected = binomtest(right, items).proportion_ci(method="wilson")
    assert Accuracy(accuracy=right / items, stderr=0, items=items).interval == pytest.approx(expected, abs=1e-4)
