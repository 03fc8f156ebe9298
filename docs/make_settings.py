"""Writes settings.md from the settings' own declarations: python docs/make_settings.py"""

import json
from pathlib import Path

from nanogpt import units
from nanogpt.config.presets import PRESETS
from nanogpt.config.settings import Settings, is_free
from nanogpt.model.spec import new_settings
from nanogpt.train.estimates import count_parameters

INTRODUCTION = """# Settings

<!-- Written by make_settings.py. Edit nanogpt/config/settings.py, then run that. -->

A new run starts from a preset. Then come `--config FILE` (TOML or JSON), `--set KEY=VALUE` and the flags; the
later wins. On the page, they go under New run, Other settings. In a file, tables such as `[model]` only group
keys. `none` clears an optional setting.

```toml
preset = "tiny"
data = "sample"
steps = 50

[model]
depth = 3
```

A run stores all its settings, derived ones too. On resuming, those marked *free* may change, and `steps`,
`epochs` or `budget` may be raised. Any other difference is refused by name. Of the three lengths, `steps`
overrides `epochs`, which overrides `budget`. A finished run can also be
[trained more](training-more.md).
"""

DEFAULTS = """## Defaults that follow the data

Each applies to a new run, and only if you did not set it. `nanogpt plan --data FILE` shows the outcome.

| setting | rule |
| --- | --- |
| `preset` | `tiny` on a CPU and `small` on a GPU; with a budget, the largest of `tiny` to `large` that it can train \
on 10 tokens a parameter. It is then lowered until the data has a token for each parameter, unless you set a size \
such as `width` or `heads`. |
| length | The preset's steps, or the budget, but at most 4 passes over text, and [3 to 16](assistant.md#defaults) \
over conversations. A budget that you gave still holds: the run then has \
both `budget` and `epochs`, and ends with the first. |
| `batch_size` | The preset's, or [16](performance.md#the-ladder) if a budget chose `tiny` and the data has 500,000 \
tokens. It is lowered until those passes take 50 steps, or until a step fits in the text. |
| `eval_every` | For a run that repeats its data: 20 times in all and at least once a pass, but 5 or more steps \
apart, and more rarely if the weights are slow to save. |
| `ngram_rows`, `ngram_lr` | A run that may repeat its data gets [no tables](ngram.md#small-data), or when \
fine-tuning leaves them as they are. |
"""


def page() -> str:
    lines = [INTRODUCTION, "## Presets\n", "| preset | layers × width | context | vocabulary | parameters "]
    lines[-1] += "| tokens a step | steps | optimizer |\n" + "| --- " * 8 + "|"
    for name in PRESETS:
        s = new_settings({"preset": name})
        shape = f"{s.depth} × {s.width} | {s.context:,} | {s.vocab_size:,} | {units.count(count_parameters(s))}"
        lines.append(f"| `{name}` | {shape} | {s.tokens_per_step:,} | {s.steps:,} | {s.optimizer}, {s.lr:g} |")
    lines += [
        "\n`classic` and `gpt2` are GPT-2 with nanoGPT's recipe.\n",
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
