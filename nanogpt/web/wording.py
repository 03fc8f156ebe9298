"""The page's words for a remedy and for an ending. It has fields and buttons where the terminal has flags."""

from nanogpt.api.planning import NoDefaultData
from nanogpt.api.values import Activity
from nanogpt.errors import Problem, explain

NO_MODEL = "There is no model yet. Press Start on the Train tab first."
LABELS = {  # of the drop-downs on New run, by their settings
    "sheet": "Sheet",
    "text_column": "Column with the text",
    "prompt_column": "Column with the question",
    "response_column": "Column with the answer",
    "system_column": "Column with the system prompt",
}
SPELLINGS = {name: f"“{label}”" for name, label in LABELS.items()} | {
    "system_prompt": "“System prompt”",
    "column": f"“{LABELS['prompt_column']}”",
    "budget": "“Budget”",
    "init_from": "“Model to fine-tune”",
    "open_ended": "“Open-ended”",
    "grow": "“Let the model grow”",
    "more": "“Train more”",
    "until_step": "“Stop”",
    "best": "“Best”",
    "keep_local": "“Keep this disk's copy”",
    "keep_hub": "“Keep the Hub's copy”",
    "token": "this app's Hugging Face token",
}


def worded(cause: BaseException | str) -> str:
    """A remedy that names a setting with no field of its own also says where the page takes it."""
    problem = Problem(cause) if isinstance(cause, str) else explain(cause)
    if isinstance(cause, NoDefaultData):
        return f"{problem.text} The built-in sample needs no download."
    if not (remedy := problem.remedy):
        return problem.text
    place = " Settings go under “Other settings” on New run." if remedy.names - SPELLINGS.keys() else ""
    return f"{problem.text} {remedy.worded(lambda name: SPELLINGS.get(name, name))}{place}"


def ending(activity: Activity, news: str = "") -> str:
    """Why a Start ended, or else `news`, and then where it left the run."""
    saved, sentences = activity.save_point, [news or activity.message]
    if saved:
        sentences += [str(saved), *filter(None, {saved.push_problem} - {activity.message})]
    return " ".join(map(worded, sentences))
