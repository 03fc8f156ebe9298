"""What the user should know about a plan before time is spent on it."""

from collections.abc import Iterator

from nanogpt import units
from nanogpt.config.settings import LENGTHS, Overrides
from nanogpt.data.source import Source
from nanogpt.plan.estimate import MANY_PASSES
from nanogpt.plan.plan import Plan

LITTLE_DATA = 10**6  # tokens
MEMORISING = (
    "N-gram tables memorise text in one pass, so a second pass will make this model worse. "
    "The weights that validate best are kept."
)


def advice_on(plan: Plan, asked: Overrides, source: Source) -> Iterator[str]:
    s, passes, tokens = plan.settings, plan.estimate.passes or 0, plan.data_tokens or 0
    has_examples = bool(plan.measure and plan.measure.examples)
    if asked.get("vocab_size", s.vocab_size) != s.vocab_size:
        yield f"The tokenizer has {s.vocab_size:,} tokens, so that is the vocabulary's size."
    is_by_design = has_examples and not asked.keys() & LENGTHS  # a sheet is meant to be learnt by heart
    if passes > MANY_PASSES and not is_by_design:
        yield (
            f"This plan repeats the data about {passes:,.0f} times, so the model will start to memorise it. "
            "The weights that validate best are kept; more text or a shorter run would do better."
        )
    if s.budget and s.epochs and "epochs" not in asked:
        yield (
            f"The run should end after {s.epochs:g} passes over the data, with some of its budget unspent, "
            "because more would teach it little. It can be trained more afterwards."
        )
    if not (s.init_from or source.is_sample) and tokens < LITTLE_DATA:
        example = "HuggingFaceTB/SmolLM2-135M" + ("-Instruct" if has_examples else "")
        yield (
            f"{units.count(tokens)} tokens are few for a model from scratch: it will learn how the text looks, not "
            f"what it means. Fine-tuning a pretrained model, such as {example}, does far better."
        )
    if passes > 1 and s.ngram_rows and s.ngram_lr:
        yield MEMORISING
    elif s.ngram_lr == 0 and asked.get("ngram_lr") is None:
        yield "The n-gram tables are not trained, because this run may repeat its data and they would memorise it."
    elif s.ngram_rows == 0 and asked.get("ngram_rows") is None and not s.init_from:
        yield (
            "This model has no n-gram tables, because the run may repeat its data and they would memorise it. "
            "It still copies from its context."
        )
