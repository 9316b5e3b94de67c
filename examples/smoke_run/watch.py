"""Watches the checks' requests from outside: their failures and their silence."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from lesson_kit.common import show

from agent import AgentError, Client

MAX_FAULTS = 4  # someone is waiting, so the checks give up long before the agent would


class Watch:
    """Becomes a client's `on_event`, shows its notices, and ends a long row of failures."""

    def __init__(self, tells_context: bool) -> None:
        self.tells_context = tells_context  # whether to show the notice on Ollama's small context
        self.faults = 0  # in a row
        self.notice = ""

    def attach_to(self, client: Client) -> None:
        client.on_event = self.on_event
        client.http.event_hooks["response"].append(self.on_response)

    def on_response(self, response: httpx.Response) -> None:
        response.headers.pop("Retry-After", None)  # it may ask for hours
        # Two failures pass by themselves: llama-server is loading, or an option must be left out.
        is_loading = response.status_code == 503 and b"loading" in response.read().lower()
        if is_loading or response.status_code in (400, 422):
            self.faults = 0

    def on_event(self, kind: str, data: Any) -> None:
        if kind == "reply":
            self.faults = 0
        elif kind == "notice":
            self.notice = data
            if self.tells_context or "OLLAMA_CONTEXT_LENGTH" not in data:
                show(kind, data)
        elif kind == "fault":
            self.faults += 1
            if self.faults == MAX_FAULTS:
                self.faults = 0
                raise AgentError(f"Gave up after {MAX_FAULTS} failures like this: {self.notice}")


@contextmanager
def showing_the_wait(client: Client) -> Iterator[None]:
    """A server on a CPU is silent while it loads the model, which looks like a hang."""
    started, is_over = time.monotonic(), threading.Event()
    warning = " A CPU may need minutes." if client.is_local else ""

    def remind() -> None:
        pause = 3
        while not is_over.wait(pause):
            waited, pause = time.monotonic() - started, 15
            show("notice", f"Waiting for the model ({waited:.0f} s).{warning}")

    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
