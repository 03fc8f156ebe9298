"""The settings, to look up on the page. Their meanings come from where they are declared."""

import gradio as gr

from nanogpt.config.settings import Settings
from nanogpt.web import markup
from nanogpt.web.refresh import DIRECT


def build_settings_table() -> None:
    search = gr.Textbox(label="Look up a setting", placeholder="rate", max_lines=1, max_length=100)
    table = gr.HTML(matching(""), elem_id="settings")
    search.change(matching, search, table, trigger_mode="always_last", **DIRECT)


def matching(query: str | None) -> str:
    """Those with every word of `query` in their name or meaning."""
    words = (query or "").lower().split()
    rows = [(key, (field.description or "").replace("`", "")) for key, field in Settings.model_fields.items()]
    found = [row for row in rows if all(word in " ".join(row).lower() for word in words)]
    return markup.table(("Setting", "Meaning"), found) if found else markup.note("No setting has those words.")
