"""The Hub client, with timeouts, and with errors sorted into transient and permanent."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
import huggingface_hub
from huggingface_hub import HfApi, errors
from huggingface_hub.utils import disable_progress_bars
from huggingface_hub.utils._http import default_client_factory

from nanogpt.errors import Unreachable, UserError, redact

TIMEOUT = httpx2.Timeout(120, connect=10)
_TRANSIENT_STATUSES = (408, 412, 429)  # 412: another commit came first

# `hf_xet` moves large files with an HTTP client of its own, whose retries would hold one call for minutes. Its read
# timeout stays at 300 s, because that also covers sending a 64 MB block on a slow line.
_XET_LIMITS = {"RETRY_MAX_ATTEMPTS": "3", "RETRY_BASE_DELAY": "1s", "CONNECT_TIMEOUT": "10s"}
# It tells a cause only in words: in a ConnectionError from an upload, and in a RuntimeError from a download.
_XET_STATUS = re.compile(r"HTTP status (?:client|server) error \((\d+) ?([^)]*)\)")
_XET_NO_REPLY = re.compile(r"error sending request|error decoding response body|request or response body error")


@functools.cache
def hub() -> HfApi:
    def client_with_timeout() -> httpx2.Client:
        client = default_client_factory()
        client.event_hooks["request"].append(_limit_time)
        _close_only_in_this_process(client)
        return client

    for name, value in _XET_LIMITS.items():
        os.environ.setdefault(f"HF_XET_CLIENT_{name}", value)
    huggingface_hub.set_client_factory(client_with_timeout)
    disable_progress_bars()
    return HfApi()


def _limit_time(request: httpx2.Request) -> None:
    """Set on each request, because calls such as `model_info` pass `timeout=None`, which overrides the client's."""
    asked = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: asked.get(phase) or limit for phase, limit in TIMEOUT.as_dict().items()}


def _close_only_in_this_process(client: httpx2.Client) -> None:
    """`huggingface_hub` closes its client in every forked child.

    That takes the connection pool's lock, and so waits for ever if one of the parent's threads held it at the fork.
    """
    close, pid = client.close, os.getpid()
    client.close = lambda: close() if os.getpid() == pid else None  # type: ignore[method-assign]


def page_of(repo: str) -> str:
    return f"{hub().endpoint}/{repo}"


@contextmanager
def hub_errors(what: str) -> Iterator[None]:
    """Raise `Unreachable` if trying again may help, and `UserError` if the Hub refused."""
    hub()
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        for cause in _causes(error):
            if isinstance(cause, errors.GatedRepoError):
                raise UserError(
                    f"The Hub refused {what}, because it is gated. Sign in and accept its licence on "
                    f"{_gated_page(cause)}. Then set HF_TOKEN to a token of that account; on a Space, as a secret."
                ) from error
            if reply := _error_reply(cause):
                status, reason = reply
                if status >= 500 or status in _TRANSIENT_STATUSES:
                    raise Unreachable(f"The Hub cannot serve {what} now (HTTP {status}).") from error
                raise UserError(
                    f"The Hub refused {what} (HTTP {status}: {redact(reason)}). "
                    "Check the name, and that HF_TOKEN is a token with access to it."
                ) from error
            if isinstance(cause, httpx2.TransportError | ConnectionError | TimeoutError) or _XET_NO_REPLY.search(
                str(cause)
            ):
                raise Unreachable(f"The Hub cannot be reached for {what} ({type(cause).__name__}).") from error
        if any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in _causes(error)):
            raise Unreachable(f"The Hub cannot be reached for {what}.") from error
        raise


def _error_reply(error: BaseException) -> tuple[int, str] | None:
    """The HTTP status and its reason, if a server answered."""
    if isinstance(error, errors.HfHubHTTPError | httpx2.HTTPStatusError):
        return error.response.status_code, getattr(error, "server_message", None) or error.response.reason_phrase
    found = _XET_STATUS.search(str(error))
    return (int(found[1]), found[2]) if found else None


def _gated_page(error: errors.GatedRepoError) -> str:
    found = re.match(r"/(?:api/)?(?:models/)?((?:datasets/)?[\w.-]+/[\w.-]+)", error.response.url.path)
    return page_of(found[1]) if found else "its page"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The libraries wrap the HTTP error in errors of their own."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
