"""The bytes behind a URL."""

import concurrent.futures
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import requests
from urllib3 import Retry

Check = Callable[[str], None]
SILENCE_SECONDS, DEADLINE_SECONDS = 30, 120
_RETRY = Retry(3, connect=1, backoff_factor=0.5, status_forcelist=[429, *range(500, 600)], raise_on_status=False)


def is_url(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://", "data:"))


def is_data_url(source: str) -> bool:
    return source[:5].lower() == "data:"


class _Checked(requests.adapters.HTTPAdapter):
    def __init__(self, check: Check) -> None:
        super().__init__(max_retries=_RETRY)
        self.check = check

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        self.check(request.url)
        return super().send(request, **options)


def read(url: str, max_bytes: int, check: Check = lambda url: None) -> bytes:
    """It stops soon after `max_bytes`. Raises `OSError` or `ValueError`, as `check` may for any URL on the way."""
    if is_data_url(url):
        with urllib.request.urlopen(url) as reply:
            return reply.read()
    # A server can send its headers a byte at a time, or ask for a long wait, and no timeout of a socket ends that.
    future: Future[bytes] = Future()
    threading.Thread(target=_fulfil, args=(future, url, max_bytes, check), daemon=True).start()
    if not concurrent.futures.wait([future], DEADLINE_SECONDS).done:
        raise TimeoutError(f"it took more than {DEADLINE_SECONDS} seconds")
    return future.result()


def _fulfil(future: "Future[bytes]", url: str, max_bytes: int, check: Check) -> None:
    try:
        future.set_result(_download(url, max_bytes, check, time.monotonic() + DEADLINE_SECONDS))
    except Exception as error:
        future.set_exception(error if isinstance(error, OSError | ValueError) else OSError(error))


def _download(url: str, max_bytes: int, check: Check, deadline: float) -> bytes:
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, _Checked(check))
        with session.get(url, headers={"User-Agent": "optimum-ext"}, timeout=SILENCE_SECONDS, stream=True) as reply:
            if not reply.ok:
                raise OSError(f"HTTP Error {reply.status_code}: {reply.reason}")
            data = bytearray()
            while len(data) <= max_bytes and (piece := reply.raw.read1(1 << 16, decode_content=True)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took more than {DEADLINE_SECONDS} seconds")
                data += piece
            return bytes(data)
