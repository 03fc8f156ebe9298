"""Writes settings.md from the settings' own declarations: python docs/make_settings.py"""

import json
from pathlib import Path

from nanogpt import units
from nanogpt.config.settings import PRESETS, Settings, is_free
from nanogpt.plan.plan import new_settings
from nanogpt.train.estimates import count_parameters

INTRODUCTION = """# Settings

<!-- Written by make_settings.py from the settings' descriptions in the code. Edit those, then run that script. -->

You need no setting to begin: a new run starts from a preset and adapts it to your data. To change one:

| where | how |
| --- | --- |
| The page | Type `KEY=VALUE` lines under **New run**, **Other settings**. |
| The terminal | `--config FILE` (TOML or JSON), `--set KEY=VALUE`, or a flag such as `--steps`. A flag overrides \
`--set`, which overrides the file. |
| Python | A keyword of `Run.train`. |

The value `none` clears an optional setting. In a file, tables such as `[model]` only group keys for the reader:

```toml
preset = "tiny"
data = "sample"
steps = 50

[model]
depth = 3
```

`steps` overrides `epochs` and `budget`. If you give both `epochs` and `budget`, the run ends at whichever comes first.

A run stores all its settings, including those that were chosen for it. When you resume it, you may change the
settings marked *free* below, and raise `steps`, `epochs` or `budget`. Any other change is refused, and the error names
the setting. A finished run can also be [trained more](training-more.md).
"""

DEFAULTS = """## Defaults that follow the data

These rules apply to a new run, for each setting that you leave out. `nanogpt plan --data FILE` shows the result.
Conversations have [rules of their own](assistant.md#defaults). Naming a value that would have been chosen anyway
changes nothing, except that a model whose preset or shape you name does not [grow](growth.md) unasked.

| setting | rule |
| --- | --- |
| `preset` | `tiny` on a CPU and `small` on a GPU. With a budget, it is the largest of `tiny` to `large` that the \
budget can train on 10 tokens for each parameter. A smaller preset is taken if the data has fewer tokens than the \
model has parameters, unless you set a size such as `width` or `heads`. |
| length | The preset's steps, or your budget. On ZeroGPU, a `small` run or a fine-tune gets a budget of 5 minutes. \
Unless you set `steps` or `epochs`, a run ends after at most 4 passes over its text, even if budget is left. |
| `batch_size` | The preset's, or [16](performance.md#the-ladder) if the budget affords only `tiny` and the data has \
at least 500,000 tokens. For little text it is lowered, so that one step fits in the text and 4 passes take at least \
50 steps. |
| `lr` | The preset's rate, times the square root of how much larger a step is than 2,048 tokens, and at most \
doubled. It is set last, so it suits the batch that the data got. |
| `eval_every` | A run that repeats its data may be at its best early, so it validates about 20 times, and at least \
once in each pass. Validations are at least 5 steps apart, and further apart if the weights are slow to save. |
| `ngram_rows`, `ngram_lr` | A run that may repeat its data gets [no n-gram tables](ngram.md#small-data). If it \
fine-tunes a model that has tables, it does not train them. |
"""


def page() -> str:
    lines = [INTRODUCTION, "## Presets\n", "| preset | layers × width | context | vocabulary | parameters "]
    lines[-1] += "| tokens a step | steps | optimizer |\n" + "| --- " * 8 + "|"
    for name in PRESETS:
        s = new_settings({"preset": name})
        shape = f"{s.depth} × {s.width} | {s.context:,} | {s.vocab_size:,} | {units.count(count_parameters(s))}"
        lines.append(f"| `{name}` | {shape} | {s.tokens_per_step:,} | {s.steps:,} | {s.optimizer}, {s.lr:g} |")
    lines += [
        "\nThe last column includes the peak learning rate. `classic` and `gpt2` are GPT-2 with nanoGPT's recipe.\n",
        DEFAULTS,
        "## All settings\n\n| setting | in `tiny` | free | meaning |\n| --- | --- | --- | --- |",
    ]
    tiny = new_settings({})
    for key, field in Settings.model_fields.items():
        value = getattr(tiny, key)
        shown = "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"
        lines.append(f"| `{key}` | {shown} | {'yes' if is_free(key) else ''} | {field.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
