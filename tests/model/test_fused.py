"""The fused LoRA block, against stock PEFT on one conversation at a time."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from nanogpt.data.chat.packing import IGNORED
from nanogpt.model import hf, lora
from nanogpt.model.frozen import CAN_PACK
from nanogpt.model.interface import Batch
from nanogpt.train.compiler import compiler
from tests.model.test_packed import GROUPED, batch_of, some_conversations

FAMILIES = {"llama": {}, "qwen3": {}, "mistral": {"sliding_window": None}}
TOKENS = torch.arange(40, 52).view(2, 6)


def ours_and_stock(family="llama", rank=8, dtype=torch.float32, compiled=False, spare_bytes=2**30, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **GROUPED | FAMILIES.get(family, {}) | options)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    stock = peft.get_peft_model(copy.deepcopy(base).float(), settings)
    ours = lora.LoraModel(base.to(dtype), lora.adapter_config(hf.HFModel(base), rank, []))
    ours.lay_out_for_training(compiled=compiled, spare_bytes=spare_bytes)
    give_both_new_adapters(ours, stock)
    return ours, stock


def trained_pairs(ours, stock):
    return [(ours.peft.get_parameter(name), x) for name, x in stock.named_parameters() if x.requires_grad]


@torch.no_grad()
def give_both_new_adapters(ours, stock):
    for mine, theirs in trained_pairs(ours, stock):
        mine.copy_(theirs.normal_(std=0.1))
        mine.grad = theirs.grad = None


def stock_loss(stock, conversations):
    total = 0
    for ids, is_label, _ in conversations:
        ids = torch.tensor(ids.tolist())
        labels = torch.where(torch.from_numpy(is_label), ids, IGNORED)[1:]
        total += F.cross_entropy(stock(ids[None, :-1]).logits[0], labels, reduction="sum")
    return total


def assert_same(ours, stock, loss, expected, tolerance=1e-4):
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected, rtol=tolerance / 10, atol=0)
    for mine, theirs in trained_pairs(ours, stock):
        assert (mine.grad - theirs.grad).norm() <= tolerance * theirs.grad.norm()


@pytest.mark.parametrize(
    ("family", "how"),
    [
        *((family, how) for family in FAMILIES for how in ("eager", "appended", "as on a GPU")),
        ("qwen3", "with no memory to spare"),
        ("qwen3", "recomputed"),
        ("qwen3", "appended and recomputed"),
        pytest.param("qwen3", "compiled", marks=pytest.mark.slow),
    ],
)
def test_step_after_step_it_gives_the_loss_and_gradients_of_stock_peft(family, how):
    ways = {"eager": {}, "recomputed": {}, "with no memory to spare": {"spare_bytes": 0}}
    ours, stock = ours_and_stock(family, **ways.get(how, {"compiled": True}))
    assert all(hasattr(block, "fused") for block in ours.blocks)
    if how in ("compiled", "as on a GPU"):
        ours.compile_training(compiler(torch.device("cpu")) if how == "compiled" else lambda function: function)
    if "recomputed" in how:
        ours.checkpoint_activations()
    for conversations in (some_conversations(0), some_conversations(1), some_conversations(2)[3:4]):  # the last alone
        assert_same(ours, stock, ours(batch_of(conversations)), stock_loss(stock, conversations))
        give_both_new_adapters(ours, stock)


@pytest.mark.parametrize("compiled", [False, True])
def test_so_it_does_on_plain_text(compiled):
    ours, stock = ours_and_stock(compiled=compiled)
    assert_same(ours, stock, ours(Batch.from_rows(TOKENS)) / 10, stock(TOKENS, labels=TOKENS).loss)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_it_stays_near_fp32(dtype):
    ours, stock = ours_and_stock(dtype=dtype, initializer_range=0.1)
    with torch.autocast("cpu", dtype):
        loss = ours(batch_of(some_conversations()))
    assert_same(ours, stock, loss, stock_loss(stock, some_conversations()), tolerance=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    "changes", [{"rank": 4}, {"attention_bias": True}, {"hidden_act": "gelu"}, {"family": "qwen2"}], ids=str
)
def test_other_blocks_take_their_own_way(changes):
    ours, stock = ours_and_stock(**changes)
    assert not any(hasattr(block, "fused") for block in ours.blocks)
    assert_same(ours, stock, ours(batch_of(some_conversations())), stock_loss(stock, some_conversations()))


@pytest.mark.skipif(not CAN_PACK, reason="torch was built without MKL")
def test_weights_are_packed_only_if_both_copies_fit_the_spare_memory():
    size = sum(x.nbytes for x in ours_and_stock()[0].parameters())
    for spare_bytes, packs in ((2 * size - 1, False), (2 * size + 1, True)):
        ours, _ = ours_and_stock(spare_bytes=spare_bytes)
        with torch.profiler.profile() as profile:
            ours(batch_of(some_conversations()))
        assert any(event.name == "mkl::_mkl_linear" for event in profile.events()) == packs


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_replies_and_the_base_are_unchanged_and_the_base_is_not_copied(compiled):
    ours, stock = ours_and_stock(compiled=compiled)
    torch.testing.assert_close(ours.next_logits(TOKENS)[0], stock(TOKENS).logits[:, -1])
    with ours.base(), stock.disable_adapter():
        torch.testing.assert_close(ours(batch_of(some_conversations())), stock_loss(stock, some_conversations()))
    gate_up, weight = ours.blocks[0].fused.mlp.gate_up, ours.blocks[0].mlp.gate_proj.weight
    assert weight.data_ptr() == (gate_up.matrices[0] if compiled else gate_up.base.weight).data_ptr()
