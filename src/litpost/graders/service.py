"""JSON over HTTP, with bounded concurrency, a deadline on each request, and retries."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from litpost.errors import require, require_count

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 120.0
_MOST_IN_A_ROW, _SHORTEST_KEY = 8, 12
_slots: WeakKeyDictionary["Service", tuple[asyncio.AbstractEventLoop, asyncio.Semaphore]] = (
    WeakKeyDictionary()
)


class ServiceError(Exception):
    """`pause` is None if trying again cannot help, and otherwise the least time to wait."""

    def __init__(self, message: str, pause: float | None = None) -> None:
        super().__init__(message)
        self.pause = pause


class Service:
    def __init__(
        self, url: str, key_variable: str | None, concurrency: int, timeout: float, attempts: int
    ) -> None:
        parts = urlsplit(url)
        require(
            parts.scheme in ("http", "https") and parts.hostname, f"url must start with http; got {url!r}."
        )
        require(
            not (parts.username or parts.query),
            "url must have no login or query, which could be a key. Name a variable with key_variable.",
        )
        require(
            key_variable is None or os.environ.get(key_variable),
            "key_variable must be the name of an environment variable that is set.",
        )
        self.url, self.key_variable = url.rstrip("/"), key_variable
        require(
            self._key.isascii() and self._key.isprintable(), "The key holds characters that no header can."
        )
        require_count("concurrency", concurrency)
        require_count("attempts", attempts)
        require(timeout > 0, f"timeout must be above 0; got {timeout}.")
        self.concurrency, self.timeout, self.attempts = concurrency, timeout, attempts

    async def post_all(self, path: str, payloads: Sequence[Any]) -> list[Any]:
        """Each answer, or its `ServiceError`. Once the service seems down, waiting ones are not sent."""
        import httpx
        import tenacity

        in_a_row: list[ServiceError] = []  # Requests that used up their attempts, since the last answer.

        def pause(state: Any) -> float:
            return max(state.outcome.exception().pause, _FIRST_PAUSE * 2 ** (state.attempt_number - 1))

        async def post(client: httpx.AsyncClient, payload: Any) -> Any:
            retrying = tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception(lambda error: getattr(error, "pause", None) is not None),
                wait=pause,
                stop=tenacity.stop_after_attempt(self.attempts),
                reraise=True,
            )
            async with self._slot():  # Held through the pauses, which eases the load.
                if len(in_a_row) >= _MOST_IN_A_ROW:
                    return in_a_row[0]
                try:
                    answer: Any = await retrying(self._post, client, path, payload)
                except ServiceError as error:
                    in_a_row.extend([error] * (error.pause is not None))
                    return error
                in_a_row.clear()
                return answer

        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        async with httpx.AsyncClient(
            headers=headers, timeout=None, limits=httpx.Limits(max_connections=None)
        ) as client:
            return await asyncio.gather(*(post(client, payload) for payload in payloads))

    async def _post(self, client: Any, path: str, payload: Any) -> Any:
        import httpx

        url = self.url + path
        try:
            async with asyncio.timeout(self.timeout):  # httpx's own would let an answer trickle for ever.
                response = await client.post(url, json=payload)
        except TimeoutError:
            raise ServiceError(f"{url} gave no answer within {self.timeout:g} s", 0) from None
        except httpx.HTTPError as error:
            raise ServiceError(f"{url} could not be reached ({type(error).__name__}: {error})", 0) from None
        except (TypeError, ValueError) as error:
            raise ServiceError(f"the request cannot be written as JSON ({error})") from None
        # A short key is a placeholder, such as EMPTY, and may be a word of the verdict.
        is_hidden = self._key and (len(self._key) >= _SHORTEST_KEY or not response.is_success)
        text = response.text.replace(self._key, "KEY") if is_hidden else response.text
        if not response.is_success:
            wait = _retry_after(response.headers.get("Retry-After", ""))
            may_pass = (
                response.status_code in (408, 429) or response.is_server_error
            ) and wait <= _LONGEST_PAUSE
            raise ServiceError(
                f"{url} answered {response.status_code}: {text:.200}", wait if may_pass else None
            )
        try:
            return json.loads(text)
        except ValueError:
            raise ServiceError(f"{url} answered with something other than JSON: {text!r:.200}", 0) from None

    @property
    def _key(self) -> str:
        return os.environ[self.key_variable].strip() if self.key_variable else ""

    def _slot(self) -> asyncio.Semaphore:
        """One for all the graders that share this service."""
        loop = asyncio.get_running_loop()
        if self not in _slots or _slots[self][0] is not loop:
            _slots[self] = loop, asyncio.Semaphore(self.concurrency)
        return _slots[self][1]


def _retry_after(header: str) -> float:
    """Seconds, or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0
