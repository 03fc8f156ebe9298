"""Who may act. On a Space that is its owner, the admins and writers of an organisation that owns it, and the names
in NANOGPT_TRAINERS. Locally there is no login."""

import hashlib
import os
import time
from collections.abc import Mapping
from typing import Any

import gradio as gr

from nanogpt.config.files import inherited
from nanogpt.errors import Unreachable, UserError
from nanogpt.io.hub_client import hub, hub_errors

LOCAL_USER = "the local user"
_TRUST_SECONDS = 300
_known: dict[bytes, tuple[float, str]] = {}  # authorized users by the hash of their token, with when it was checked


def is_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))


def space_owner() -> str:
    return os.environ.get("SPACE_AUTHOR_NAME") or os.environ.get("SPACE_ID", "").partition("/")[0]


def ignored_variables() -> list[str]:
    return inherited(os.environ, os.environ.get("SPACE_ID", ""))


def variable(name: str) -> str:
    """Its value, unless that was set for another Space."""
    return "" if name in ignored_variables() else os.environ.get(name, "")


def authorized_user(profile: Mapping[str, Any] | None, token: gr.OAuthToken | None = None) -> str | None:
    """The caller's name if they may train. `profile` comes from a signed cookie; a token is checked with the Hub."""
    if not is_space():
        return LOCAL_USER
    if profile is not None:
        return _if_allowed(profile, "preferred_username")
    return _by_token(token.token) if token else None


def require_authorized(profile: Mapping[str, Any] | None, token: gr.OAuthToken | None = None) -> str:
    if name := authorized_user(profile, token):
        return name
    raise UserError(
        f"Only {space_owner()}, or someone whom they have allowed, may do that. "
        "Sign in as one of them, or duplicate this Space to train your own model."
    )


def role_is_unknown(profile: Mapping[str, Any]) -> bool:
    """Whether a visitor whose profile does not authorize them might still be an admin of the owner.

    Gradio keeps only the claims of the ID token, which need not list organisations, or the roles in them.
    """
    if authorized_user(profile):
        return False
    return "orgs" not in profile or any("roleInOrg" not in org for org in _owner_among(profile, "preferred_username"))


def with_role(profile: Mapping[str, Any], token: str) -> dict[str, Any]:
    """`profile` with its role in the owner, as the Hub tells it to the sign-in's token. Unchanged in an outage."""
    try:
        with hub_errors("the check of your role"):
            account = hub().whoami(token)
    except Unreachable:
        return dict(profile)
    except UserError:
        account = {}
    orgs = _owner_among(account, "name")
    return {**profile, "orgs": [{"preferred_username": org["name"], "roleInOrg": org.get("roleInOrg")} for org in orgs]}


def _owner_among(account: Mapping[str, Any], name_key: str) -> list[Mapping[str, Any]]:
    """The Space's owner, if it is one of the account's organisations."""
    return [org for org in account.get("orgs") or () if str(org.get(name_key)).casefold() == space_owner().casefold()]


def _if_allowed(account: Mapping[str, Any], name_key: str) -> str | None:
    owner, name = space_owner().casefold(), str(account.get(name_key) or "")
    trainers = variable("NANOGPT_TRAINERS").casefold().replace(",", " ").split()
    manages_owner = any(org.get("roleInOrg") in ("admin", "write") for org in _owner_among(account, name_key))
    return name if name and (name.casefold() in (owner, *trainers) or manages_owner) else None


def _by_token(token: str) -> str | None:
    if not (token and token.isascii() and token.isprintable()):
        return None
    key = hashlib.sha256(token.encode()).digest()
    checked, name = _known.get(key, (-_TRUST_SECONDS, None))
    if name and time.monotonic() - checked < _TRUST_SECONDS:
        return name
    try:
        with hub_errors("the check of your token"):
            name = _if_allowed(hub().whoami(token), "name")
    except Unreachable:
        if name:
            return name  # an outage must not lock a known user out of Stop
        raise
    except UserError:
        name = None
    _known.pop(key, None)
    if name:
        _known[key] = time.monotonic(), name
    return name
