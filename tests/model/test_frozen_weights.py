"""A frozen bf16 base with a few trainable matrices, as in LoRA."""

import pytest
import torch
from safetensors.torch import load_file

from nanogpt.model.folder import config_for, new_model
from nanogpt.plan.plan import new_settings
from tests.runs import MICRO
from tests.train.test_trainer import batches, trainer_for

pytestmark = pytest.mark.parametrize("architecture", ["nanochat", "gpt2"])


def partly_frozen(architecture, saved=None):
    settings = new_settings(MICRO | {"architecture": architecture})
    model = new_model(config_for(settings), 0)
    for name, parameter in model.named_parameters():
        if ".mlp." not in name or parameter.ndim != 2:
            parameter.requires_grad_(False).data = parameter.data.bfloat16()
    if saved:
        getattr(model, "hf", model).load_state_dict(load_file(saved), strict=False)
    return trainer_for(settings, model=model, dtype="bf16")


def weights(trainer, *, trainable):
    parameters = trainer.model.named_parameters()
    return {name.removeprefix("hf."): x.detach().clone() for name, x in parameters if x.requires_grad == trainable}


def train(trainer, steps):
    for step in steps:
        trainer.step(batches(trainer.settings, 4)[step], step, 1.0)


def test_training_changes_the_trainable_weights_and_leaves_the_frozen_ones_in_bf16(architecture):
    trainer = partly_frozen(architecture)
    frozen, trainable = weights(trainer, trainable=False), weights(trainer, trainable=True)
    train(trainer, range(3))
    assert {x.dtype for x in frozen.values()} == {torch.bfloat16}
    torch.testing.assert_close(weights(trainer, trainable=False), frozen, atol=0, rtol=0)
    assert {torch.equal(x, trainable[name]) for name, x in weights(trainer, trainable=True).items()} == {False}


def test_frozen_weights_have_no_gradient_and_no_optimizer_state(architecture):
    trainer = partly_frozen(architecture)
    size = 2 * trainer.settings.width * trainer.settings.mlp_width
    assert trainer.optimizer.grads.numel() == size
    assert sum(x.numel() for x in trainer.optimizer.state().values()) == size  # Muon's momentum


def test_only_trainable_weights_are_saved_and_they_are_enough_to_resume(architecture, tmp_path):
    first, path = partly_frozen(architecture), tmp_path / "model.safetensors"
    train(first, range(2))
    first.model.save_weights(path)
    assert load_file(path).keys() == weights(first, trainable=True).keys()
    second = partly_frozen(architecture, saved=path)
    for name, x in second.optimizer.state().items():
        x.copy_(first.optimizer.state()[name])
    for trainer in (first, second):
        train(trainer, range(2, 4))
    assert torch.equal(second.optimizer.weights, first.optimizer.weights)
