"""HTTP to a model's server, with timeouts and retries."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import urlsplit

import httpx2
import tenacity

from ..core.terminal import printable

KEY = "GKD_PLUS_API_KEY"
_backoff = tenacity.wait_exponential_jitter(initial=0.25, max=20, jitter=0.25)


class ServerError(ConnectionError):
    """A server that stays away, refuses a request, or gives a reply that cannot be used."""

    status: int | None = None


def checked_url(url: str) -> str:
    """The messages leave the address out, since it may hold a secret."""
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError(f"A server's address is stored with the run, so it cannot hold a key or a query. Set {KEY}.")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:  # A bad port raises here.
        raise ValueError("A server's address must start with http:// or https://, such as http://localhost:8000.")
    return url.rstrip("/")


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, httpx2.HTTPStatusError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, httpx2.TransportError) and not isinstance(error, httpx2.LocalProtocolError)


class Client:
    """Threads may share it. A request is tried again and again until `patience` seconds have passed."""

    def __init__(
        self,
        url: str,
        patience: float,
        teacher_id: str | None = None,
        is_only_server: bool = True,
        variable: str | None = None,
    ) -> None:
        """The key without a teacher's id does not say whose it is, so one of several servers never gets it.

        `variable` names another one that holds the key.
        """
        self.url, self.patience = checked_url(url), patience
        self.given_up = threading.Event()  # While it is set, a request that fails is not tried again.
        self.after_outage: Callable[[], object] = lambda: None  # It raises if the server is no longer the same.
        self._variable = f"{KEY}_{re.sub(r'[^A-Z0-9]', '_', teacher_id.upper())}" if teacher_id else KEY
        if is_only_server and not os.environ.get(self._variable):
            self._variable = KEY
        if variable is not None:
            if not os.environ.get(variable):  # It may be the key itself, so the message leaves it out.
                raise ValueError("`api_key_env` must be the name of an environment variable that is set.")
            self._variable = variable
        self._key = os.environ.get(self._variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError(f"The key in {self._variable} holds a character that cannot be sent. Copy it again.")
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(patience, connect=min(patience, 10)),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
        )

    def request(
        self, path: str, body: Mapping[str, Any] | None = None, patience: float | None = None
    ) -> httpx2.Response:
        """A POST of `body`, or a GET without one."""
        patience = self.patience if patience is None else min(patience, self.patience)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_passing),
            stop=tenacity.stop_after_delay(patience) | tenacity.stop_when_event_set(self.given_up),
            wait=lambda state: min(_pause(state), max(0, patience - (state.seconds_since_start or 0))),
            sleep=self._sleep,
            reraise=True,
        )
        method = "GET" if body is None else "POST"
        try:
            reply = retrying(lambda: self._http.request(method, self.url + path, json=body).raise_for_status())
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
            hint = f" Put its key into the environment variable {self._variable}." if status in (401, 403) else ""
            raise self.error(
                f"answered {path} with {status}: {self._hidden(error.response.text)[:300]}{hint}", status
            ) from None
        except httpx2.HTTPError as error:
            raise self.error(
                f"has not answered {path} in {patience:g} seconds of trying ({type(error).__name__}: {error}). Check "
                "that it is running, and that this machine can reach it."
            ) from None
        if body is not None and retrying.statistics["attempt_number"] > 1:
            self.after_outage()
        return reply

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """For the code that takes a reply apart."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise self.error(f"gave a reply to {path} that cannot be used ({type(error).__name__}: {error}).") from None

    def error(self, what: str, status: int | None = None) -> ServerError:
        error = ServerError(printable(f"The server at {self.url} {self._hidden(what)}"))
        error.status = status
        return error

    def _hidden(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def _sleep(self, seconds: float) -> None:
        self.given_up.wait(seconds)


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = error.response.headers.get("Retry-After", "") if isinstance(error, httpx2.HTTPStatusError) else ""
    return max(_backoff(state), _seconds(asked))


def _seconds(retry_after: str) -> float:
    """That header holds a number or a date."""
    if date := parsedate_tz(retry_after):
        return mktime_tz(date) - time.time()
    return float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else 0.0
