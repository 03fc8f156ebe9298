"""Who may act. On a Space that is its owner, the admins and writers of an organisation that owns it, and the names
in NANOGPT_TRAINERS. Locally there is no login."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import gradio as gr
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanogpt.api.hub import account_of
from nanogpt.config.files import inherited
from nanogpt.errors import Unreachable, UserError
from nanogpt.web.markup import toasts

LOCAL_USER = "the local user"
_TRUST_SECONDS = 300
_VISITOR_BYTES = 2**16
# What a visitor needs under /gradio_api/ to watch. Events pass, since each handler checks its caller.
_OPEN = {"run", "api", "call", "queue", "heartbeat", "info", "openapi.json", "startup-events", "app_id", "cancel"}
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


def for_owner(handler: Callable[..., Any]) -> Callable[..., Any]:
    """An event for those who may train. `handler` gets the caller's name, and then the inputs."""

    @toasts()
    def checked(profile: gr.OAuthProfile | None, *inputs: Any) -> Any:
        return handler(require_authorized(profile), *inputs)

    return checked


def _role_is_unknown(profile: Mapping[str, Any]) -> bool:
    """Whether a visitor whose profile does not authorize them might still be an admin of the owner.

    Gradio keeps only the claims of the ID token, which need not list organisations, or the roles in them.
    """
    if authorized_user(profile):
        return False
    return "orgs" not in profile or any("roleInOrg" not in org for org in _owner_among(profile, "preferred_username"))


def _with_role(profile: Mapping[str, Any], token: str) -> dict[str, Any]:
    """`profile` with its role in the owner, as the Hub tells it to the sign-in's token. Unchanged in an outage."""
    try:
        account = account_of(token, "the check of your role")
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
        name = _if_allowed(account_of(token, "the check of your token"), "name")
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


class AuthorizedOnly:
    """Gradio lets anyone upload to its cache, read from it, and fill it from a URL named in any event's input.

    This closes all three, and our downloads.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sign_in = scope.get("session", {}).get("oauth_info") or {}
        profile = sign_in.get("userinfo") if sign_in.get("expires_at", 0) > time.time() else None
        if profile and _role_is_unknown(profile):
            profile = await run_in_threadpool(_with_role, profile, sign_in["access_token"])
            scope["session"]["oauth_info"] = sign_in | {"userinfo": profile}  # for the handlers, and the next request
        if scope["type"] != "http" or authorized_user(profile):
            return await self.app(scope, receive, send)
        body = None if _moves_files(scope["path"]) else await _plain_body(Request(scope, receive))
        if body is None:
            return await PlainTextResponse("Sign in as this Space's owner first.", 403)(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self.app(scope, replay, send)


def _moves_files(path: str) -> bool:
    parts = [part for part in path.split("/") if part]
    under_api = parts[parts.index("gradio_api") + 1 :] if "gradio_api" in parts else []
    return "download" in parts or bool(under_api and under_api[0] not in _OPEN)


async def _plain_body(request: Request) -> bytes | None:
    """None unless it is empty, or short JSON that names no file."""
    body, keys = b"", set[str]()
    try:
        async for part in request.stream():
            if len(body := body + part) > _VISITOR_BYTES:
                return None
        json.loads(body or b"0", object_hook=keys.update)
    except (ValueError, RecursionError, ClientDisconnect):
        return None
    return None if "path" in keys else body
