"""Rewords a message for the page, which has fields where the terminal has flags and variables."""

import re

from nanogpt.config.settings import Settings

LABELS = {  # of the drop-downs on New run, by their settings
    "sheet": "Sheet",
    "text_column": "Column with the text",
    "prompt_column": "Column with the question",
    "response_column": "Column with the answer",
    "system_column": "Column with the system prompt",
}
_SPACE_TOKEN = "this app's Hugging Face token"
_REWORDED = (
    (r": on the page, or with --keep local or --keep hub", " with the buttons below"),
    (r": on the page, or with --keep local", ", with “Keep this disk's copy”"),
    (r"Train it once with the --init-from that it began with, or copy", "Copy"),
    (r" with --init-from", ", by naming it under “Model to fine-tune”"),
    (r"--set (?=\w+=)", ""),
    (r"The built-in text needs no download: .*? for the page\.", "The built-in sample needs no download."),
    (r", or give its new place with --data", ""),
    (r"name its place once: nanogpt train \S+ \S+ PLACE", "train it once in a terminal, where its place can be named."),
    (r"; `nanogpt hardware` lists the choices", "; leave it out, and the best is chosen"),
    (r"`nanogpt train \S+ --hub REPO` repairs it", "If the Hub has a copy, Start repairs it"),
    (r"Leave out --best", "Choose the latest"),
    (r"These settings contradict the run", "The settings that this app was launched with contradict the run"),
    (r"Leave them out, or train a new run under another name", "Remove them there, or make another under New run"),
    (r" with --more", " with “Train more”"),
    (r"; --until-step pauses it", "; Stop pauses it"),
    (r"Then set HF_TOKEN to a token of that account; on a Space, as a secret", f"Use the account of {_SPACE_TOKEN}"),
    (r"Set HF_TOKEN to a token with write access", f"Replace {_SPACE_TOKEN} by one with write access"),
    (r"Set HF_TOKEN to that", f"Make that {_SPACE_TOKEN}"),
    (r"and HF_TOKEN if it is private", f"and {_SPACE_TOKEN} if it is private"),
    (r" on your Space, or run: nanogpt train \S+ --until-step 0", " under Runs"),
    (r"HF_TOKEN is a token with access", f"{_SPACE_TOKEN} has access"),
    (r"set prompt_column=.*?(?=\.(?: |$))", "choose “An assistant” under New run"),
    (r"name one of its cells as text_column or prompt_column", "give its columns such names"),
    (r"(?<=[Ss]et )`?sheet\b`?", "“Sheet”"),
    *((rf"`?\b{key}\b`?", f"“{label}”") for key, label in LABELS.items() if key != "sheet"),
    (r"`?\bsystem_prompt\b`?", "“System prompt”"),
    (r"Setting budget = ", "“Budget” = "),
    (r"\binit_from\b", "“Model to fine-tune”"),
    (r"\bopen_ended\b", "“Open-ended”"),
)
_SETTING = re.compile("|".join(rf"\b{key}\b" if "_" in key else rf"\b{key}=" for key in Settings.model_fields))


def reworded(text: str) -> str:
    for pattern, words in _REWORDED:
        text = re.sub(pattern, words, text)
    return text


def for_page(message: str) -> str:
    """A message that names a setting also says where the page takes it."""
    message = reworded(message)
    needs_place = _SETTING.search(message) and "Other settings" not in message
    return f"{message} Settings go under “Other settings” on New run." if needs_place else message
