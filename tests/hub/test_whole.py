"""Whatever is called saved opens on an empty disk."""

import os
import random
import shutil
from pathlib import Path

import pytest

from nanogpt import Run
from nanogpt.config.settings import Sampling
from nanogpt.data.source import digest
from nanogpt.hub import repos
from tests.loopback.hub import Fault
from tests.models import TEMPLATE, llama, save_model
from tests.runs import latest, train, trained, weights

pytestmark = pytest.mark.usefixtures("token")
REPO, COMMIT = "owner/nanogpt-run", "POST .*/commit/"
LORA = {"lora_rank": 2, "context": 128, "batch_size": 2, "eval_batches": 1, "lr": 0.05, "warmup_steps": 0}
LORA |= {"device": "cpu", "dtype": "fp32", "compile": False}


def wipe(home):
    for folder in (home, Path(os.environ["HF_HOME"]) / "hub"):
        shutil.rmtree(folder, ignore_errors=True)


def reply(name, **options):
    model = Run(name).load(**options)
    return model.chat([{"role": "user", "content": "Hi"}], Sampling(6, 1.0, 0, 1.0, 0))


@pytest.fixture
def assistant(tmp_path, hub):
    """Trains an adapter on an upload, mirrored as a Space would."""
    save_model(tmp_path / "base", llama(initializer_range=0.3), TEMPLATE, hub)
    (tmp_path / "faq.csv").write_text("question,answer\n" + "".join(f"What is {n}?,It is {n}.\n" for n in range(30)))

    def make(name, base, **changes):
        given = LORA | {"steps": 1, "hub": f"owner/nanogpt-{name}"} | changes
        return trained(name, init_from=str(base), uploads=[tmp_path / "faq.csv"], **given)

    return make


@pytest.mark.parametrize(("rank", "base"), [(2, "parent"), (2, "owner/nanogpt-parent"), (0, "owner/nanogpt-parent")])
def test_an_assistant_outlives_the_run_that_it_was_built_on(assistant, rank, base, tmp_path, home, monkeypatch):
    monkeypatch.setattr(repos, "MAX_COMMITS", 1)
    assistant("parent", tmp_path / "base", lora_rank=rank)
    shutil.rmtree(tmp_path / "base")
    wipe(home)
    assistant("run", base)
    expected = reply("run")
    Run("parent").train(more=1, progress=False)
    Run("parent").deletion(with_hub=True).carry_out()
    wipe(home)
    assert reply("run") == expected
    assert trained(more=1).record.step == 2


def test_a_run_that_moves_to_another_repo_takes_its_finished_models(hub, home, tmp_path):
    trained(steps=1, hub=REPO)
    finished = weights()
    trained(more=1)
    wipe(home)
    Run.open("run")
    trained(hub="owner/new")
    del hub.repos["model", REPO]
    wipe(home)
    assert digest(Run("new").export(tmp_path / "out", stage=1) / "model.safetensors") == finished


def test_a_renamed_repo_finds_its_private_one(assistant, hub, home, tmp_path):
    assistant("run", tmp_path / "base")
    expected = reply("run")
    hub.repos["model", "owner/new"] = hub.repos.pop(("model", REPO))
    hub.model("owner/new").id = "owner/new"
    wipe(home)
    assert reply("new") == expected
    trained("new")
    del hub.repos["dataset", hub.private(REPO).id]
    wipe(home)
    assert reply("new") == expected


@pytest.mark.parametrize("keep", ["local", "hub"])
def test_neither_side_of_a_conflict_loses_a_model(hub, home, keep, tmp_path):
    trained(steps=2, until=1, hub=REPO)
    shutil.copytree(home / "run", home / "other")
    models = set()
    for name, length in (("run", 2), ("other", 3)):
        hub.faults[:] = [Fault(COMMIT, 500, times=100)] * (name == "run")
        models.add(trained(name, steps=length).digests["model.safetensors"])
        models.add(trained(name, more=length).digests["model.safetensors"])
    trained(keep=keep)
    wipe(home)
    with Run.open("run").whole() as files:
        assert models <= {digest(path) for name, path in files.items() if name.endswith("model.safetensors")}


def test_the_same_command_after_a_failed_last_push_only_pushes(hub):
    trained(steps=1, hub=REPO)
    hub.faults.append(Fault(COMMIT, 500, times=100))
    for _ in range(2):
        assert train(more=2)[0].save_point.push_problem
    hub.faults.clear()
    assert Run("run").train(more=2, progress=False).hub_step == 3
    assert Run("run").train(more=2, progress=False).hub_step == 5


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2))])
def test_whatever_was_reported_as_saved_opens_and_gives_the_same_replies(
    seed, assistant, hub, home, monkeypatch, tmp_path
):
    monkeypatch.setattr(repos, "MAX_COMMITS", 2)  # so that most pushes squash
    draw, names = random.Random(seed), (f"run{n}" for n in range(100))
    saved = {}  # the reply of each finished model, by run and step

    def note(name):
        now = Run(name).status()
        if now.hub_step == now.step and not Run(name).files.live.hub.read().problem:
            record = latest(name).record
            steps = [record.step, *(model.step for model in record.finished_models)]
            known = saved.get(name, {})
            saved[name] = {step: known.get(step) or reply(name, stage=step) for step in steps}

    def build(other):
        base = draw.choice([other, f"owner/nanogpt-{other}"] if other else [tmp_path / "base", "owner/base"])
        assistant(name := next(names), base, lora_rank=draw.choice([0, 2, 2]))
        note(name)

    def more(name):
        Run.open(name)
        trained(name, more=1)
        note(name)

    def more_in_an_outage(name):
        Run.open(name)
        hub.faults.append(Fault(draw.choice(["POST /api/models.*/commit/", COMMIT]), 500, times=100))
        assert train(name, more=2)[0].save_point.push_problem
        hub.faults.clear()

    def push(name):
        Run.open(name)
        trained(name)
        note(name)

    def fork(name):
        child = Run(name).fork(next(names)).name
        trained(child, hub=f"owner/nanogpt-{child}")
        note(child)

    def delete(name):
        Run(name).deletion(with_hub=True).carry_out()
        del saved[name]

    def check(_):
        wipe(home)
        assert {name: {step: reply(name, stage=step) for step in saved[name]} for name in saved} == saved
        wipe(home)

    for action in draw.sample(2 * [build, more, more_in_an_outage, push, fork, check] + [delete], 13):
        if not saved:
            build(None)
        action(draw.choice(sorted(saved)))
    check(None)
    assert len(hub.repos) == 2 + 2 * len(saved)  # the tokenizer, the base, and two for each run
