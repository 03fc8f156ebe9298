"""The Hub client, with timeouts, and with errors sorted into transient and permanent."""

import functools
import inspect
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import sleep
from typing import Any

import httpx2
import huggingface_hub
from huggingface_hub import HfApi, errors, file_download, hf_file_system
from huggingface_hub.utils import _http, _xet, disable_progress_bars, hf_raise_for_status

from nanogpt.errors import Remedy, Unreachable, UserError, redact

TIMEOUT = httpx2.Timeout(15, connect=10)  # seconds of silence, however long the whole transfer takes
_WRITE_FACTOR = 3  # the Hub takes longer to answer these requests, which the library does not retry
_WRITES = re.compile(r"/commit/|/super-squash/|^/api/repos/")
_TRANSIENT_STATUSES = (408, 412, 429)  # 412: another commit came first

# `hf_xet` moves large files with an HTTP client of its own, whose retries would hold one call for minutes.
_XET_LIMITS = {"RETRY_MAX_ATTEMPTS": "3", "RETRY_BASE_DELAY": "1s", "CONNECT_TIMEOUT": "10s"}
_XET_STALL_SECONDS = 30  # and as long again for each GB, which the server checks before its last reply
# It tells a cause only in words: in a ConnectionError from an upload, and in a RuntimeError from a download.
_XET_STATUS = re.compile(r"HTTP status (?:client|server) error \((\d+) ?([^)]*)\)")
_XET_NO_REPLY = re.compile(r"error sending request|(?:decoding|request or) response body|cancelled by user")


@functools.cache
def hub() -> HfApi:
    def client_with_timeout() -> httpx2.Client:
        client = _http.default_client_factory()
        client.event_hooks["request"].append(_limit_time)
        client.event_hooks["response"].append(_drop_long_wait)
        _close_only_in_this_process(client)
        return client

    huggingface_hub.set_client_factory(client_with_timeout)
    with suppress(AttributeError):  # a newer library that lacks these private names must still work
        _limit_retries()
    with suppress(AttributeError):
        _limit_xet()
    disable_progress_bars()
    return HfApi()


def _limit_time(request: httpx2.Request) -> None:
    """Set on each request, because calls such as `model_info` pass `timeout=None`, which overrides the client's."""
    asked, factor = request.extensions.get("timeout", {}), _WRITE_FACTOR if _WRITES.search(request.url.path) else 1
    limits = {phase: limit and limit * factor for phase, limit in TIMEOUT.as_dict().items()}
    request.extensions["timeout"] = {phase: asked.get(phase) or limit for phase, limit in limits.items()}


def _drop_long_wait(response: httpx2.Response) -> None:
    """The library would sleep for as long as these headers ask, which is up to 5 minutes, and Stop cannot wake it."""
    if response.is_error and "range" not in response.request.headers:  # a dataset's stream may wait
        for name in ("ratelimit", "retry-after"):
            response.headers.pop(name, None)


def _limit_retries() -> None:
    """`huggingface_hub` has no setting for its five retries. Our callers retry too, in waits that Stop can end.

    A dataset's stream keeps all five, because a run ends when its stream does.
    """
    for name in ("http_backoff", "http_stream_backoff"):
        function = getattr(_http, name)
        inspect.unwrap(function).__kwdefaults__["max_retries"] = 1
        setattr(hf_file_system, name, functools.partial(function, max_retries=5))
    inspect.unwrap(file_download.http_get).__kwdefaults__["_nb_retries"] = 2  # it starts again at 5 when data arrives
    file_download._ETAG_RETRY_TIMEOUT = 15


def _limit_xet() -> None:
    for name, value in _XET_LIMITS.items():
        os.environ.setdefault(f"HF_XET_CLIENT_{name}", value)
    get_session = _xet.get_xet_session
    _xet.get_xet_session = lambda: _XetSession(get_session())


class _XetSession:
    """Ends a transfer that makes no progress.

    `hf_xet`'s own read timeout cannot do that. It includes the time to send a 64 MB block, so a short one would cut
    a slow upload.
    """

    def __init__(self, session: Any) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def new_upload_commit(self, **options: Any) -> Any:
        """Fetches the first token here: `hf_xet` would wait minutes for it, and drop the reason of a refusal."""
        reply = huggingface_hub.get_session().get(
            options["token_refresh_url"], headers=options["token_refresh_headers"]
        )
        hf_raise_for_status(reply)
        grant = reply.json()
        options |= {"endpoint": grant["casUrl"], "token": grant["accessToken"], "token_expiry_unix_secs": grant["exp"]}
        return _watched(self._session.new_upload_commit(**options))

    def new_file_download_group(self, **options: Any) -> Any:
        return _watched(self._session.new_file_download_group(**options))


def _watched(transfer: Any) -> Any:
    threading.Thread(target=_abort_if_stalled, args=[transfer], name="xet watch", daemon=True).start()
    return transfer


def _abort_if_stalled(transfer: Any) -> None:
    from hf_xet import XetTaskState

    last, still_seconds = None, 0
    with suppress(Exception):  # `status` raises the error of a transfer that failed, which its caller gets too
        while (state := transfer.status()) in (XetTaskState.Running, XetTaskState.Finalizing):
            progress = transfer.progress()
            done = (progress.total_bytes_completed, progress.total_transfer_bytes_completed)
            is_awaited = state == XetTaskState.Finalizing  # until then, its caller may still be adding files
            last, still_seconds = done, still_seconds + 1 if is_awaited and done == last else 0
            if still_seconds > _XET_STALL_SECONDS * (1 + progress.total_bytes / 1e9):
                transfer.abort()
            sleep(1)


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
                    f"The Hub refused {what}, because it is gated.",
                    Remedy(
                        "Sign in and accept its licence on $page. Then check that $token belongs to that account.",
                        page=_gated_page(cause),
                    ),
                ) from error
            if reply := _error_reply(cause):
                status, reason = reply
                if status >= 500 or status in _TRANSIENT_STATUSES:
                    raise Unreachable(f"The Hub cannot serve {what} now (HTTP {status}).") from error
                remedy = Remedy("Check the name, and that $token has access to it.")
                if re.search(r"storage (limit|quota)", reason, re.IGNORECASE):
                    remedy = Remedy("Free some of the account's storage, such as by deleting an old run.")
                raise UserError(f"The Hub refused {what} (HTTP {status}: {redact(reason)}).", remedy) from error
            is_transport = isinstance(cause, httpx2.TransportError | ConnectionError | TimeoutError)
            if is_transport or _XET_NO_REPLY.search(str(cause)):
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
