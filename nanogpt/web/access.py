"""Who may act. On a Space that is its owner and the names in NANOGPT_TRAINERS; locally, whoever is there."""

import hashlib
import os
import time
from collections.abc import Mapping
from typing import Any

import gradio as gr

from nanogpt.errors import Unreachable, UserError
from nanogpt.hub_client import hub, reaching

LOCAL_USER = "the local user"
_TRUST_SECONDS = 300
_known: dict[bytes, tuple[float, str]] = {}  # trainers by the hash of their token, with when it was checked


def is_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))


def space_owner() -> str:
    return os.environ.get("SPACE_AUTHOR_NAME") or os.environ.get("SPACE_ID", "").partition("/")[0]


def trainer(profile: Mapping[str, Any] | None, token: gr.OAuthToken | None = None) -> str | None:
    """The caller's name if they may train. `profile` comes from a signed cookie; a token is anyone's claim."""
    if not is_space():
        return LOCAL_USER
    if profile is not None:
        return _if_allowed(profile, "preferred_username")
    return _by_token(token.token) if token else None


def require_trainer(profile: Mapping[str, Any] | None, token: gr.OAuthToken | None = None) -> str:
    if name := trainer(profile, token):
        return name
    raise UserError(
        f"Only {space_owner()}, or someone named in NANOGPT_TRAINERS, may do that. "
        "Sign in as one of them, or duplicate this Space to train your own model."
    )


def _if_allowed(account: Mapping[str, Any], name_key: str) -> str | None:
    owner, name = space_owner().casefold(), str(account.get(name_key) or "")
    trainers = os.environ.get("NANOGPT_TRAINERS", "").casefold().replace(",", " ").split()
    manages_owner = any(
        str(org.get(name_key)).casefold() == owner and org.get("roleInOrg") in ("admin", "write")
        for org in account.get("orgs") or ()
    )
    return name if name and (name.casefold() in (owner, *trainers) or manages_owner) else None


def _by_token(token: str) -> str | None:
    if not (token and token.isascii() and token.isprintable()):
        return None
    key = hashlib.sha256(token.encode()).digest()
    checked, name = _known.get(key, (-_TRUST_SECONDS, None))
    if name and time.monotonic() - checked < _TRUST_SECONDS:
        return name
    try:
        with reaching("the check of your token"):
            name = _if_allowed(hub().whoami(token), "name")
    except Unreachable:
        if name:
            return name  # an outage must not lock a known trainer out of Stop
        raise
    except UserError:
        name = None
    _known.pop(key, None)
    if name:
        _known[key] = time.monotonic(), name
    return name
