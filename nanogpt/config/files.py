"""Settings from TOML or JSON files, from KEY=VALUE pairs and from the page's environment variables."""

import json
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nanogpt.errors import UserError
from nanogpt.io.files import read_text
from nanogpt.units import size

MAX_FILE_BYTES = 10**6
_VARIABLES = {"NANOGPT_PRESET": "preset", "NANOGPT_DATA": "data", "NANOGPT_STEPS": "steps", "NANOGPT_HUB_REPO": "hub"}
SPACE_VARIABLE = "NANOGPT_SPACE"  # names the Space that the other variables were set for


def read_settings(path: Path) -> dict[str, Any]:
    """Tables such as [model] only group settings for the reader: every key is a setting's own name."""
    text = next(read_text(path), "")  # a block is longer than the limit
    if len(text.encode()) > MAX_FILE_BYTES:
        raise UserError(f"{path.name} is over {size(MAX_FILE_BYTES)}, so it is no settings file.")
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        values = json.loads(text, object_pairs_hook=_once_each) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path.name} is not valid {'JSON' if is_json else 'TOML'}: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f'{path.name} must hold one object of settings, like {{"depth": 4}}.')
    groups = [value if isinstance(value, dict) else {key: value} for key, value in values.items()]
    return _once_each(pair for group in groups for pair in group.items())


def parse_pairs(pairs: Iterable[str]) -> dict[str, str]:
    values = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"{pair!r} is not KEY=VALUE. An example is depth=4.")
        values[key.strip()] = value.strip()
    return values


def from_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {key: variables[name] for name, key in _VARIABLES.items() if variables.get(name)}


def inherited(variables: Mapping[str, str], space: str) -> list[str]:
    """The variables that `space` must ignore, because it may have them from the Space that it is a duplicate of."""
    meant_for, owner = variables.get(SPACE_VARIABLE, "").strip().casefold(), f"{space.casefold().partition('/')[0]}/"
    if not space or meant_for == space.casefold():
        return []
    names = ["NANOGPT_TRAINERS"]
    if meant_for or not variables.get("NANOGPT_HUB_REPO", "").casefold().startswith(owner):
        names.append("NANOGPT_HUB_REPO")
    if meant_for.startswith(owner):  # under one owner, the same name leads to the same repo
        names.append("NANOGPT_RUN")
    return [name for name in names if variables.get(name)]


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise UserError(f"The setting {key!r} is given twice. Keep one.")
        values[key] = value
    return values
