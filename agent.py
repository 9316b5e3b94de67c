# SPDX-License-Identifier: MIT-0
"""A coding agent in one file: it reads an issue and leaves a patch.

    issue --> THINK -- calls --> ACT --> OBSERVE --+
               ^ |                                 |
               | +-- DONE --> CHECK --> patch      |
               |                | objection        |
               +----------------+------------------+

    export OPENAI_BASE_URL=... OPENAI_API_KEY=... OPENAI_MODEL=...
    python agent.py --task-file TASK.md --workspace path/to/repository

It runs commands that a model wrote, with your permissions. It is no sandbox.

The first half is four pieces: a ReAct while-loop (Loop), a 413 trimmer (Trimmer), a streaming
client (Client and Replies) and a tool layer (Tools). Cut the file off before Git, and what remains
is a general agent to import. Each section's opening paragraph says what it needs, and
examples/take_piece.py prints sections as a file of their own. Git, Backup and Solve make it a
coding agent, and Contest holds all that `--source-only` adds.
"""

from __future__ import annotations

import argparse
import codecs
import fnmatch
import functools
import hashlib
import heapq
import inspect
import itertools
import json
import linecache
import os
import re
import shlex
import shutil
import signal
import ssl
import stat
import subprocess
import sys
import tempfile
import threading
import time
import unicodedata
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    IO,
    Any,
    Literal,
    NamedTuple,
    Protocol,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import httpx

# The defaults are the limits of the AgentScore contest, for which this agent was written.
TIME_LIMIT = 600  # seconds
MEMORY_LIMIT = 2048  # MiB

MAX_OUTPUT = 16_000  # Every later turn pays again for the characters of a result.
# The model is shown this in place of the API key. The random part keeps it out of honest text.
KEY_MASK = f"HIDDEN_KEY_{os.urandom(4).hex()}"
# This stands where a long text was cut. Its number tells the model from which line to read on.
CLIP_MARK = "[... the text breaks off in line {}, and its middle is left out ...]"
KEYS: set[str] = set()  # Each `Client` adds its key, so that whatever cuts a text can mask it.

Json = dict[str, Any]
Messages = list[Json]
OnEvent = Callable[[str, Any], None]


class AgentError(Exception):
    """What ends the run, in one line for the user."""


class TooLarge(AgentError):
    """The server wants a shorter history."""


class Refused(AgentError):
    """The server will not take this history, and its words do not tell us why."""


def clip(text: str, limit: int = MAX_OUTPUT) -> str:
    """Keep the head and the tail of a long text, since a command's verdict is at its end."""
    text = hide_keys(text)  # After the cut, a part of a key could no longer be recognised.
    if len(text) <= limit + 200:  # The margin keeps a clipped text from being clipped again.
        return text
    head, tail = text[: limit // 2], text[-limit // 2 :]
    mark = CLIP_MARK.format(head.count("\n") + 1)
    return f"{head}\n{mark}\n{tail}"


def as_text(content: str | list[Json]) -> str:
    """A message's content is a text, or a list of parts."""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def is_secret(key: str) -> bool:
    """A local server takes any word for a key, such as "ollama". Twenty letters are no word."""
    return len(key) >= (20 if key.isalpha() else 8)


def hide_keys(text: str) -> str:
    for key in filter(is_secret, list(KEYS)):
        text = text.replace(key, KEY_MASK)
    return text


def is_looping(text: str) -> bool:
    """Whether a model's text ends by repeating itself. If it read that back, it would go on."""
    ending_recurs = text.count(text[-200:]) > 3
    # A loop that varies a little, such as a numbered one, still compresses far better than prose.
    tail = text[-4000:].encode(errors="replace")
    return ending_recurs or len(zlib.compress(tail)) < len(tail) / 10


# ==== Loop ========================================================================================
# The ReAct loop: the model reasons, its calls are run, and it sees what came of them. The list of
# messages is all that it remembers. Servers bill little for a prefix that they have seen, so the
# list only grows, until a server refuses it, as with HTTP 413. Then the trimmer shortens it.
# A broken reply, one that is cut off, empty or unreadable, goes back with a note. This section
# needs Trimmer and Tools, and is handed a `Client` and some functions. The messages look like this:
#
#   {"role": "user", "content": "Which files are here?"}
#   {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", "type": "function",
#       "function": {"name": "bash", "arguments": '{"command": "ls"}'}}]}
#   {"role": "tool", "tool_call_id": "c1", "content": "calc.py"}
#   {"role": "assistant", "content": "Only calc.py."}

IDLE_WARNING = 3  # Two turns that bring nothing new may be a second look, but three are a rut.
IDLE_LIMIT = 12  # After this many, no warning will help.
MAX_CARRIED = 4_000  # This many characters of a lost thought are enough to go on from.

IDLE_NOTE = "Your last turns brought nothing new. Try something different."
BROKEN_NOTE = """Your reply hit the output limit, was empty, or held a call that was not valid \
JSON; that part was not run. Think less and take one small action now, or give your final answer. \
Write long text in smaller pieces."""
WITHHELD_NOTE = "[The call was run, but the server refused its result. Ask for a smaller part.]"
FORGOTTEN_NOTE = "\n[Your earlier calls were run, but cannot be shown. Look before you act again.]"


@dataclass
class Result:
    status: str  # success, failed, max_attempts, timeout or interrupted
    answer: str  # the model's last word, or why there is none
    ok: bool = False  # whether there is something to use: an answer, or from `solve` a patch
    changed: list[str] = field(default_factory=list)
    undo: str = ""  # a shell command that takes the patch back


@dataclass
class Agent:
    """A model that calls tools until it has an answer."""

    client: Client
    tools: Sequence[Tool | Callable[..., object]] = ()
    system: str = ""
    review: Callable[[str], str] = lambda answer: ""  # An objection sends the answer back.
    footer: Callable[[], str] = lambda: ""  # What it returns is added to each result or note.
    max_turns: int = sys.maxsize
    messages: Messages = field(default_factory=list)

    def __post_init__(self) -> None:
        self._refusals = 0  # how often the server has refused the history without telling us why
        if self.system and not self.messages:
            self._add("system", self.system)

    def run(self, task: str) -> Result:
        """Work until the model answers. A second call continues the conversation."""
        question = self._say(task)
        progress = Progress(self.max_turns)
        while not progress.reason_to_stop():
            reply = self._think(question)  # THINK
            outcomes = [self._act(call) for call in reply.calls]  # ACT
            if reply.is_broken:
                note = note_on_broken(reply)
            elif reply.calls:
                note = ""
            else:
                note = self.review(reply.text)  # CHECK
                if not note:
                    return Result("success", reply.text, ok=True)
            warning = progress.count_turn(outcomes, note)
            self._observe(reply, note + warning)  # OBSERVE
        return Result("failed", progress.reason_to_stop())

    def _think(self, question: Json) -> Reply:
        """Get the model's next reply, and remember it if it holds a call or a whole answer."""
        while True:
            try:
                reply = self.client.complete(self.messages, list(map(as_tool, self.tools)))
                break
            except TooLarge as refusal:
                self._trim(question, refusal)
            except Refused as refusal:
                self._refusals += 1
                if self._refusals % 2 == 1:  # There are two likely causes, which we try in turn.
                    self._withhold_newest_results(refusal)
                else:
                    self._forget_old_turns(question, refusal)
        if reply.calls or not reply.is_broken:
            self._add(**reply.message)
        return reply

    def _act(self, call: Call) -> str:
        """Run a call and answer it in the history. Return an account of it and its result."""
        self.client.on_event("call", vars(call))
        tools = {tool.schema["name"]: tool for tool in map(as_tool, self.tools)}
        try:
            if call.name not in tools:
                raise ValueError(f"no tool {call.name!r}; the tools are {list(tools)}")
            refuse_our_marks(str(call.arguments))
            output = tools[call.name].call(call.arguments)
        except Exception as error:  # Whatever a tool returns or raises is text for the model.
            self.client.on_event("fault", "call")
            output = clip(f"{type(error).__name__}: {error}")
        self._add("tool", output + self.footer(), tool_call_id=call.id)
        return f"{call.name} {json.dumps(call.arguments, sort_keys=True)}: {output}"

    def _observe(self, reply: Reply, note: str) -> None:
        """Tell the model what else came of its turn. `_act` has given it the calls' results."""
        if not reply.calls:
            self._say(note + self.footer())
        elif note:
            # Some servers refuse a user message after a tool's, so the note joins the result.
            self.messages[-1]["content"] += f"\n{note}"
            self.client.on_event("notice", note)

    def _trim(self, question: Json, refusal: AgentError) -> None:
        try:
            self.messages[:] = trim(self.messages, question)
        except TooLarge as dead_end:
            raise TooLarge(f"{refusal}. {dead_end}") from None
        self.client.on_event("fault", "context")
        self.client.on_event("notice", f"{refusal}. Shortened the history.")

    def _withhold_newest_results(self, refusal: Refused) -> None:
        """A content filter may object to them, since they alone were never accepted."""
        self.client.on_event("notice", f"{refusal}. Trying without the newest results.")
        for message in turns_of(self.messages)[-1]:
            if message["role"] == "tool":
                message["content"] = WITHHELD_NOTE

    def _forget_old_turns(self, question: Json, refusal: Refused) -> None:
        """The history may be too large after all."""
        try:
            self._trim(question, refusal)
        except TooLarge:  # So little is left that the server must object to the last turn itself.
            last_turn = turns_of(self.messages)[-1]
            if question in last_turn:
                raise
            del self.messages[-len(last_turn) :]
            question["content"] += FORGOTTEN_NOTE

    def _say(self, text: str) -> Json:
        """Add a user message, after whatever a server wants to see before one."""
        # Every call needs a result, even if Ctrl-C ended the last run before it had one.
        for call in unanswered_calls(self.messages):
            self._add("tool", "[interrupted]", tool_call_id=call["id"])
        # The user and the model must take turns.
        if self.messages and self.messages[-1]["role"] in ("user", "tool"):
            self._add("assistant", "(no answer yet)")
        return self._add("user", text)

    def _add(self, role: str, content: str, **fields: Any) -> Json:
        message = {"role": role, "content": self.client.hide_key(content), **fields}
        self.messages.append(message)
        self.client.on_event("message", message)
        return message


@dataclass
class Progress:
    """Counts a run's turns. One is idle if an earlier one had the same calls and results."""

    max_turns: int
    turns: int = 0
    idle_turns: int = 0  # in a row
    seen: set[str] = field(default_factory=set)

    def count_turn(self, outcomes: list[str], note: str) -> str:
        """Return a warning for the model if it is in a rut."""
        if note.startswith(BROKEN_NOTE):  # All broken replies count as the same.
            note = BROKEN_NOTE
        summary = "\n".join(outcomes) or note  # A turn without calls is known by its note.
        self.turns += 1
        self.idle_turns = self.idle_turns + 1 if summary in self.seen else 0
        self.seen.add(summary)
        return f"\n{IDLE_NOTE}" if self.idle_turns >= IDLE_WARNING else ""

    def reason_to_stop(self) -> str:
        if self.idle_turns >= IDLE_LIMIT:
            return f"{self.idle_turns} turns in a row brought nothing new."
        return f"No answer in {self.max_turns} turns." if self.turns >= self.max_turns else ""


def refuse_our_marks(arguments: str) -> None:
    """In a file, either of our marks would take the place of what it stands for."""
    if KEY_MASK in arguments:
        raise ValueError(f"not run: {KEY_MASK} only stands for a secret. Leave that alone.")
    before_number, after_number = map(re.escape, CLIP_MARK.split("{}"))
    if re.search(rf"{before_number}\d+{after_number}", arguments):
        raise ValueError("not run: you were shown this text without its middle. Change only parts.")


def note_on_broken(reply: Reply) -> str:
    """A broken reply without a call is not kept in the history, so the note carries its thought."""
    thought = reply.reasoning + reply.text
    if reply.calls or not thought or is_looping(thought):
        return BROKEN_NOTE
    # The thought goes back as plain text, because a gateway may drop a reasoning field.
    return f"{BROKEN_NOTE} You had got this far:\n...{thought[-MAX_CARRIED:]}"


def unanswered_calls(messages: Messages) -> list[Json]:
    last_turn = turns_of(messages)[-1]
    answered = [message.get("tool_call_id") for message in last_turn]
    calls = [call for message in last_turn for call in message.get("tool_calls") or []]
    return [call for call in calls if call["id"] not in answered]


# ==== Trimmer =====================================================================================
# The 413 trimmer: messages go in, and fewer or shorter ones come out. Call it each time that the
# server finds a request too large. It forgets whole turns, so no call is parted from its result.
# The last turn only shrinks, because a model that cannot see that it has acted acts again. This
# section needs only the head.

FEW_WORDS = 80  # This many characters of a result still say whether the call worked.
NOTHING_TO_TRIM = """Nothing more can be left out: shorten the task or, since the reply takes room \
too, lower max_tokens, as with --option max_tokens=N."""


def trim(messages: Messages, question: Json | str | None = None) -> Messages:
    """Return a shorter history with the same opening and latest question, or raise `TooLarge`.

    The question is the last user message. A loop that adds notes in that role passes the real one.
    """
    questions = questions_to_keep(messages, question)
    opening, *turns = turns_of(messages)
    kept = without_old_turns(turns, questions)
    if kept != turns:
        return opening + [message for turn in kept for message in turn]

    rest = messages[len(opening) :]
    for shrink in (halved, emptied):
        shorter = [message if message in questions else shrink(message) for message in rest]
        if shorter != rest:
            return opening + shorter
    raise TooLarge(NOTHING_TO_TRIM)


def questions_to_keep(messages: Messages, question: Json | str | None) -> Messages:
    from_user = [message for message in messages if message["role"] == "user"]
    if not from_user:
        return []
    task = from_user[0]
    latest = from_user[-1]
    for message in from_user:
        if question in (message, message["content"]):
            latest = message
    return [task, latest]


def turns_of(messages: Messages) -> list[Messages]:
    """Split the history into its opening, and then each reply with what answered it."""
    turns: list[Messages] = [[]]
    for message in messages:
        if message["role"] == "assistant":
            turns.append([])
        turns[-1].append(message)
    return turns


def without_old_turns(turns: list[Messages], questions: Messages) -> list[Messages]:
    """Three quarters go at once, since each trim costs the server's cache."""
    needed = {len(turns) - 1}
    for question in questions:  # If it was asked twice, the later turn is enough.
        places = [n for n, turn in enumerate(turns) if question in turn]
        needed.update(places[-1:])
    others = [n for n in range(len(turns)) if n not in needed]
    newest_quarter = others[len(others) - len(others) // 4 :]
    needed.update(newest_quarter)
    return [turn for n, turn in enumerate(turns) if n in needed]


def halved(message: Json) -> Json:
    return message | {name: clip(text, len(text) // 2) for name, text in texts_of(message)}


def emptied(message: Json) -> Json:
    """The message with a few words of each text, and with calls that have lost their arguments."""
    message = message | {name: text[:FEW_WORDS] for name, text in texts_of(message)}
    if calls := message.get("tool_calls"):
        empty = {"arguments": "{}"}
        message["tool_calls"] = [call | {"function": call["function"] | empty} for call in calls]
    return message


def texts_of(message: Json) -> Iterator[tuple[str, str]]:
    for name in ("content", "reasoning", "reasoning_content"):
        if message.get(name):
            yield name, as_text(message[name])


# ==== Client ======================================================================================
# The streaming client: messages go in, and one valid reply comes out. Servers stall, refuse and
# break off, each in its own words, so a failure is simply tried again. `Client` only sends.
# `Recovery` judges each failure, and knows these exceptions:
#
#   too large         `TooLarge` is raised, for the caller to trim the history.
#   wrong set-up      The key, the URL or the model is wrong. `AgentError` is raised, with advice.
#   wrong field       The request is invalid twice. A field that was never accepted is left out.
#   wrong history     It stays invalid. `Refused` is raised, for the caller to leave something out.
#   out of patience   `AgentError` is raised, with the server's words.
#
# This section needs the next one, Replies.

MAX_BODY = 4 * 2**20  # The contest takes no request of more bytes.
DEFAULT_OPTIONS: Json = {  # Those that the fewest servers take come last.
    "max_tokens": 4096,
    "temperature": 0.2,
    "stream_options": {"include_usage": True},
    "reasoning_effort": "high",
}
OVERFLOW_WORDS = (
    r"(?i)(prompt|input|request|body)( is)? too (long|large)"
    r"|context.?(length|size|window)"
    r"|no user query"  # Ollama has cut the prompt so far that the task is gone.
)
# A 429 may speak of tokens and windows without meaning an overflow, so only these words count.
OVER_ALLOWANCE_WORDS = r"(?i)request( is)? too large"
# A chat template runs inside the server, so its complaint about a request comes as a 500. The word
# "template" alone proves nothing, since an error may quote a call on django/template.
TEMPLATE_WORDS = r"(?i)jinja (exception|template)|chat.template|reasoning.effort|unsupported param"
SPENT_WORDS = r"(?i)quota|usage limit|balance|credit|per.day"  # Such a 429 lasts for hours.
ADVICE = {  # What to tell the user when the first request fails with these words.
    r"^HTTP 401": "Check OPENAI_API_KEY",
    r"CERTIFICATE_VERIFY": "To trust a private certificate, name its file in SSL_CERT_FILE",
    r"^Cannot connect": "Check OPENAI_BASE_URL ({url}); for Ollama, run `ollama serve`",
    r"support tool": "Set OPENAI_MODEL to a model that can call tools",
    r"(?i)model.*not (found|exist)": "Check OPENAI_MODEL; for Ollama, run `ollama pull {model}`",
    r"^HTTP (3|40[45])|^<|endpoint or method": "Check OPENAI_BASE_URL ({url}) and its /v1",
    r"^HTTP 40[23]": "Check the account's balance and rights",
}
CONTEXT_NOTICE = """Ollama holds only {} tokens, so old turns will soon be dropped. Raise its \
context length: in the app's settings on a Mac, or on Linux with `sudo systemctl edit ollama`, \
adding Environment="OLLAMA_CONTEXT_LENGTH=32768" under [Service], and then restarting it."""
STALLED = 408  # A server that has gone silent is given the status of a time-out.
DROPPED = "The reply broke off without a finish reason"
LOCAL_URL = r"(?i)\w+://(localhost|127\.[\d.]+|0\.0\.0\.0|\[::1\])([:/?]|$)"

# The long waits are shares of a client's patience. The seconds are those of the default, 600.
SILENCE_SHARE = 1 / 8  # A model may be silent for 75 s while it writes a long call.
FIRST_REPLY_SHARE = 1 / 10  # A server that only fails for its first 60 s will hardly recover.
RETRY_SHARE = 1 / 20  # We wait 30 s at most between two tries, though a server may ask for hours.
INVALID_SHARE = 1 / 50  # An outage can look like an invalid request, so we doubt that for 12 s.
BLANK_SHARE = 1 / 200  # A blank reply is likely a gateway in trouble, which gets 3 s of rest.


@dataclass
class Failure(Exception):
    words: str
    status: int = 0  # the HTTP status, if the server refused
    retry_after: float = 0  # the seconds that the server asks us to wait


@dataclass
class Tries:
    """What has gone wrong so far in asking for one reply."""

    started: float
    failures: list[Failure] = field(default_factory=list)
    on_trial: list[str] = field(default_factory=list)  # the fields that we now try to do without
    drops_in_a_row: int = 0  # the latest failures that were dropped streams

    def seconds(self) -> float:
        return time.monotonic() - self.started


@dataclass(eq=False, repr=False)  # A generated repr would show the key.
class Client:
    """A streaming Chat Completions client."""

    base_url: str
    model: str
    api_key: str = ""
    patience: float = TIME_LIMIT  # the seconds to go on retrying
    on_event: OnEvent = lambda kind, data: None
    options: Json = field(default_factory=dict)  # A value of None leaves a default out.

    def __post_init__(self) -> None:
        self.api_key = self.api_key.strip()
        KEYS.add(self.api_key)
        self.options = DEFAULT_OPTIONS | self.options
        self.is_local = bool(re.match(LOCAL_URL, self.base_url.strip()))  # It is on this machine.
        self.http = connect(self.base_url.strip(), self.api_key, self.is_local)
        self.usage: Counter[str] = Counter()
        self.recovery = Recovery(self)
        self._context = 0  # the tokens that the server holds, if it has told us

    @classmethod
    def from_env(cls, base_url: str = "", model: str = "", **options: Any) -> Client:
        base_url = base_url or os.getenv("OPENAI_BASE_URL", "")
        model = model or os.getenv("OPENAI_MODEL", "").strip()
        if not model:
            missing = "OPENAI_MODEL" if base_url else "OPENAI_BASE_URL and OPENAI_MODEL"
            raise AgentError(f"Set {missing}.")
        return cls(base_url, model, os.getenv("OPENAI_API_KEY", ""), **options)

    @staticmethod
    def hide_key(text: str) -> str:
        """The text with a mask in the place of the API key."""
        return hide_keys(text)

    def complete(
        self, messages: Messages, tools: Sequence[Tool | Json] = (), **options: Any
    ) -> Reply:
        """Ask until a reply arrives. A tool is a `Tool`, or the API's usual dict."""
        tries = Tries(started=time.monotonic())
        if tools:
            options["tools"] = [as_tool_dict(tool) for tool in tools]
        while True:
            request = self._request(messages, options, tries)
            try:
                reply = self._send(request)
                self.recovery.accept(reply, request, tries)
                break
            except Failure as failure:
                self.recovery.recover(failure, request, tries)

        if reply.is_from_ollama and not self.usage["turns"]:
            self._fit_ollama()
        self.usage.update(reply.usage, turns=1, cut_replies=reply.cut)
        self.on_event("reply", reply.usage | {"seconds": tries.seconds(), "cut": reply.cut})
        if not (reply.text or reply.reasoning or reply.calls):
            time.sleep(self.patience * BLANK_SHARE)
        return reply

    def _request(self, messages: Messages, extra: Json, tries: Tries) -> Json:
        left_out = self.recovery.unwanted + tries.on_trial
        server_thinks = not self.recovery.accepted.isdisjoint(REASONING_NAMES)
        history = []
        for message in messages:
            # A server that thinks wants its reasoning back in every reply, even if that is empty.
            # A proxy may send one name and read the other, so it goes back under both.
            if message["role"] == "assistant" and server_thinks:
                message = message | dict.fromkeys(REASONING_NAMES, reasoning_in(message))
            # Not every server takes a null for the content.
            history.append(without(left_out, message) | {"content": message.get("content") or ""})
        # The same prompt can make a model write the same call that crashes its server, so vary it.
        if len(tries.failures) > 1 and isinstance(history[-1]["content"], str):
            history[-1]["content"] += f"\n[Try {len(tries.failures) + 1}.]"
        request = {"model": self.model, "messages": history, "stream": True}
        return without(left_out, request | self.options | extra)

    def _send(self, request: Json) -> Reply:
        """Make one try, and show the reply as it comes."""
        deltas = []
        for delta in self._stream(request):
            deltas.append(delta)
            if thought := reasoning_in(delta):
                self.on_event("thinking", thought)
            if text := delta.get("content"):
                self.on_event("text", text)
        with errors_as_failures():
            return assemble(deltas, request)

    def _stream(self, request: Json) -> Iterator[Json]:
        """Yield the reply's pieces. What the caller raises between them is not the server's."""
        body = json.dumps(request, ensure_ascii=False).encode(errors="replace")
        if len(body) > MAX_BODY or (self._context and guess_tokens(body) > self._context):
            raise TooLarge("The request is more than the server holds")
        timeout = httpx.Timeout(self.recovery.allowed_silence, connect=5)
        post = self.http.stream("POST", "chat/completions", content=body, timeout=timeout)
        with errors_as_failures(), post as response:
            if not response.is_success:
                raise refusal_in(response)
            # Keep-alive lines reset httpx's own time-out, so we also watch for real progress.
            last_progress = time.monotonic()
            for delta in deltas_in(chunks_of(response)):
                if any(delta.get(name) for name in (*GROWING_TEXTS, *GROWING_LISTS)):
                    last_progress = time.monotonic()
                elif time.monotonic() - last_progress > self.recovery.allowed_silence:
                    raise Failure("The server sends only keep-alives", STALLED)
                yield delta

    def _fit_ollama(self) -> None:
        """Ollama drops old messages in silence, the task first. So we send only what it holds."""
        names = (self.model.lower(), f"{self.model.lower()}:latest")
        try:
            loaded = self.http.get(self.http.base_url.join("../api/ps"), timeout=2).json()["models"]
            (ours,) = (model for model in loaded if model["name"].lower() in names)
            self._context = int(ours["context_length"])
        except Exception:  # Ollama's cloud has no such page, and no such limit.
            return
        self.recovery.unwanted.append("reasoning_content")  # Ollama never reads this second copy.
        if 0 < self._context < 16_000:
            self.on_event("notice", CONTEXT_NOTICE.format(self._context))


class Recovery:
    """Decides what a client's failure means, acts on it, and remembers what it has learnt.

    A field that the server may be refusing is left out on trial. Then, if the server
      - still finds the request invalid, one more field joins it;
      - fails in another way, they all come back;
      - replies, the last one stays out for good. The others come back, as they did not help.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        self.accepted: set[str] = set()  # the names of the fields that the server has taken or sent
        self.unwanted: list[str] = []  # those of the fields that we leave out for good
        self.allowed_silence = client.patience * SILENCE_SHARE
        self.complaint = ""  # what the server said of its last failure, until it replies again
        self._took_dropped_reply = False  # whether our last reply came from a dropped stream

    @property
    def _has_never_replied(self) -> bool:
        return not self.client.usage["turns"]

    def accept(self, reply: Reply, request: Json, tries: Tries) -> None:
        """Learn from a reply, or raise `Failure` if its stream was dropped."""
        # Ollama also drops the stream when the output limit falls inside a call, and then only a
        # note makes the model write less. So the third drop in a row passes as a cut reply. The
        # next reply must be a real one, or an outage would use up the loop's idle turns.
        may_pass = tries.drops_in_a_row >= 2 and not self._took_dropped_reply
        if reply.is_dropped and not may_pass:
            raise Failure(DROPPED)
        self._took_dropped_reply = reply.is_dropped
        if tries.on_trial:
            self.unwanted.append(tries.on_trial[-1])
        self.accepted.update(fields_of(request), reply.message)
        self.complaint = ""

    def recover(self, failure: Failure, request: Json, tries: Tries) -> None:
        """Raise, or return when it is time to try again. This is the table at the section's top."""
        self._note(failure, tries)
        status, words = failure.status, failure.words
        # Any failure may be a stray one, so it takes a second one to be believed.
        times = sum(earlier.status == status for earlier in tries.failures)

        overflow_words = OVER_ALLOWANCE_WORDS if status == 429 else OVERFLOW_WORDS
        if status == 413 or (times > 1 and re.search(overflow_words, words)):
            raise TooLarge(words)

        has_refused_twice = status != 0 and times > 1
        if self._advice_on(words) and (status == 401 or has_refused_twice):
            raise AgentError(self.complaint)

        if times > 1 and (status in (400, 422) or re.search(TEMPLATE_WORDS, words)):
            if suspect := self._suspect(request, words):
                self.client.on_event("notice", f"{words}. Trying without {suspect}.")
                tries.on_trial.append(suspect)
                return
            self._raise_if_surely_invalid(request, words, tries)

        if tries.seconds() > self._patience_with(failure, times):
            raise AgentError(f"{self.complaint} Gave up after {tries.seconds():.0f} s.")
        tries.on_trial = []
        self._wait_after(failure, tries)

    def _note(self, failure: Failure, tries: Tries) -> None:
        failure.words = " ".join(hide_keys(failure.words).split())[:500].rstrip(".")
        tries.failures.append(failure)
        tries.drops_in_a_row = tries.drops_in_a_row + 1 if failure.words == DROPPED else 0
        self.complaint = f"{failure.words}. {self._advice_on(failure.words)}".strip()
        self.client.on_event("fault", "server")

    def _advice_on(self, words: str) -> str:
        """Once the server has replied, the set-up is known to be right, and there is no advice."""
        for sign, advice in ADVICE.items():
            if self._has_never_replied and re.search(sign, words):
                return advice.format(model=self.client.model, url=self.client.http.base_url) + "."
        return ""

    def _suspect(self, request: Json, words: str) -> str:
        """A field that was never accepted: one that the server names, else ours, else any."""
        untried = fields_of(request) - self.accepted
        named = sorted(name for name in untried if name in words)
        ours = [name for name in [*REASONING_NAMES, *reversed(DEFAULT_OPTIONS)] if name in untried]
        suspects = named or ours or sorted(untried)
        return suspects[0] if suspects else ""

    def _raise_if_surely_invalid(self, request: Json, words: str, tries: Tries) -> None:
        """No field is left to blame, so it must be the history or the set-up."""
        if tries.seconds() <= self.client.patience * INVALID_SHARE:
            return
        if any(message["role"] == "assistant" for message in request["messages"]):
            raise Refused(words)
        if self._has_never_replied:
            raise AgentError(self.complaint)

    def _patience_with(self, failure: Failure, times: int) -> float:
        """A server that has never answered gets less of our patience, unless it is merely busy."""
        seems_busy = failure.status in (STALLED, 429) or failure.status > 500
        is_busy = seems_busy and not re.search(SPENT_WORDS, failure.words)
        is_hopeless = self._has_never_replied and not is_busy and times > 2
        return self.client.patience * FIRST_REPLY_SHARE if is_hopeless else self.client.patience

    def _wait_after(self, failure: Failure, tries: Tries) -> None:
        if failure.status == STALLED:  # The server may just be slow, and then it will be so again.
            self.allowed_silence *= 2
        backoff = 2 ** min(len(tries.failures), 5) / 8  # It doubles from 0.25 s to 4 s.
        longest_wait = max(self.client.patience * RETRY_SHARE, 5)
        wait = min(max(backoff, failure.retry_after), longest_wait)
        self.client.on_event("notice", f"{self.complaint} Retrying in {wait:.3g} s.")
        time.sleep(wait)


def as_tool_dict(tool: Tool | Json) -> Json:
    schema = tool if isinstance(tool, dict) else tool.schema
    return schema if "function" in schema else {"type": "function", "function": schema}


def guess_tokens(body: bytes) -> int:
    """Three bytes make a token, but a digit or a capital, as in a hash, may take a whole one."""
    return (len(body) + 2 * len(re.findall(rb"[0-9A-Z]", body))) // 3


def connect(base_url: str, key: str, is_local: bool) -> httpx.Client:
    """An HTTP client for the endpoint, or an error that names the wrong setting."""
    # Azure's addresses end in a query. Left there, httpx would put our path behind it.
    address, _, query = base_url.partition("?")
    if not re.match(r"(?i)https?://[^/]", address):
        raise AgentError(f"Set OPENAI_BASE_URL to an http:// or https:// URL, not {base_url!r}.")
    # A server on this machine needs no key, and must not be sought through a proxy.
    if not (key or is_local) or not (key.isascii() and key.isprintable()):
        raise AgentError("Set OPENAI_API_KEY: it is missing, or has an odd character.")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key or 'none'}"}
    try:
        # SSL_CERT_FILE counts on this machine too. Plain HTTP loads no certificates at all.
        is_https = address.lower().startswith("https")
        tls = httpx.create_ssl_context() if is_https else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return httpx.Client(
            base_url=address, params=query, headers=headers, verify=tls, trust_env=not is_local
        )
    except Exception as error:
        raise AgentError(f"Check OPENAI_BASE_URL, *_PROXY and SSL_CERT_*: {error}") from None


def chunks_of(response: httpx.Response) -> Iterator[bytes]:
    """A lost connection just ends the stream. The missing finish reason then gives it away."""
    with suppress(httpx.RemoteProtocolError, httpx.ReadError):
        yield from response.iter_bytes()


def refusal_in(response: httpx.Response) -> Failure:
    body = response.read().decode(errors="replace")
    if response.has_redirect_location:  # It is not followed, so the user needs its target.
        body = f"The server redirects to {response.headers['Location']}"
    words = f"HTTP {response.status_code}: {body}"
    wait = response.headers.get("Retry-After", "0")  # It is seconds or, seldom, a date.
    return Failure(words, response.status_code, int(wait) if wait.isdecimal() else 5)


@contextmanager
def errors_as_failures() -> Iterator[None]:
    """Whatever goes wrong on the wire, or in reading what came over it, is a `Failure`."""
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise Failure(f"Cannot connect: {error}") from None
    except httpx.TimeoutException:
        raise Failure("The server has gone silent", STALLED) from None
    except (httpx.HTTPError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise Failure(str(error)) from None  # JSON of a strange shape lands here too.


def fields_of(request: Json) -> set[str]:
    """What a request could do without: its options, and the reasoning in its messages."""
    in_messages = {name for message in request["messages"] for name in message}
    options = set(request) - {"model", "messages", "stream", "tools"}
    return options | in_messages.intersection(REASONING_NAMES)


def without(names: list[str], fields: Json) -> Json:
    """A copy that lacks the named fields, and those whose value is None."""
    return {key: value for key, value in fields.items() if key not in names and value is not None}


# ==== Replies =====================================================================================
# A reply arrives as a stream of small pieces, called deltas, and each server cuts it up in its own
# way. These functions keep no state: `deltas_in` reads the pieces, `merge` joins them, and
# `assemble` makes one valid `Reply`. Nothing else is ever sent back to the server, so a bad reply
# cannot spoil the conversation. This section needs only the head.

REASONING_NAMES = ("reasoning", "reasoning_content")  # Servers differ on the name.
# These fields arrive in pieces. Of any other field, the last value counts.
GROWING_TEXTS = ("content", *REASONING_NAMES, "arguments", "text", "summary", "refusal")
GROWING_LISTS = ("tool_calls", "reasoning_details")
# Gemini and OpenRouter sign the reasoning, in the last two of these, and want that back too.
SENT_BACK = (*REASONING_NAMES, "extra_content", "reasoning_details")
MARKS = ("index", "id", "type")  # These tell the items of a growing list apart.
BROKEN_OFF = r"insufficient|abort|interrupt|error|content_filter"  # finish reasons of a failure
# An event's lines start with one of these. A blank line and a `: keep-alive` have the empty name.
EVENT_FIELDS = (b"data", b"event", b"id", b"retry", b"")

# DeepSeek writes its calls in a markup of its own, and a server may pass that on as text:
#   <｜DSML｜ calls><｜DSML｜ invoke name="bash">
#   <｜DSML｜ parameter name="command" string="true">ls</｜DSML｜ parameter>
#   </｜DSML｜ invoke></｜DSML｜ calls>
DSML = "｜DSML｜"
TAG = "｜+DSML｜+ ?"  # The bars may be doubled, and older models leave out the space.
VALUE = f"(?:(?!{DSML}).)*?"  # A value holds no tag, so one that was left open does not match.
PARAMETER = rf'<{TAG}parameter name="([^"]*)" string="(true|false)">({VALUE})</{TAG}parameter>\s*'
INVOKE = rf'<{TAG}invoke name="(?P<name>[^"]*)">\s*(?:{PARAMETER})*</{TAG}invoke>\s*'
CALLS = rf"(?:(?:<{TAG}\w*calls>\s*)?{INVOKE}(?:</{TAG}\w*calls>\s*)?)+"  # The wrapper may be lost.


@dataclass
class Call:
    id: str
    name: str
    arguments: Json


@dataclass
class Reply:
    text: str
    reasoning: str
    calls: list[Call]  # only those that can be run
    cut: bool  # whether it hit the output limit
    message: Json  # what goes into the history
    usage: dict[str, int]
    is_from_ollama: bool = False
    is_dropped: bool = False  # whether its stream ended without a finish reason
    has_bad_call: bool = False  # whether it holds a call that could not be read

    @property
    def is_broken(self) -> bool:
        return self.cut or self.has_bad_call or not (self.text or self.calls)


def deltas_in(chunks: Iterable[bytes]) -> Iterator[Json]:
    """Read server-sent events, which are lines like `data: {...}`, and yield each one's delta."""
    unfinished_line = plain_body = b""
    for chunk in itertools.chain(chunks, [b"\n"]):
        # We split the bytes ourselves, because httpx's `iter_lines` also splits at U+2028.
        *lines, unfinished_line = (unfinished_line + chunk).split(b"\n")
        for line in lines:
            name, _, value = (part.strip() for part in line.partition(b":"))
            if value == b"[DONE]":
                return
            if name == b"data" and value:
                yield delta_of(value)
            elif name not in EVENT_FIELDS:
                plain_body += line  # This is no event: the server has ignored `stream`.
        yield {}  # A chunk may hold only a keep-alive, and the caller must get to see the time.
    if plain_body:
        yield delta_of(plain_body)


def delta_of(data: bytes) -> Json:
    """What one event adds to the reply, with its finish reason and token counts beside it."""
    text = data.decode(errors="replace")
    event = parse_object(text)
    if event is None or event.get("error"):
        raise ValueError(text)
    choice = (event.get("choices") or [{}])[0]
    delta: Json = choice.get("delta") or choice.get("message") or {}
    if delta.get("content") is not None:  # Mistral sends a list of parts when it thinks.
        delta["content"] = as_text(delta["content"])
    # A reply that was not streamed comes as one message, and is whole.
    finish = choice.get("finish_reason") or ("stop" if choice.get("message") else None)
    server = event.get("system_fingerprint")
    return delta | {"finish": finish, "usage": event.get("usage"), "server": server}


def merge(whole: Json, piece: Json) -> None:
    """Add a piece to the whole: texts grow, objects merge, and a list's item finds its place."""
    for name, new in piece.items():
        if new is None:
            continue
        old = whole.get(name)
        if new and name in GROWING_LISTS:
            for item in new:
                merge(place_of(item, whole.setdefault(name, [])), item)
        elif old and isinstance(new, dict):
            merge(old, new)
        elif name == "arguments" and is_sent_again(whole, piece):
            whole[name] = new
        elif old and name in GROWING_TEXTS:
            whole[name] += new or ""
        elif name in MARKS and old not in (None, ""):
            continue  # A call keeps the id and the index that it started with.
        elif new or old is None:  # An empty value overwrites nothing.
            whole[name] = new


def is_sent_again(old_function: Json, new_function: Json) -> bool:
    """A proxy may send all of a call's arguments so far, in place of the next fragment."""
    old, new = old_function.get("arguments") or "", new_function.get("arguments") or ""
    return str(new).startswith(str(old))


def place_of(item: Json, items: list[Json]) -> Json:
    """The earlier item that this one continues, or else a new one at the end of the list."""
    # Most servers send a call in fragments, of which the later ones have only the index:
    #   {"index": 0, "id": "c1", "function": {"name": "bash", "arguments": '{"comm'}}
    #   {"index": 0, "function": {"arguments": 'and": "ls"}'}}
    # Some send each call whole, and may give them all the same index.
    marks = [(name, item[name]) for name in MARKS if item.get(name) not in (None, "")]
    function = item.get("function")
    if items and function and not function.get("name"):  # Only a name starts a call.
        return call_continued_by(function, marks, items)
    # An earlier item matches unless it differs in a mark that both of them have.
    for earlier in reversed(items):
        if all(earlier.get(name) in (None, mark) for name, mark in marks):
            if is_whole_call(item) and not repeats(item, earlier):
                break  # It is another call, under the same marks.
            return earlier
    items.append({})
    return items[-1]


def call_continued_by(fragment: Json, marks: list[tuple[str, Any]], calls: list[Json]) -> Json:
    """A fragment's index or id may change on the way, so the call that is most like it gets it."""

    def shared_marks(call: Json) -> int:
        return sum(call.get(name) == mark for name, mark in marks)

    def may_go_on(call: Json) -> bool:
        return not is_whole_call(call) or is_sent_again(call["function"], fragment)

    *earlier, newest = calls
    candidates = [newest, *filter(may_go_on, reversed(earlier))]
    return max(candidates, key=shared_marks)  # Of equals, `max` takes the first.


def repeats(call: Json, earlier: Json) -> bool:
    """Whether a whole call is only the earlier one, sent again with its name."""
    new, old = call["function"], earlier.get("function", {})
    return new["name"] == old.get("name") and is_sent_again(old, new)


def is_whole_call(item: Json) -> bool:
    function = item.get("function") or {}
    return bool(function.get("name")) and parse_object(function.get("arguments")) is not None


def assemble(deltas: list[Json], request: Json) -> Reply:
    """Join the pieces into a reply, with a message that any server will take back."""
    whole: Json = {}
    for delta in deltas:
        merge(whole, delta)
    finish = whole.get("finish", "")
    if whole.get("refusal") or re.search(BROKEN_OFF, finish):
        raise ValueError(f"The reply broke off or was refused: {whole.get('refusal') or finish}")
    usage = token_counts(whole.get("usage", {}))
    # Not every server says "length" when it cuts a call, so the count is compared too.
    cut = not finish or "length" in finish or usage["tokens_out"] == request.get("max_tokens")

    thought, text = split_thinking(whole.get("content", ""))
    raw_calls = whole.get("tool_calls", [])
    if not raw_calls and "tools" in request:
        text, raw_calls = split_written_calls(text, request["tools"])
    # A stray closing tag in its history can make a model repeat one call without end.
    text = text.replace("</think>", "")

    message = {name: whole[name] for name in SENT_BACK if name in whole}
    reasoning = reasoning_in(whole).replace("</think>", "")
    for name in set(REASONING_NAMES) & set(message):
        message[name] = "" if is_looping(reasoning) else reasoning
    message |= {"role": "assistant", "content": text}

    reply = Reply(text.strip(), reasoning + thought, [], cut, message, usage)
    reply.is_from_ollama = whole.get("server") == "fp_ollama"
    reply.is_dropped = not finish
    reply.has_bad_call = DSML in text
    if reply.is_dropped:  # We cannot tell why it ended, so none of it is run.
        raw_calls = []
    elif cut:  # A server may close the JSON of a call that was cut, so the last is never trusted.
        raw_calls = raw_calls[:-1]
    for raw_call in raw_calls:
        add_call(reply, raw_call)
    return reply


def add_call(reply: Reply, raw_call: Json) -> None:
    """Add the call to the reply and to its message, unless it is unreadable or a stutter."""
    function = raw_call.get("function", {})
    name = function.get("name") or "unnamed"
    arguments = parse_object(function.get("arguments") or {})  # A tool may have no parameters.
    if arguments is None:
        reply.has_bad_call = True
        return
    arguments = {key: without_closing_tags(value) for key, value in arguments.items()}
    if reply.calls and (reply.calls[-1].name, reply.calls[-1].arguments) == (name, arguments):
        return  # An edit that is sent twice would insert its line twice.
    call = Call(raw_call.get("id", ""), name, arguments)
    if not call.id or call.id in [other.id for other in reply.calls]:
        call.id = f"call_{os.urandom(6).hex()}"  # Its result must be able to name it.
    reply.calls.append(call)
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    stored = {"id": call.id, "type": "function", "function": function}
    signature = {name: raw_call[name] for name in SENT_BACK if name in raw_call}
    reply.message.setdefault("tool_calls", []).append(stored | signature)


def reasoning_in(message: Json) -> str:
    return str(message.get("reasoning") or message.get("reasoning_content") or "")


def token_counts(usage: Json) -> dict[str, int]:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return {
        "tokens_in": int(usage.get("prompt_tokens") or 0),
        "tokens_cached": int(cached or usage.get("prompt_cache_hit_tokens") or 0),
        "tokens_out": int(usage.get("completion_tokens") or 0),
    }


def split_thinking(content: str) -> tuple[str, str]:
    """Return the text of a leading <think> block, and the rest."""
    thought = ""
    if content.lstrip().startswith("<think>"):
        thought, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
    return thought, content


def split_written_calls(text: str, tools: list[Json]) -> tuple[str, list[Json]]:
    """Return the prose, and the calls that were written as text. A quoted example is no call."""
    # All must be whole from the first tag on, since a later call may count on an earlier one.
    tag = re.search(f"</?{TAG}", text)
    if tag and re.fullmatch(CALLS, markup := text[tag.start() :], re.DOTALL):
        calls = [dsml_call(invoke) for invoke in re.finditer(INVOKE, markup, re.DOTALL)]
        return text[: tag.start()], calls
    # Small models write {"name": ..., "arguments": ...} as their whole reply, in a tag or a fence.
    bare = text.strip().removeprefix("</think>").strip()
    function = parse_object(re.sub(r"\A(<\w+>|`+\w*)|(</\w+>|`+)\Z", "", bare)) or {}
    names = [tool["function"]["name"] for tool in tools]
    is_call = function.get("name") in names and "arguments" in function
    return ("", [{"function": function}]) if is_call else (text, [])


def dsml_call(invoke: re.Match[str]) -> Json:
    arguments = {}
    for name, is_string, value in re.findall(PARAMETER, invoke[0], re.DOTALL):
        with suppress(ValueError):  # What is not JSON stays a text, for the tool to object to.
            value = value if is_string == "true" else json.loads(value)
        arguments[name] = value
    return {"function": {"name": invoke["name"], "arguments": arguments}}


def without_closing_tags(value: Any) -> Any:
    """A server may leave DSML's closing tags at the end of an argument, the last one cut short."""
    if not isinstance(value, str):
        return value
    # We find each row of tags, and drop only the one that ends the value. A pattern that ends in
    # \Z would be tried anew from every tag of a long row, which is slow.
    tags = rf"(?:</{TAG}\w*>?\s*)+"
    return re.sub(tags, lambda row: "" if row.end() == len(value) else row[0], value)


def parse_object(value: Any) -> Json | None:
    """Read a JSON object, however often it was encoded. Anything else gives None."""
    with suppress(ValueError):
        while isinstance(value, str):
            value = json.loads(value, strict=False)  # Models put raw line breaks into strings.
    return value if isinstance(value, dict) else None


# ==== Tools =======================================================================================
# The tool layer. A tool is a plain function whose result becomes text. `Tool` describes it to the
# model and checks what the model sends. The coding agent has a `Shell` that no command can hang or
# flood, and an `Editor` that changes exactly what was asked or says why not. This section needs
# only the head.

JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}


@dataclass
class Tool:
    function: Callable[..., object]
    schema: Json  # all that the model sees of the function

    @classmethod
    def of(cls, function: Callable[..., object]) -> Tool:
        """Describe a function by its docstring and type hints."""
        hints, parameters = get_type_hints(function), inspect.signature(function).parameters
        properties = {name: schema_of(hints.get(name, Any)) for name in parameters}
        required = [name for name, each in parameters.items() if each.default is each.empty]
        schema = {
            "name": function.__name__,
            "description": inspect.getdoc(function) or "",
            "parameters": {"type": "object", "properties": properties, "required": required},
        }
        return cls(function, schema)

    def call(self, arguments: Json) -> str:
        """Put right the mistakes of a model that have only one reading, and run the function."""
        expected = self.schema["parameters"]["properties"]
        for wrapper in ("arguments", "input"):  # Some send {"arguments": {"path": ...}}.
            if wrapper in arguments and wrapper not in expected:
                arguments = convert(arguments[wrapper], {"type": "object"})
        mended = {}
        for name, value in arguments.items():
            is_remark = name == "description" and name not in expected  # Other agents ask for one.
            wants_default = value is None and name not in self.schema["parameters"]["required"]
            if not (is_remark or wants_default):
                mended[name] = None if value is None else convert(value, expected.get(name, {}))
        return clip(str(self.function(**mended)))


def as_tool(tool: object) -> Tool:
    if isinstance(tool, Tool):
        return tool
    if callable(tool) and hasattr(tool, "__name__"):
        return Tool.of(tool)
    raise AgentError(f"A tool must be a function with a name, or a Tool, not {tool!r}.")


def schema_of(hint: Any) -> Json:
    """The JSON Schema of a type hint. Of `list[int]`, the kind is `list` and the member `int`."""
    kind, members = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        choices = [schema_of(member) for member in members if member is not NoneType]
        return choices[0] if len(choices) == 1 else {"anyOf": choices}
    if kind is Literal:
        return schema_of(type(members[0])) | {"enum": list(members)}
    if kind is list:
        return {"type": "array", "items": schema_of(members[0]) if members else {}}
    if kind is Any:
        return {}
    if kind not in JSON_TYPES:
        raise TypeError(f"a tool's argument must be made of JSON types, not {hint}")
    return {"type": JSON_TYPES[kind]}


def convert(value: Any, schema: Json) -> Any:
    """The value in the type that the schema wants, or a ValueError if that would be a guess."""
    wanted = schema.get("type")
    # Models send "[1, 9]" for a list, and "true" for a boolean.
    if type(value) is str and wanted not in ("string", None):
        with suppress(ValueError):
            value = json.loads(value)
    given = JSON_TYPES.get(type(value))
    has_wanted_type = wanted in (None, given) or (wanted, given) == ("number", "integer")
    if not has_wanted_type or ("enum" in schema and value not in schema["enum"]):
        raise ValueError(f"{value!r:.80} does not fit {schema}")
    if wanted == "array":
        return [convert(item, schema["items"]) for item in value]
    return value


Process = subprocess.Popen[bytes]


class Shell:
    """Runs each command in a fresh bash, in a session of its own.

    A session is the kernel's name for a process and all that it starts, so we can find them all.
    """

    def __init__(self, workspace: str | Path = ".", memory_limit: int = MEMORY_LIMIT) -> None:
        self.workspace = Path(workspace).resolve()
        self.scratch = Path(tempfile.mkdtemp(prefix="agent-")).resolve()  # the commands' $TMPDIR
        # This folder is for our own files. Its dot hides it from `rm -rf /tmp/*`.
        self.private = Path(tempfile.mkdtemp(prefix=".agent-", dir=place_outside(self.workspace)))
        self.env = project_environment(self.workspace) | {"TMPDIR": str(self.scratch)}
        self.has_timed_out = False  # whether the latest command ran out of time
        self._shells: list[Process] = []
        self._memory_note = ""  # It waits here until a result can carry it to the model.
        self._closed = threading.Event()
        if sys.platform == "linux":
            threading.Thread(target=self._guard_memory, args=[memory_limit], daemon=True).start()

    def run(self, command: str, timeout: float = 60) -> tuple[str, int]:
        """Return the command's clipped output and its exit status."""
        self.scratch.mkdir(mode=0o700, exist_ok=True)  # An earlier command may have removed it.
        process = subprocess.Popen(
            ["bash", "-c", "--", command],
            cwd=self.workspace,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._shells.append(process)
        self.has_timed_out = False
        output = bytearray()
        reader = threading.Thread(target=capture, args=[process.stdout, output], daemon=True)
        try:
            reader.start()
            status = process.wait(timeout)
            ending = f"\n[exit status {status}]" if status else ""
        except subprocess.TimeoutExpired:
            self.has_timed_out = True
            ending = f"\n[killed: timed out after {timeout:.3g} s]"
        finally:
            if process.poll() is None:
                kill_sessions([process])
        reader.join(0.3)  # A child in the background may hold the pipe open for ever.
        text = clip(as_on_screen(output).decode(errors="replace").rstrip())
        text += self._memory_note + ending
        self._memory_note = ""
        return text.lstrip("\n"), process.wait()

    def has_jobs(self) -> bool:
        """Whether a command has left a process running. One that has ended holds no memory."""
        pids = processes_of(self._shells)
        return any(sys.platform != "linux" or mib_of(pid, "status", "VmRSS") for pid in pids)

    def kill_all(self) -> None:
        kill_sessions(self._shells)

    def close(self) -> None:
        self._closed.set()
        self.kill_all()
        for folder in (self.scratch, self.private):
            shutil.rmtree(folder, ignore_errors=True)

    def _guard_memory(self, limit: int) -> None:
        """Kill the largest process when the sum nears the limit, before the kernel kills us."""

        def is_too_much(file: str, figure: str) -> bool:
            used = sum(mib_of(pid, file, figure) for pid in processes_of(self._shells))
            return used > 0.8 * limit

        while not self._closed.wait(0.05):
            # VmRSS is quick to read, but counts a page again for each forked worker that shares it.
            if not is_too_much("status", "VmRSS"):
                continue
            # Pss counts each page once. It is read twice, since a fork in mid-count can inflate it.
            if is_too_much("smaps", "Pss") and is_too_much("smaps", "Pss"):
                self._memory_note = f"\n[killed a process: all share {limit} MiB of memory]"
                if pids := processes_of(self._shells):
                    kill(max(pids, key=lambda pid: mib_of(pid, "smaps", "Pss")))


def place_outside(workspace: Path) -> Path:
    """A temporary folder that a `sed` over the whole workspace does not reach, if there is one."""
    places = [Path(place).resolve() for place in (tempfile.gettempdir(), "/tmp", "/var/tmp")]
    for place in places:
        if not place.is_relative_to(workspace) and os.access(place, os.W_OK):
            return place
    return places[0]


def capture(pipe: IO[bytes], output: bytearray) -> None:
    """Read the pipe to its end into `output`, keeping only the head and tail that `clip` needs."""
    # `clip` keeps MAX_OUTPUT / 2 characters of each end, of up to four bytes each. We add a margin.
    kept = 3 * MAX_OUTPUT
    with pipe:
        while chunk := os.read(pipe.fileno(), 65536):
            output += chunk
            if b"\r" in chunk or b"\x1b" in chunk:
                output[:] = as_on_screen(output)
            # The key is masked before this cut too. Looking first spares most output two copies.
            if any(os.fsencode(key) in output for key in list(KEYS)):
                # Latin-1 gives each byte back as it was.
                output[:] = hide_keys(output.decode("latin-1")).encode("latin-1")
            del output[kept:-kept]


def as_on_screen(output: bytearray) -> bytes:
    """Drop colour codes, and the old frames of a progress bar, which redraws its line after CR."""
    plain = re.sub(rb"\x1b[\[(][0-9;?]*[A-Za-z]", b"", bytes(output))
    # One CR inside a line is more likely a stray one from a Windows file, so it takes two.
    return re.sub(rb"(?m)^[^\r\n]*\r.*\r(?=[^\r\n])", b"", plain)


def mib_of(pid: int, file: str, figure: str) -> float:
    """Add up lines such as `Pss: 120 kB` in one of the files that Linux keeps on a process."""
    try:
        text = Path(f"/proc/{pid}/{file}").read_text(errors="replace")
    except OSError:  # The process has just ended.
        return 0
    return sum(map(int, re.findall(rf"(?m)^{figure}:\s+(\d+)", text))) / 1024


def kill(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def kill_sessions(shells: list[Process]) -> None:
    """Go on until no new process turns up, since one may start another just before it dies."""
    killed: set[int] = set()
    while found := [pid for pid in processes_of(shells) if pid not in killed]:
        for pid in found:
            kill(pid)
        killed.update(found)


def processes_of(shells: list[Process]) -> list[int]:
    """All that these shells have started. A process group would miss what `timeout` starts."""
    on_linux = sys.platform == "linux"  # Slim images have no `ps`, and macOS has no /proc.
    names = os.listdir("/proc") if on_linux else subprocess.getoutput("ps -Ao pid=").split()
    session_of = {}
    for name in filter(str.isdigit, names):
        with suppress(OSError):
            session_of[int(name)] = os.getsid(int(name))
    sessions = set()
    for shell in shells:
        # A session has the id of its shell. If that shell has ended and yet its id is alive, the
        # system has given the id to a stranger, whom we must not kill.
        is_id_reused = shell.returncode is not None and shell.pid in session_of
        if not is_id_reused:
            sessions.add(shell.pid)
    return [pid for pid, session in session_of.items() if session in sessions]


def project_environment(workspace: Path) -> dict[str, str]:
    """The commands' variables: our key stays out, and the project's Python comes first."""
    env = {"PATH": os.defpath, **os.environ}
    key = env.pop("OPENAI_API_KEY", "").strip()
    env = without_key(env, key)
    env["LC_ALL"] = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"  # Old Pythons need it.
    env["PYTHONUNBUFFERED"] = "1"  # Otherwise a time-out would lose what Python has printed.

    # SWE-bench's images keep the project's Python in a conda environment named `testbed`.
    conda = Path(env.get("CONDA_EXE") or shutil.which("conda") or "/").resolve()
    conda_roots = [conda.parent.parent]
    for folder in [*Path("/opt").glob("*"), *Path.home().glob("*")]:
        if re.search("conda|forge|mamba", folder.name):  # On a Mac, ~/Desktop would raise a dialog.
            conda_roots.append(folder)
    for folder in [workspace / ".venv/bin", *(root / "envs/testbed/bin" for root in conda_roots)]:
        if os.path.isdir(folder):
            return env | {"PATH": f"{folder}:{env['PATH']}"}
    return env


def without_key(env: dict[str, str], key: str) -> dict[str, str]:
    """People also export their key as DEEPSEEK_API_KEY, say, or inside a header."""
    if not is_secret(key):
        return env
    return {name: value.replace(key, "") for name, value in env.items() if value.strip() != key}


LINE_END = rb"(?:\r\n|(?<!\r)\n)"  # The second half of a CRLF is no line end of its own.


@dataclass
class Editor:
    """The tools `edit` and `write`. They work on bytes, so the rest of a file stays as it is.

    Their docstrings are what the model reads.
    """

    shell: Shell
    before_change: Callable[[Path], None] = lambda file: None  # An undo can take its copy here.
    has_unread_save: Callable[[Path], bool] = lambda file: False  # `write` would erase it.

    def __post_init__(self) -> None:
        self.was_used = False  # A call that fails counts too.
        self._own_files: set[Path] = set()  # those that `write` has made

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> str:
        """Replace old_string with new_string. Copy it exactly; one line is best."""
        self.was_used = True
        file = self._find(file_path)
        data = file.read_bytes()
        if old_string in ("", new_string):
            raise ValueError("old_string must be text from the file, and new_string must differ")
        if not (new_string.isascii() or is_utf_8(data)):
            raise ValueError(f"{file_path} is not UTF-8. Add only ASCII, or edit it with a script")

        # The model cannot see line ends, so each of its own matches either kind.
        old_lines = re.split(r"\r?\n", old_string)
        old = LINE_END.join(re.escape(line.encode()) for line in old_lines)
        places = re.finditer(b"(?=%s)" % old, data)  # A look-ahead finds overlaps too.
        lines = [data.count(b"\n", 0, place.start()) + 1 for place in itertools.islice(places, 20)]
        if not lines:
            text = hide_keys(data.decode(errors="replace")).replace("\r\n", "\n")
            mismatch = explain_mismatch(text, "\n".join(old_lines))
            raise ValueError(f"old_string is not in {file_path}. {mismatch}")
        if len(lines) > 1 and not replace_all:
            raise ValueError(f"old_string is at lines {lines}; add context, or set replace_all")
        new = encode_like(data, new_string)
        self.before_change(file)
        save(file, re.sub(old, lambda place: new, data))
        return f"Edited {file_path} at lines {lines}."

    def write(self, file_path: str, content: str) -> str:
        """Create or overwrite a whole file."""
        self.was_used = True
        file = self._find(file_path)
        old = contents_of(file) or b""
        if not is_utf_8(old):  # The model cannot have read it.
            raise ValueError(f"{file_path} is not UTF-8. Use edit, or a script")
        if old.startswith(codecs.BOM_UTF8):
            content = "\ufeff" + content.removeprefix("\ufeff")
        data = encode_like(old, content)

        # Models write one function and "the rest stays as it is" over a whole module.
        drops_most = len(old) > 200 and len(data) < len(old) / 2
        if drops_most and not (file in self._own_files or file.is_relative_to(self.shell.scratch)):
            raise ValueError(
                f"not written: that would drop most of {file_path}. To change a part, use edit. "
                "To replace it on purpose, write a file in $TMPDIR, and copy it over with cp."
            )
        self.before_change(file)
        if self.has_unread_save(file):
            raise ValueError(f"not written: {file_path} has changed meanwhile. Read it again.")
        if not file.exists():
            self._own_files.add(file)
        save(file, data)
        return f"Wrote {file_path}."

    def _find(self, path: str) -> Path:
        """Find the file that a path means, if the model may change it."""
        # Models write $TMPDIR/a.py or ${TMPDIR}/a.py here, as they would in the shell.
        path = re.sub(r"^\$\{?(\w+)\}?", lambda name: self.shell.env.get(name[1], "/"), path)
        file = (self.shell.workspace / os.path.expanduser(path)).resolve()
        if file.is_relative_to(self.shell.scratch):
            return file
        if not file.is_relative_to(self.shell.workspace) or ".git" in map(str.lower, file.parts):
            raise PermissionError("use a path relative to the workspace or in $TMPDIR, not in .git")
        return file


def is_utf_8(data: bytes) -> bool:
    """Decoding drops each byte that is not UTF-8, so only such a text comes back whole."""
    return data.decode(errors="ignore").encode() == data


def encode_like(data: bytes, text: str) -> bytes:
    """Give the text the line ends of most of a file, since the model cannot see them."""
    line_end = "\r\n" if data.count(b"\r\n") > data.count(b"\n") / 2 else "\n"
    return (re.sub(r"\r?\n", line_end, text) if b"\n" in data else text).encode()


def explain_mismatch(text: str, wanted: str) -> str:
    """Show the line at which `wanted` stops matching, beside the text's most similar line."""
    beginning = ""
    for line in wanted.splitlines(keepends=True):
        beginning += line
        if beginning not in text:
            break
    missing = beginning.splitlines()[-1]
    words = set(re.findall(r"\w+|\S", missing))

    def likeness(line: str) -> tuple[int, int]:
        """Shared words count first. Of two lines with as many, the shorter is the nearer."""
        return len(words.intersection(re.findall(r"\w+|\S", line))), -len(line)

    lines = text.split("\n")
    nearest = max(lines, key=likeness)
    # `!a` is `ascii()`, which spells out tabs and look-alikes, such as a no-break space.
    return f"Yours:\n{missing!a:.500}\nLine {lines.index(nearest) + 1}:\n{nearest!a:.500}"


def contents_of(file: Path) -> bytes | None:
    """A file's bytes, or None if there is no readable file."""
    with suppress(OSError):
        return file.read_bytes() if file.is_file() else None
    return None


def save(file: Path, data: bytes) -> None:
    """Write over the file in place, so that its owner, mode and links stay."""

    def overwrite(content: bytes) -> None:
        with file.open("r+b") as stream:  # "wb" would give up the file's disk space first.
            stream.write(content)
            stream.truncate()

    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    old = file.read_bytes()
    try:
        overwrite(data)
    except BaseException:  # The disk is full, or the run is being stopped.
        overwrite(old)
        raise


# ==== Git =========================================================================================
# The model's git only reads, because `git checkout`, `git stash` and `git reset` can each destroy a
# user's work. So a script named `git` is first on the commands' PATH. Our own calls go past it, to
# the real git. This section needs Tools.

# These commands only read. Each pattern, in bash's syntax, must match all the words after `git`.
READING_COMMANDS = (
    "(status|diff|log|show|blame|grep|describe|shortlog|archive|help|version)( .*)?",
    # These are the ones that scripts use, such as `ls-files` and `rev-parse`.
    "((ls|rev|diff|show|check)-[a-z]+|cat-file|merge-base|for-each-ref|name-rev)( .*)?",
    # `branch -vv` and `tag -l v1*` list things, whereas `branch NAME` would make one.
    "(branch|tag)( -[anrv]+| --all| --show-current| --no-color| --(sort|format)=[^ ]+)*"
    "( (-l|--list|--contains|--merged|--no-merged|--points-at)( .*)?)?",
    # `config --get user.name` and `config user.name` read, whereas a further word would write.
    "config( --global| --local| --bool| --show-origin)* (--get.*|-l|--list.*|[^ ]+[.][^ ]+)",
    "(stash|worktree|submodule|remote|reflog) (list|show|status|get-url)( .*)?",
    "submodule|remote( -v)?|reflog( -.*)?|symbolic-ref( -q| --short)* HEAD",
)

# `install_git` puts these variables at the script's top:
#   real_git    the path of the real program
#   top         the repository's top folder or, outside git, the workspace
#   common_dir  the .git folder that all of the repository's worktrees share
#   private     a folder of our own
#   temporary   the user's temporary folder
#   reading     READING_COMMANDS as one pattern
GIT_PREAMBLE = r"""
export TMPDIR=$temporary  # Apple's git leaves a file there, which is not the model's.
# Options before the command, such as `-C FOLDER`, decide which repository it means.
while [[ $1 == -* ]]; do
  case $1 in
    -C) CDPATH='' cd -P -- "$2" || exit; shift ;;
    -c | --git-dir | --work-tree) options+=("$1" "$2"); shift ;;
    *) options+=("$1") ;;
  esac
  shift
done
git() { "$real_git" "${options[@]}" "$@"; }
refuse() { echo "$1" >&2; exit 1; }
git_dir=$(git rev-parse --absolute-git-dir 2>/dev/null)

# Whatever is older than this script was there before the run, and so is the user's.
holds_old_files() { [[ $(find "$1" -maxdepth 2 ! -newer "$0" 2>/dev/null) ]]; }
# A repository that a test makes, in $TMPDIR or under .tox, is none of these three.
is_protected() {
  [[ $git_dir/ == "$common_dir"/* ]] ||  # the workspace's own, with its worktrees and submodules
    [[ $git_dir && $top == "${git_dir%.git}"* ]] ||  # one above it: /a/.git, if top is /a/b
    { [[ $git_dir == "$top"/* ]] && holds_old_files "$git_dir"; }  # one below it
}
# `init` and `clone` are about the path in their last word, or else the current folder.
for word in "$@"; do last_word=$word; done
[[ $last_word == */* ]] && folder=$last_word || folder=.
is_new_repository() { [[ $1 == init || $1 == clone ]] && ! holds_old_files "$folder"; }
# If no word is left, there was no command at all, as in `git --version`.
if [[ $# == 0 ]] || ! is_protected || is_new_repository "$1"; then
  git "$@"; exit
fi
if [[ $1 == mv || $1 == rm ]]; then
  refuse "git $1 is refused here. To move or delete a file, use plain mv or rm."
fi
"""
READ_ONLY_RULE = r"""
[[ $* =~ $reading ]] || refuse "Here git only reads. To change or undo something, edit the file."
# Even `git diff` rewrites the index, so the command gets a copy. Git judges by the index's time
# which files to compare, so -p keeps that. Without optional locks, no submodule's is rewritten.
export GIT_INDEX_FILE=$private/index.$$ GIT_OPTIONAL_LOCKS=0
trap 'rm -f "$GIT_INDEX_FILE"' EXIT
cp -p "$git_dir/index" "$GIT_INDEX_FILE" 2>/dev/null
git -c core.splitIndex=false "$@"
"""

PARTLY_GUARDED = """No program may run from {}, so git is guarded only where bash itself calls it, \
and not behind xargs, make or Python. To guard it everywhere, set TMPDIR to another folder."""

# The user's settings stay in force for our own calls, so line ends and filters work, but for these.
OWN_GIT_SETTINGS = (
    "core.hooksPath=/dev/null",  # The user's hooks are for the user's own work.
    "core.safecrlf=false",  # It would refuse a file with unusual line ends.
    "core.splitIndex=false",  # It would write a part of our index into .git.
)


def protect_git(shell: Shell) -> str:
    """Let the shell's commands only read the workspace's repository, and any above or below it.

    Return a warning for the user if this machine lets us guard it only in part.
    """
    # If a commit hook has started us, this variable names the user's index. With it, `git add` in
    # any other repository would write there.
    shell.env.pop("GIT_INDEX_FILE", None)
    # Git distrusts another user's repository, as in a container, unless a system file allows it.
    config = shell.private / "gitconfig"
    with suppress(OSError):  # Without git there is nothing to protect from.
        system_config = shell.env.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig")
        run_git(shell, "config", "--file", config, "include.path", system_config)
        run_git(shell, "config", "--file", config, "safe.directory", shell.workspace)
        shell.env["GIT_CONFIG_SYSTEM"] = str(config)
        install_git(shell, READ_ONLY_RULE)
        shell.env["PATH"] = f"{shell.private}:{shell.env['PATH']}"
        # Where no program may run from our folder, bash would pass over the script in silence.
        may_run = os.access(shell.private / "git", os.X_OK)
        write_start_up(shell, with_git_function=not may_run)
        if not may_run:
            return PARTLY_GUARDED.format(shell.private.parent)
    return ""


def write_start_up(shell: Shell, with_git_function: bool) -> None:
    """Every bash reads the file that BASH_ENV names, before it runs its command."""
    start_up, git = shell.private / "start-up", shell.private / "git"
    lines = [
        # A login shell has just set PATH anew, so ours goes in front again.
        f"shopt -q login_shell && PATH={shlex.quote(shell.env['PATH'])}:$PATH",
        f". {shlex.quote(shell.env.get('BASH_ENV') or os.devnull)}",  # This is the user's own file.
    ]
    if with_git_function:  # Bash can still read a script that may not be run as a program.
        lines.append(f'git() {{ bash {shlex.quote(str(git))} "$@"; }}')
    start_up.write_bytes(os.fsencode("\n".join(lines)))
    shell.env["BASH_ENV"] = str(start_up)


def install_git(shell: Shell, rule: str) -> None:
    """Write the script: its variables, the preamble, and the rule for a protected repository."""
    top = common_dir = shell.workspace
    with suppress(OSError):  # The workspace may be in no repository, and yet have some below it.
        top, common_dir = git_path(shell, "--show-toplevel"), git_path(shell, "--git-common-dir")
    variables = {
        "real_git": shutil.which("git"),
        "top": top,
        "common_dir": common_dir,
        "private": shell.private,
        "temporary": tempfile.gettempdir(),
        "reading": f"^({'|'.join(READING_COMMANDS)})$",
    }
    settings = "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in variables.items())
    script = shell.private / "git"
    script.write_bytes(os.fsencode(f"#!/usr/bin/env bash\n{settings}{GIT_PREAMBLE}{rule}"))
    script.chmod(0o755)


def run_git(shell: Shell, *arguments: str | Path, stdin: bytes = b"", **variables: str) -> bytes:
    """Run the real git in the workspace, and return its output. A failure raises OSError."""
    settings = [word for setting in OWN_GIT_SETTINGS for word in ("-c", setting)]
    own_path = os.getenv("PATH", os.defpath)  # The commands' PATH would lead to the script.
    variables |= {"PATH": own_path, "GIT_OPTIONAL_LOCKS": "0"}
    return run_program(shell, ["git", *settings, *arguments], stdin, variables)


def run_program(shell: Shell, command: list[Any], stdin: bytes, variables: Json) -> bytes:
    done = subprocess.run(
        command,
        cwd=shell.workspace,
        # Apple's git and Python leave a file in $TMPDIR, so they do not get the model's.
        env=shell.env | {"TMPDIR": tempfile.gettempdir()} | variables,
        input=stdin,
        capture_output=True,
        start_new_session=True,  # A second Ctrl-C must not kill it during the clean-up.
    )
    if done.returncode:
        raise OSError(clip(done.stderr.decode(errors="replace").strip(), 1000))
    return done.stdout


@functools.lru_cache(maxsize=8)  # A run asks again and again, and each answer takes a process.
def git_path(shell: Shell, question: str) -> Path:
    """Ask `git rev-parse` where one of the repository's folders is."""
    answer = os.fsdecode(run_git(shell, "rev-parse", question)).removesuffix("\n")
    return (shell.workspace / answer).resolve()


def is_in_git(shell: Shell) -> bool:
    """A folder whose files git all ignores is as good as outside."""
    listing = ["ls-files", "--cached", "--others", "--exclude-standard"]
    with suppress(OSError):
        return bool(run_git(shell, *listing) or not run_git(shell, "ls-files", "--others"))
    return False


def git_files(shell: Shell, *flags: str) -> list[str]:
    """What `git ls-files` lists with these flags. Outside git there is nothing."""
    with suppress(OSError):
        return split_names(run_git(shell, "ls-files", "-z", *flags))
    return []


def split_names(output: bytes) -> list[str]:
    """With -z, git ends each name with a zero byte, so a name may hold any other."""
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


# ==== Backup ======================================================================================
# Nobody can tell from a command's text which files it will change. So before the first call we copy
# the workspace, all but packages, caches and what does not fit. That copy is a file's original.
# Around each call we compare the files' stamps: their sizes and times. A stamp that changes during
# a call is the run's doing. One that changes between calls is the user's, and their version becomes
# the original, unless the run has changed that file already.
#
# An old file that the run has changed is one of two kinds:
#
#   It goes back     in the undo if it is likely the model's work: git tracks it, or the changing
#                    call named it (as db.sqlite3 or *.csv, whatever the folder), or it was deleted,
#                    or it is text that git does not ignore.
#   It is set aside  otherwise, since a build or the user's running app may own it. It stays as it
#                    is, and its old version is kept. Always set aside are our own log, and a SQLite
#                    database that could not go back together with its -wal or -journal.
#
# The patch is the old files of the first kind, and those new ones that a call named or that git
# does not ignore.
#
# `Watch` lists the files, and `Backup` copies them and notes their changes. At the end `UndoFolder`
# keeps the old versions, with a plan and a script. Only that script, when the user runs it, changes
# a file. Its code is the last part of this section, which needs Tools and Git.

MAX_OTHERS = 20_000  # One scan takes on at most this many files that git does not list.
# Some folders are not watched. They are known by their name, or by a sign that lies in them.
UNWATCHED_NAMES = (".git", "node_modules", ".undone")
PACKAGE_SIGNS = ("pyvenv.cfg", "conda-meta")
CACHE_SIGN = "CACHEDIR.TAG"

MAX_COPIED = 250_000_000  # This many bytes are copied of each group of files.
MAX_NAMED = 1_000_000_000  # The files that a call names are likely to change, and get more room.
MIN_SIZE = 10_000  # A tiny file takes time as well, so it counts as this many bytes.
MAX_SMALL = 2_000_000  # A file of more bytes is data, and not source code.
SPARE_ROOM = 200_000  # This many bytes are held for the undo's script, in case the disk fills up.

# Programs go on writing to such files, so unless git tracks one, it never stops the undo.
OUTPUT_NAMES = r"\.(log|out)$|(^|/)(junit|coverage|report)[^/]*\.xml$"

# The user is shown this id, so a file that holds it is a log of the run, as from `tee`.
RUN_ID = f"run-{os.urandom(4).hex()}"


class Stamp(NamedTuple):
    size: int
    ctime: int  # Any change moves this time on, and not even `cp -p` can set it back.
    mtime: int
    names: int  # A file with hard links has several.


class Watch:
    """Which files are watched. All names are relative to the workspace."""

    def __init__(self, shell: Shell, own: list[str]) -> None:
        self.shell, self.tree = shell, Tree(shell.workspace)
        self.names: set[str] = set()  # A file that is watched stays so.
        self.tracked: set[str] = set()
        self.listed: set[str] = set()  # the files that git tracks, or at least does not ignore
        # These two hold folders, each with a "/" at its end.
        self.too_large: tuple[str, ...] = ()  # In these, only git's files are watched.
        self._skipped = tuple(f"{name}/" for name in own)  # `own` names the agent's own folders.
        # These two are what the newest scan has found.
        self.stamps: dict[str, Stamp] = {}
        self.folder_modes: dict[str, int] = {}

    def scan(self) -> None:
        self.tree = Tree(self.shell.workspace)
        if not self.folder_modes:  # No folder has been walked yet.
            self._ask_git()  # Git's files need no room in the walk, so we must know them first.
        self.folder_modes = {}
        found = set(self._other_files())
        if found or self.too_large:  # Git is slow, and otherwise has nothing new to tell.
            self._ask_git()
        found |= self.listed - self.names
        self.names |= self.tracked | {name for name in found if not name.startswith(self._skipped)}
        # A folder that is too large would take too long to list again.
        present = [it for it in self.names if it.startswith(self.too_large) or self.tree.has(it)]
        self.tree = Tree(self.shell.workspace)  # The stamps need the memory of its listings.
        self.stamps = {name: stamp for name in present if (stamp := self._stamp_of(name))}

    def _stamp_of(self, name: str) -> Stamp | None:
        """Two scans share a stamp that has not changed, so it takes up memory only once."""
        old, new = self.stamps.get(name), stamp_of(self.tree.top + name)
        return old if old == new else new

    def git_names(self, *kinds: str) -> set[str]:
        """Git's files of these kinds. A nested repository is listed as if it were one file."""
        excluded = [f"--exclude={name}" for name in UNWATCHED_NAMES + LITTER]
        listing = git_files(self.shell, *kinds, "--exclude-standard", *excluded)
        # The Finder rewrites its file unasked, even if somebody has committed it.
        names = {name.removesuffix("/") for name in listing if not name.endswith(".DS_Store")}
        return {name if name in self.listed else self.tree.spelling_of(name) for name in names}

    def is_ignored(self, name: str) -> bool:
        """If git lists no file at all, it has no say in this workspace."""
        return bool(self.listed) and self.listed.isdisjoint([name, *folders_above(name)])

    def _ask_git(self) -> None:
        self.tracked |= self.git_names("--cached")
        self.listed |= self.tracked | self.git_names("--others")

    def _other_files(self) -> Iterator[str]:
        """Walk from the top down, and yield the files that we meet for the first time.

        The least crowded folder comes next. In a top of 4 folders, each of the 1,000 in data/ has a
        crowding of 5 * 1,001. So a data set comes last, and cannot use up the room of a deep .env.
        """
        room, queue = MAX_OTHERS, [(1, "")]
        while queue:
            crowding, folder = heapq.heappop(queue)
            if self._passes_over(folder):
                continue
            self.folder_modes[folder] = mode_of(self.tree.top + folder)
            subfolders, others = self._unknown_entries(folder)
            if len(others) > room:
                self.too_large += (prefix_of(folder),)
                self.folder_modes[folder] = UNWATCHED
                continue
            room -= len(others)
            yield from others
            for name in subfolders:
                heapq.heappush(queue, (crowding * (len(subfolders) + 1), name))

    def _passes_over(self, folder: str) -> bool:
        """Mark a folder that is not watched, and say so. The undo need not hear of a cache."""
        prefix = prefix_of(folder)
        if prefix in self.too_large:
            self.folder_modes[folder] = UNWATCHED
            return True
        if not folder:  # The workspace itself is watched, whatever it holds.
            return False
        entries = self.tree.entries(folder)
        holds_packages = any(prefix + sign in entries for sign in PACKAGE_SIGNS)
        is_cache = prefix + CACHE_SIGN in entries
        if holds_packages:
            self.folder_modes[folder] = UNWATCHED
        if (holds_packages or is_cache) and prefix not in self._skipped:
            self._skipped += (prefix,)
        return prefix in self._skipped

    def _unknown_entries(self, folder: str) -> tuple[list[str], list[str]]:
        """Return the subfolders to walk and the files not yet met, and mark the likes of .git."""
        subfolders: list[str] = []
        others: list[str] = []
        for name, is_folder in self.tree.entries(folder).items():
            if not is_folder and (name in self.names or name in self.listed):
                continue
            last_part = name.rpartition("/")[2]
            if last_part in UNWATCHED_NAMES:
                self.folder_modes[name] = UNWATCHED
            elif last_part not in LITTER:
                kind = subfolders if is_folder else others
                kind.append(name)
        return subfolders, others


class Backup:
    """The originals, and what the run has changed since they were copied."""

    def __init__(self, shell: Shell, own: list[str]) -> None:
        self.shell, self.workspace, self.watch = shell, shell.workspace, Watch(shell, own)
        # The clock may disagree with the files' times, so a folder's time marks the run's start.
        self.started = shell.private.stat().st_mtime_ns
        self.copies = Copies(shell.private / "backup")
        self.originals: dict[str, Copy] = {}
        self.saves: dict[str, Copy] = {}  # what the user has saved on top of a change
        self.changes: dict[str, Change] = {}
        self.made_during_job: set[str] = set()
        self.old_folder_modes: dict[str, int] = {}  # of the folders that a call has changed
        self.latest: dict[str, Stamp | None] = {}  # the files of the patch, with their stamps
        self._own = tuple(f"{name}/" for name in own)  # the agent's own files and folders
        # The watch's newest scan is compared with these two, from the scan before it.
        self._stamps: dict[str, Stamp] = {}
        self._folder_modes: dict[str, int] = {}
        self._to_copy: set[str] = set()  # the files that the user has saved since the last call
        # These files have changed, between calls or in one that did not name them, and no command
        # has named them since. So the model may not know what they hold.
        self._unread: set[str] = set()
        self._call: Words | None = None  # the call that has run since the last scan, if any
        self._has_begun = self._has_job = False

    # Before a call

    def before_command(self, command: str) -> None:
        self._before_call(Words(command))
        # Only a file's whole path counts as a look at it, and no wildcard does.
        self._unread -= {os.path.normpath(word) for word in re.findall(r"[\w./-]+", command)}

    def before_edit(self, file: Path) -> None:
        name = self._name_of(file)
        if file.is_relative_to(self.workspace):  # The editor's file is watched, even in a venv.
            self.watch.names.add(name)
        self._before_call(Words(os.path.basename(name)))

    def has_unread_save(self, file: Path) -> bool:
        """It is true only once for each save, since the model may know better."""
        name = self._name_of(file)
        is_unread = name in self._unread and file.exists()
        self._unread.discard(name)
        return is_unread

    def _name_of(self, file: Path) -> str:
        return Tree(self.workspace).spelling_of(os.path.relpath(file, self.workspace))

    def _before_call(self, words: Words) -> None:
        """Copy what the user has saved since the last call. Before the first, that is all files."""
        self._has_begun = True
        self.update()
        self.copies.make_folder()
        if files := self._to_copy & self._stamps.keys():
            # Each group has room of its own, so that images cannot crowd out uncommitted work.
            uncommitted = files & self.watch.git_names("--modified", "--others")
            committed = (files & self.watch.tracked) - uncommitted
            for group in (uncommitted, committed, files - uncommitted - committed):
                self._copy(group, MAX_COPIED)
        left_out = self._stamps.keys() - self.originals.keys() - self.changes.keys()
        self._copy(filter(words.mention, left_out), MAX_NAMED)
        self._to_copy, self._call = set(), words

    def _copy(self, names: Iterable[str], limit: int) -> None:
        """Copy the smallest files first, while there is room. A failure never stops a call."""
        room = min(limit, self.copies.room() // 2)  # The other half is for the groups to come.
        for size, name in sorted((self._stamps[name].size, name) for name in names):
            room -= max(size, MIN_SIZE)
            if room < 0:
                return
            if copy := self.copies.take(self.watch.tree.top + name):
                self._copies_for(name)[name] = copy
            elif name not in self.changes and not stamp_of(self.workspace / name):
                del self._stamps[name]  # It has gone since the scan, and not by a call.

    def _copies_for(self, name: str) -> dict[str, Copy]:
        """Once the run has changed a file, its original must stay, whatever the user saves."""
        return self.saves if name in self.changes else self.originals

    # Who has changed what

    def update(self) -> None:
        """Scan the files, and note who has changed which."""
        if not self._has_begun:
            return
        has_job = self.shell.has_jobs()
        self.watch.scan()
        stamps, folder_modes = self.watch.stamps, self.watch.folder_modes
        names = differing(self._stamps, stamps)
        # An old -wal is of no use without its database, so the two change together.
        databases = {database_of(name) for name in names}
        names |= {database for database in databases if database in stamps}
        for name in names:
            is_ours = f"{name}/".startswith(self._own)
            if self._call and not is_ours:
                self._note_change_by(self._call, name, companions=len(names) - 1)
            elif not is_ours:
                self._note_change_between_calls(name)
            # The run may be stopped in this loop, and its last scan must go on from there.
            if name in stamps:
                self._stamps[name] = stamps[name]
            else:
                del self._stamps[name]
        if self._call:
            for folder in differing(self._folder_modes, folder_modes):
                self.old_folder_modes.setdefault(folder, self._folder_modes.get(folder, NO_FOLDER))
        self._stamps, self._folder_modes = stamps, folder_modes
        self._call, self._has_job = None, has_job
        self.latest = {name: stamps.get(name) for name in self.changes if self._is_in_patch(name)}

    def _note_change_by(self, call: Words, name: str, companions: int) -> None:
        state, is_named = self._state_of(name), call.mention(name)
        if not is_named:
            last_state = self._last_state(name)
            if last_state and last_state != state:  # The user may have saved it while the call ran.
                self._unread.add(name)
        change = self.changes.setdefault(name, Change(is_new=name not in self._stamps))
        change.state = state
        change.is_named |= is_named
        if state:
            # A call that only looks at a database names it too, while the user's app writes to it.
            is_plain_edit = is_named and not is_binary(self.workspace / name)
            change.may_hold_users_work |= not is_plain_edit or self.is_older_than_run(name)
        change.companions = min(change.companions, companions)
        is_deleted = not state
        change.is_models_work = is_deleted or self._looks_like_models_work(name, change)
        if self._is_as_before(name, state):
            del self.changes[name]

    def _note_change_between_calls(self, name: str) -> None:
        change, last_state = self.changes.get(name), self._last_state(name)
        # The first scan meets every file here, so one with nothing to compare with is not read.
        state = self._state_of(name) if change or last_state else ""
        if last_state and last_state == state and not self._has_wal(name):
            return  # Only the stamp is new, as after a sync tool's tag or a save of the same bytes.
        # While a job of the model's runs in the background, we cannot tell who has done this.
        if self._has_job and name in self._stamps:
            change = self.changes.setdefault(name, Change(is_new=False))
        elif self._has_job and not change:
            self.made_during_job.add(name)  # It counts as the user's, but the undo names it.
        if change:
            change.is_shared = True
            change.is_models_work = self._looks_like_models_work(name, change)
            if self._is_as_before(name, state):
                del self.changes[name]
        self._to_copy.add(name)
        if (stamp := self.watch.stamps.get(name)) and stamp.ctime > self.started:
            self._unread.add(name)
        if outdated := self._copies_for(name).pop(name, None):
            self.copies.drop(outdated)

    def is_older_than_run(self, name: str) -> bool:
        """A changed file with such a time was moved here, or merely not watched until now."""
        return self.watch.stamps[name].mtime < self.started

    def _state_of(self, name: str) -> str:
        """What has no copy and was not written by the run, as a moved data set, is not read."""
        if name not in self.watch.stamps:
            return ""
        is_worth_reading = name in self.originals or not self.is_older_than_run(name)
        return state_of(self.workspace / name, may_read=is_worth_reading)

    def _last_state(self, name: str) -> str:
        """The state in which the model knows the file, or "" if it knows of none."""
        return self.changes[name].state if name in self.changes else self._original_state(name)

    def _original_state(self, name: str) -> str:
        return self.copies.state_of(self.originals[name].path) if name in self.originals else ""

    def _has_wal(self, name: str) -> bool:
        """Beside a -wal, the same bytes do not make the same database."""
        return f"{name}-wal" in self.watch.stamps

    def _is_as_before(self, name: str, state: str) -> bool:
        if not state:
            return self.changes[name].is_new
        return state == self._original_state(name) and not self._has_wal(name)

    def _looks_like_models_work(self, name: str, change: Change) -> bool:
        """This is the rule at the top of this section, but for deleted files and databases."""
        file = self.workspace / name
        if is_our_log(file):
            return False
        if name in self.watch.tracked or change.is_named:
            return True
        if self.watch.is_ignored(name):
            return False
        was_binary = name in self.originals and is_binary(self.originals[name].path)
        return change.is_new or not (was_binary or is_binary(file))

    def _is_in_patch(self, name: str) -> bool:
        change, other_parts = self.changes[name], self.other_parts_of(name)
        if not other_parts:  # It is an ordinary file.
            return change.is_models_work
        # A database counts only as a whole: the model has changed all its parts, or made them all.
        for part in [name, *other_parts]:
            other = self.changes.get(part)
            if not (other and other.is_models_work and other.is_new == change.is_new):
                return False
        return True

    def other_parts_of(self, name: str) -> list[str]:
        """The files that make, or made, one database together with this one."""
        return [it for it in parts_of(name) - {name} if it in self._stamps or it in self.changes]

    # The patch

    def files(self) -> list[str]:
        return sorted(self.latest)

    def old_files(self) -> set[str]:
        return {name for name in self.latest if not self.changes[name].is_new}

    def old_contents(self, name: str) -> bytes | None:
        return contents_of(Path(self.originals[name].path)) if name in self.originals else None

    def files_to_check(self) -> list[str]:
        """What a call named comes first. A formatter's or a build's many files come last."""

        def rank(name: str) -> tuple[bool, int, bool, bool]:
            change = self.changes[name]
            return (
                not change.is_named,
                change.companions,
                change.is_new,
                self.watch.is_ignored(name),
            )

        return sorted(self.files(), key=rank)


class Copy(NamedTuple):
    path: str
    size: int
    shared_inode: int  # the file's number on its disk if it had hard links, and otherwise 0


class Copies:
    """A private folder of copies. Together they take at most half of the disk that was free."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state_of = functools.cache(state_of)  # A copy never changes, so it is read only once.
        self._allowed = self._used = 0

    def make_folder(self) -> None:
        """Find out how much room there is, and hold a little back. That is done only once."""
        if self._allowed:
            return
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self._allowed = shutil.disk_usage(self.folder).free // 2
            self._used = min(SPARE_ROOM, self._allowed // 10)
            (self.folder / "spare").write_bytes(bytes(self._used))

    def room(self) -> int:
        """How many more bytes may be copied."""
        return self._allowed - self._used

    def take(self, file: str) -> Copy | None:
        """A database that is copied in mid-write is malformed, so the stamp must hold still."""
        path = f"{self.folder}/copy-{os.urandom(8).hex()}"
        for _ in range(5):  # An app seldom writes so often that every try meets it.
            with suppress(OSError):
                stamp = stamp_of(file)
                copy_file(file, path)
                if stamp and stamp == stamp_of(file):
                    shared_inode = os.lstat(file).st_ino if stamp.names > 1 else 0
                    self._used += max(stamp.size, MIN_SIZE)
                    return Copy(path, stamp.size, shared_inode)
            with suppress(OSError):
                os.unlink(path)  # If it is a link, the next try would write through it.
        return None

    def drop(self, copy: Copy) -> None:
        self._used -= max(copy.size, MIN_SIZE)
        with suppress(OSError):
            os.unlink(copy.path)


class Words:
    """The words of a command, from which we tell whether it names a file."""

    def __init__(self, command: str) -> None:
        self._words = set(re.findall(r"[\w.-]+", command))
        # `*.csv` is a wildcard that counts, whereas a bare `*` fits too much.
        starred = set(re.findall(r"[\w.*?-]+", command)) - self._words
        wildcards = [fnmatch.translate(word) for word in starred if word.strip(".*?-")]
        self._wildcards = re.compile("|".join(wildcards))

    def mention(self, name: str) -> bool:
        """Whether the file's last part stands in the command, or fits a wildcard there."""
        last_part = os.path.basename(name)
        # Comparing word by word also finds "my notes.txt", however it is quoted.
        stands_there = self._words.issuperset(re.findall(r"[\w.-]+", last_part))
        return stands_there or bool(self._wildcards.fullmatch(last_part))


def stamp_of(path: str | Path) -> Stamp | None:
    """It is None for anything but a file or a link."""
    try:
        facts = os.lstat(path)
    except OSError:
        return None
    if stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode):
        return Stamp(facts.st_size, facts.st_ctime_ns, facts.st_mtime_ns, facts.st_nlink)
    return None


def differing(old: Mapping[str, object], new: Mapping[str, object]) -> set[str]:
    """The names that have come, gone, or got another value."""
    return {name for name in old if old[name] != new.get(name)} | (new.keys() - old.keys())


def is_binary(path: str | Path) -> bool:
    """As in git, a zero byte near the start makes a file binary."""
    return b"\0" in head_of(path, 8000)


def is_our_log(file: Path) -> bool:
    return RUN_ID.encode() in head_of(file, MAX_SMALL)


def is_small_file(path: Path) -> bool:
    """A link counts, whereas a nested repository or a file that we may not read does not."""
    stamp = stamp_of(path)
    if not stamp or stamp.size > MAX_SMALL:
        return False
    return path.is_symlink() or os.access(path, os.R_OK)


# ---- The undo's folder ----


class UndoFolder:
    """What a run leaves for its undo: the old versions, plan.json and the script undo.py.

    before/ and after/ hold the patch, and aside/ the old versions of what was set aside. If the
    run has overwritten what the user saved on top of an earlier change, yours/ holds that save.
    """

    def __init__(self, backup: Backup) -> None:
        self.backup, self.changes, self.stamps = backup, backup.changes, backup.watch.stamps
        self.path = backup.shell.private.with_name(f"undo-{os.urandom(4).hex()}")
        self.old = backup.old_files()
        self.aside = self.changes.keys() - backup.latest.keys()

    def save(self) -> str:
        """Return the command that runs the script, or "" if there is nothing to undo."""
        backup, modes_now = self.backup, self.backup.watch.folder_modes
        old_folder_modes = {
            folder: old_mode
            for folder, old_mode in backup.old_folder_modes.items()
            if old_mode != modes_now.get(folder, NO_FOLDER)
        }
        has_lost_folder = any(folder not in modes_now for folder in old_folder_modes)
        has_work = bool(backup.latest) or has_lost_folder
        self._drop_needless_copies()
        try:
            self._choose()
        finally:  # Whatever else fails, the old versions must outlive the run.
            if has_work or backup.originals or backup.saves:
                self._keep_old_versions()
        if not has_work:
            return ""
        self._write_script(old_folder_modes)
        self._keep_new_versions()
        return shlex.join([sys.executable, str(self.path / "undo.py")])

    def remarks(self) -> dict[str, Collection[str]]:
        """What the user must know beyond the patch, as files under a heading."""
        backup, copied = self.backup, self.backup.originals.keys()
        new = {name for name, change in self.changes.items() if change.is_new}
        uncopied = self.changes.keys() - new - copied
        aside = self.aside & copied
        shared = {name for name in self.old - backup.saves.keys() if self.changes[name].is_shared}
        return {
            f"Changed, but left out of the undo; old versions in {self.path}/aside": aside,
            "New, but no part of the patch; there is no old version": self.aside & new,
            "Changed, but no copy of the old version could be kept": uncopied,
            "Changed between calls too, by you or by a running program": shared,
            f"Saved between calls, then changed again; see {self.path}/yours": backup.saves,
            "Too many files to watch in": {f"./{folder}" for folder in backup.watch.too_large},
        }

    # Choosing what the undo takes back

    def _choose(self) -> None:
        moved = self._moved_files()
        taken = self.old | moved.keys() | set(filter(self._is_models_new_file, self.backup.latest))
        old_endings = {Path(name).suffix for name in self.old}
        for name, change in self.changes.items():
            if name in moved:  # It equals an original, so nobody's work is in it.
                change.state, change.is_shared = moved[name], False
            parts = {name, *self.backup.other_parts_of(name)}
            change.stays = not parts <= taken  # If one part of a database stays, they all do.
            change.may_be_output = self._may_be_output(name, old_endings)

    def _moved_files(self) -> dict[str, str]:
        """The new files that hold the same as an original which goes back, with their states."""

        def without_mode(state: str) -> str:
            return state.partition(" ")[2]

        copies = [copy for name, copy in self.backup.originals.items() if name in self.old]
        new = [name for name in self.stamps if name in self.changes and self.changes[name].is_new]
        # Only files of the same size need to be read.
        sizes = {copy.size for copy in copies} & {self.stamps[name].size for name in new}
        old_states = [self.backup.copies.state_of(it.path) for it in copies if it.size in sizes]
        known = set(map(without_mode, old_states))
        candidates = [name for name in new if self.stamps[name].size in sizes]
        states = {name: state_of(self.backup.workspace / name) for name in candidates}
        return {name: state for name, state in states.items() if without_mode(state) in known}

    def _is_models_new_file(self, name: str) -> bool:
        change = self.changes[name]
        if not (change.is_new and name in self.stamps):
            return False
        may_be_upload = not change.is_named and is_binary(self.backup.workspace / name)
        return not (may_be_upload or self.backup.is_older_than_run(name))

    def _may_be_output(self, name: str, old_endings: set[str]) -> bool:
        """Whether a later change to this file is likely a program's, and not the user's work."""
        change = self.changes[name]
        if re.search(OUTPUT_NAMES, name) and name not in self.backup.watch.tracked:
            return True
        # If Python files go back, a new one such as a migration must not stay behind them.
        if not change.is_new or Path(name).suffix in old_endings:
            return False
        return change.is_shared or not change.is_named

    # Filling the folder

    def _drop_needless_copies(self) -> None:
        """What the workspace still has needs no copy. Dropping those makes room on a full disk."""
        backup = self.backup
        (backup.copies.folder / "spare").unlink(missing_ok=True)
        for name in backup.originals.keys() - self.changes.keys():
            backup.copies.drop(backup.originals.pop(name))
        for name, copy in list(backup.saves.items()):
            if state_of(copy.path) == backup.watch.tree.state_of(name):
                backup.copies.drop(backup.saves.pop(name))

    def _keep_old_versions(self) -> None:
        """Renaming works even on a full disk. A copy that cannot get its file's name keeps ours."""
        self.backup.copies.folder.rename(self.path)
        for name, copy in self.backup.saves.items():
            self._put(os.rename, self.path / Path(copy.path).name, f"yours/{name}")
        for name, copy in self.backup.originals.items():
            ours, place = Path(copy.path).name, "before" if name in self.old else "aside"
            is_renamed = self._put(os.rename, self.path / ours, f"{place}/{name}")
            self.changes[name].old_version = f"{place}/{name}" if is_renamed else ours
            self.changes[name].shared_inode = copy.shared_inode

    def _write_script(self, old_folder_modes: dict[str, int]) -> None:
        if not UNDO_CODE:
            raise OSError(f"the undo's own code is in no file; old versions are in {self.path}")
        modes_now = self.backup.watch.folder_modes
        plan = {
            "workspace": str(self.backup.workspace),
            "changes": {name: vars(change) for name, change in self.changes.items()},
            "old_folder_modes": old_folder_modes,
            "modes_left": {name: modes_now.get(name, NO_FOLDER) for name in old_folder_modes},
            "too_large": self.backup.watch.too_large,
            "made_during_job": sorted(self.backup.made_during_job),
        }
        (self.path / "plan.json").write_text(json.dumps(plan))
        script = f"{UNDO_IMPORTS}\n{UNDO_CODE}\nundo_from_command_line()\n"
        (self.path / "undo.py").write_text(script, encoding="utf-8")

    def _keep_new_versions(self) -> None:
        """Fill after/. A new file is there only for the diff, so a large one is left out."""
        for place in ("before", "after"):
            with suppress(OSError):
                (self.path / place).mkdir()
        # The old files come first, since the undo overwrites them and the disk may fill up.
        for name in sorted(self.backup.latest, key=lambda name: name not in self.old):
            file = self.backup.workspace / name
            if name in self.stamps and (name in self.backup.originals or is_small_file(file)):
                self._put(copy_file, file, f"after/{name}")

    def _put(self, move_or_copy: Callable[[Path, Path], object], file: Path, name: str) -> bool:
        target = self.path / name
        # A link that we have saved could lead to the user's files, so nothing goes below one.
        if os.path.realpath(target.parent) == str(target.parent):
            with suppress(OSError):
                target.parent.mkdir(parents=True, exist_ok=True)
                move_or_copy(file, target)
                return True
        return False


# ---- undo.py begins ----
# The undo takes back the whole patch, or touches nothing, and it deletes no file. First it checks
# every file. If nothing is in the way, the new files move out into .undone/, and the old ones go
# back. If one replaces what may be the user's work, .undone/ keeps that too. Last, the undo says
# what is still not as it was.
#
# The agent shares this code, and copies it into each undo's folder as the script undo.py. So it may
# use nothing but the standard library.

MAX_HASHED = 100_000_000  # A file of more bytes is known by its size and time, and is not read.
LITTER = ("__pycache__", ".DS_Store")  # Python and the Finder leave these in any folder.
# These stand in for a folder's mode where there is none to note.
NO_FOLDER = 0
UNWATCHED = -1

# What is in the undo's way. Each follows a file's name.
CHANGED_SINCE = "has changed since the run, and that change would be undone too."
CHANGED_BETWEEN = "was also changed between the run's calls, by you or by a running program."
NO_COPY = "cannot go back, because no copy of its old version could be kept."
OTHER_AGE = "would not match its database after the undo, which ruins it. Stop your app first."
IN_THE_WAY = "stands where an old file or folder must go, and may hold your work."
NO_PERMISSION = "cannot be changed with your permissions."
MOVED_HERE = "has no copy, and seems to be {!r}. Move the folder that holds it back yourself."
HOW_TO_GO_ON = """Nothing was changed. To go on all the same, add --force. The undo then does what \
it can, and moves your later versions to .undone/ in the workspace."""
# What the undo has left.
STILL_NEW = "is new here, but may be yours or your app's. It may be the only copy."
STILL_CHANGED = "has changed, but a build or your app may own it. Its old version is {!r}."
DATABASE_HINT = " To go back to that, stop your app, move any -wal away, and copy the old files."


@dataclass
class Change:
    """What we know of a file that the run has changed."""

    is_new: bool
    state: str = ""  # as the last call left it
    is_named: bool = False  # whether a call that changed it also named it
    companions: int = sys.maxsize  # the fewest other files that a call has changed along with it
    is_shared: bool = False  # whether it has changed between calls too
    is_models_work: bool = False
    may_hold_users_work: bool = False  # A save during a call looks like the call's own change.
    # The rest is filled in when the run ends.
    stays: bool = False  # whether the undo leaves it alone
    may_be_output: bool = False  # If such a file changes again, as a log does, it stays as well.
    old_version: str = ""  # the path of its original in the undo's folder
    shared_inode: int = 0  # If it had hard links, this is the number of the file that they share.


def state_of(path: str | Path, may_read: bool = True) -> str:
    """A file's mode and contents in a few words. What is no file or link has the state ""."""
    with suppress(OSError):
        facts = os.lstat(path)
        if stat.S_ISLNK(facts.st_mode):
            return f"link {os.readlink(path)}"
        if not stat.S_ISREG(facts.st_mode):
            return ""
        if facts.st_size > MAX_HASHED or not (may_read and os.access(path, os.R_OK)):
            return f"{facts.st_mode:o} {facts.st_size} bytes from {facts.st_mtime_ns}"
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while block := file.read(2**16):
                digest.update(block)
        return f"{facts.st_mode:o} {digest.hexdigest()}"
    return ""


def copy_file(source: str | Path, target: str | Path) -> None:
    """The copy has the same state. Only a huge one keeps its time, or `make` would miss an undo."""
    shutil.copyfile(source, target, follow_symlinks=False)  # This writes in place.
    facts = os.lstat(source)
    if facts.st_mode != os.lstat(target).st_mode:  # Only a file's owner may set its mode.
        shutil.copymode(source, target, follow_symlinks=False)
    if facts.st_size > MAX_HASHED:
        os.utime(target, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def head_of(path: str | Path, size: int) -> bytes:
    """The first bytes of a plain file. Anything else has none."""
    if os.path.isfile(path) and not os.path.islink(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read(size)
    return b""


def mode_of(folder: str | Path) -> int:
    try:
        return os.lstat(folder).st_mode
    except OSError:
        return NO_FOLDER


def database_of(name: str) -> str:
    """SQLite keeps a database's newest changes in files beside it. Any other name stays."""
    return re.sub(r"-(wal|journal|shm)$", "", name)


def parts_of(name: str) -> set[str]:
    """The files that must be of one age with this one, or a database is malformed."""
    database = database_of(name)
    return {name, database, f"{database}-wal", f"{database}-journal"}


def prefix_of(folder: str) -> str:
    """What the names in a folder start with: "a/b/" for "a/b", and "" for the top."""
    return f"{folder}/" if folder else ""


def folders_above(name: str) -> Iterator[str]:
    """Of "a/b/c.py" they are "a/b" and "a"."""
    while name := name.rpartition("/")[0]:
        yield name


class Tree:
    """One look at the workspace, in which each file has one name.

    A file counts only under the name that its folder lists. So a name below a link is no file, and
    neither is readme.md beside README.md, though a Mac would open both.
    """

    def __init__(self, workspace: str | Path) -> None:
        self.top = f"{workspace}/"
        self._entries: dict[str, dict[str, bool]] = {}  # Each folder is listed only once.
        self._spellings: dict[str, dict[str, str]] = {}

    def entries(self, folder: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder itself. The top folder is ""."""
        if folder not in self._entries:
            found, prefix = {}, prefix_of(folder)
            if not folder or self.is_folder(folder):
                with suppress(OSError), os.scandir(self.top + folder) as listing:
                    found = {prefix + it.name: it.is_dir(follow_symlinks=False) for it in listing}
            self._entries[folder] = found
        return self._entries[folder]

    def has(self, name: str) -> bool:
        return name in self.entries(name.rpartition("/")[0])

    def is_folder(self, name: str) -> bool:
        return self.entries(name.rpartition("/")[0]).get(name, False)

    def state_of(self, name: str) -> str:
        return state_of(self.top + name) if self.has(name) else ""

    def spelling_of(self, name: str) -> str:
        """The name as the folders list it. It differs on a disk that ignores case and accents."""

        def folded(text: str) -> str:
            return unicodedata.normalize("NFD", text).casefold()

        if not name or self.has(name):
            return name
        folder = self.spelling_of(os.path.dirname(name))
        name = os.path.join(folder, os.path.basename(name))
        if self.has(name) or not os.path.lexists(self.top + name):
            return name
        if folder not in self._spellings:
            self._spellings[folder] = {folded(entry): entry for entry in self.entries(folder)}
        return self._spellings[folder].get(folded(name), name)


class Plan:
    """What a run has changed, as it wrote it down in the undo's folder."""

    def __init__(self, folder: Path) -> None:
        plan = json.loads((folder / "plan.json").read_text())
        self.folder, self.workspace = folder, Path(plan["workspace"])
        self.changes = {name: Change(**facts) for name, facts in plan["changes"].items()}
        self.too_large: list[str] = plan["too_large"]
        self.made_during_job: list[str] = plan["made_during_job"]
        self.folder_modes: dict[str, int] = {}  # the old folders that must come back as they were
        self.new_folders: set[str] = set()
        self.old_unwatched: set[str] = set()
        for name, old_mode in plan["old_folder_modes"].items():
            if old_mode == NO_FOLDER:
                self.new_folders.add(name)
            elif old_mode == UNWATCHED:
                self.old_unwatched.add(name)
            else:
                # If the user has set a folder's mode since, we take away rights but add none.
                mode_now = mode_of(self.workspace / name)
                is_set_by_user = stat.S_ISDIR(mode_now) and mode_now != plan["modes_left"][name]
                self.folder_modes[name] = old_mode & mode_now if is_set_by_user else old_mode

    def old_version(self, name: str) -> Path | None:
        """The file's original, if it had one and that is still there."""
        change = self.changes.get(name)
        if change and change.old_version and os.path.lexists(self.folder / change.old_version):
            return self.folder / change.old_version
        return None

    def is_written_in_place(self, name: str) -> bool:
        """That keeps a file's owner and hard links. But through a new link it would hit another."""
        file, change = self.workspace / name, self.changes[name]
        if file.is_symlink() or (self.folder / change.old_version).is_symlink():
            return False
        try:
            file.open("r+b").close()  # It may be missing, read-only, or a program that is running.
        except OSError:
            return False
        facts = file.stat()
        return facts.st_nlink == 1 or facts.st_ino == change.shared_inode

    def is_as_before(self, name: str, state: str) -> bool:
        if old_version := self.old_version(name):
            return state == state_of(old_version)
        return self.changes[name].is_new and not state


class Steps:
    """What the undo must do, and what is in its way. Working that out changes nothing.

    The steps are those of --force. Without obstacles, they touch only what the run left.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.tree = plan, Tree(plan.workspace)
        self.moving_out: set[str] = set()
        self.going_back: set[str] = set()
        self.obstacles: dict[str, str] = {}
        self._as_before: set[str] = set()
        for name in counted("Checking", plan.changes):
            if not plan.changes[name].stays:
                self._check_file(name, plan.changes[name])
        for name in self.moving_out | self.going_back:
            self._check_database(name)
        self._check_places()
        self._check_permissions()
        self._check_unwatched()

    def _check_file(self, name: str, change: Change) -> None:
        state = self.tree.state_of(name)
        has_changed_again = change.is_shared or state != change.state
        if self.plan.is_as_before(name, state):
            self._as_before.add(name)
        elif has_changed_again and change.may_be_output:
            return  # It stays, and the report names it.
        elif not (change.is_new or self.plan.old_version(name)):
            self.obstacles[name] = NO_COPY
        else:
            step = self.moving_out if change.is_new else self.going_back
            step.add(name)
            if has_changed_again:
                self._leave_to_force(name, CHANGED_BETWEEN if change.is_shared else CHANGED_SINCE)

    def _leave_to_force(self, name: str, reason: str) -> None:
        """Note an obstacle, and that --force would move it out."""
        self.obstacles.setdefault(name, reason)
        if self.tree.has(name):
            self.moving_out.add(name)

    def _check_database(self, name: str) -> None:
        """A database moves out and goes back only as a whole."""
        parts = parts_of(name)
        if any(self.obstacles.get(part) == NO_COPY for part in parts):
            self.moving_out -= parts
            self.going_back -= parts
            return
        for part in filter(self.tree.has, parts):
            if not (part in self.moving_out or part in self.going_back or part in self._as_before):
                self._leave_to_force(part, OTHER_AGE)
        if any(part in self.obstacles for part in parts):
            parts.add(f"{database_of(name)}-shm")  # It is the index of the -wal.
            self.moving_out.update(filter(self.tree.has, parts))
            self.going_back.update(filter(self.plan.old_version, parts))

    def _check_places(self) -> None:
        """Whatever has taken the place of an old file or folder must be on its way out."""
        folders = set(self.plan.folder_modes)
        for name in self.going_back.union(self.plan.folder_modes):
            folders.update(folders_above(name))
        for found in map(self.tree.spelling_of, folders):
            if not (self.tree.is_folder(found) or self._will_be_gone(found)):
                self._leave_to_force(found, IN_THE_WAY)
        for name in self.going_back:
            found = self.tree.spelling_of(name)
            is_something_else = found != name or self.tree.is_folder(name)
            if is_something_else and not self._will_be_gone(found):
                self._leave_to_force(found, IN_THE_WAY)

    def _will_be_gone(self, name: str) -> bool:
        if name in self.moving_out or not self.tree.has(name):
            return True
        if name not in self.plan.new_folders or not self.tree.is_folder(name):
            return False
        entries = self.tree.entries(name)
        return all(os.path.basename(it) in LITTER or self._will_be_gone(it) for it in entries)

    def _check_permissions(self) -> None:
        for name in self.moving_out | self.going_back:
            nearest_folder = next(filter(self.tree.is_folder, folders_above(name)), "")
            if os.access(self.tree.top + nearest_folder, os.W_OK):
                continue
            if name in self.moving_out or not self.plan.is_written_in_place(name):
                self.obstacles.setdefault(name, NO_PERMISSION)

    def _check_unwatched(self) -> None:
        """If the run has moved a repository, the undo would part its files from their .git."""
        gone = {os.path.basename(it): it for it in self.plan.old_unwatched if not self.tree.has(it)}
        for name in filter(self.tree.has, self.plan.new_folders):
            if old_name := gone.get(os.path.basename(name)):
                self.obstacles.setdefault(name, MOVED_HERE.format(old_name))


class Undo:
    """Takes the steps, and notes each for the report."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.workspace = plan, plan.workspace
        self.done: list[str] = []

    def run(self, steps: Steps) -> None:
        saves = self.plan.folder / "yours"
        if steps.obstacles and saves.exists():  # These are the user's later versions too.
            shutil.copytree(saves, self._place_for("saved-between-calls"), symlinks=True)
        for name in counted("Moving out", steps.moving_out):
            if steps.moving_out.isdisjoint(folders_above(name)):  # Else it has gone with a folder.
                self._move_out(name)
                whose = "your version of " if name in steps.obstacles else ""
                self.done.append(f"Moved out: {whose}{name!r}")
        for folder in sorted(self.plan.new_folders, reverse=True):  # The deepest come first.
            if steps.tree.is_folder(folder):
                self._remove_if_empty(folder)
        for folder in sorted(self.plan.folder_modes):
            self._make_folder(folder)
        for name in counted("Putting back", steps.going_back):
            self._put_back(name)
        for folder, mode in self.plan.folder_modes.items():
            (self.workspace / folder).chmod(mode)

    @functools.cached_property
    def _undone(self) -> Path:
        """Make and announce a folder for what moves out, the first time that one is needed.

        It lies in the workspace, which outlasts /tmp.
        """
        top = self.workspace / ".undone"
        top.mkdir(exist_ok=True)
        with suppress(FileExistsError), open(top / ".gitignore", "x") as rules:
            rules.write("*\n")
        folder = tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-"), dir=top)
        self.done.append(f"What moves out, or may hold work of yours, is kept in {folder}")
        return Path(folder)

    def _place_for(self, name: str) -> Path:
        (self._undone / name).parent.mkdir(parents=True, exist_ok=True)
        return self._undone / name

    def _move_out(self, name: str) -> None:
        shutil.move(self.workspace / name, self._place_for(name))

    def _remove_if_empty(self, folder: str) -> None:
        if not (self.workspace / folder).is_dir():  # It has moved out as a whole.
            return
        names = os.listdir(self.workspace / folder)
        if all(name in LITTER for name in names):
            for name in names:
                self._move_out(f"{folder}/{name}")
            (self.workspace / folder).rmdir()
            self.done.append(f"Removed the empty folder {folder!r}")

    def _make_folder(self, folder: str) -> None:
        """It gets its old mode, but stays open to us until its files are back."""
        path = self.workspace / folder
        if not path.is_dir():
            path.mkdir(parents=True)
            self.done.append(f"Put back: {folder + '/'!r}")
        path.chmod(self.plan.folder_modes[folder] | stat.S_IRWXU)

    def _put_back(self, name: str) -> None:
        """What lies there is written over or, where that cannot be done, moves out first."""
        file, change = self.workspace / name, self.plan.changes[name]
        if self.plan.is_written_in_place(name):
            if change.may_hold_users_work:
                copy_file(file, self._place_for(name))
        elif os.path.lexists(file):
            self._move_out(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        copy_file(self.plan.folder / change.old_version, file)
        self.done.append(f"Put back: {name!r}")


def what_is_left(plan: Plan) -> dict[str, str]:
    """Look at the workspace again, and say of all that is not as it was why that is."""
    tree = Tree(plan.workspace)
    changed = [it for it in sorted(plan.changes) if not plan.is_as_before(it, tree.state_of(it))]
    # The new files come first, or a build's hundreds would bury the line about a database.
    new = [name for name in changed if plan.changes[name].is_new]
    left = dict.fromkeys([*new, *filter(tree.has, plan.made_during_job)], STILL_NEW)
    explained = {folder for name in left for folder in folders_above(name)}
    for folder in filter(tree.is_folder, sorted(plan.new_folders - explained)):
        left[folder] = "is a new folder, but what it still holds may not be the model's work."
    for folder in plan.too_large:
        left[f"./{folder}"] = "held too many files to watch, so the run may have changed some."
    for folder in plan.old_unwatched:
        if not tree.has(folder):
            left[folder] = "is no longer here. It was not watched, so it has no copy."
    for name in changed:
        if not plan.changes[name].is_new:
            left[name] = how_to_get_back(name, plan.old_version(name))
    return left


def how_to_get_back(name: str, old_version: Path | None) -> str:
    if not old_version:
        return NO_COPY
    is_database = name != database_of(name) or head_of(old_version, 13) == b"SQLite format"
    return STILL_CHANGED.format(str(old_version)) + (DATABASE_HINT if is_database else "")


def counted(doing: str, names: Collection[str]) -> Iterator[str]:
    """Yield the names in order. With thousands of them, show that the work goes on."""
    for number, name in enumerate(sorted(names)):
        if len(names) > 1000 and number % 2000 == 0:
            with suppress(OSError):  # A reader that has gone must not stop the undo halfway.
                print(f"{doing}: {number:,} of {len(names):,} files", file=sys.stderr)
        yield name


def undo_from_command_line() -> None:
    about = "Take back the whole patch of one run, or change nothing. No file is deleted."
    forcing = "go on despite obstacles; what you have saved since moves to .undone/"
    parser = argparse.ArgumentParser(description=about, allow_abbrev=False)
    parser.add_argument("--force", action="store_true", help=forcing)
    is_forced = parser.parse_args().force

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # So far Ctrl-C may end it, without a traceback.
    plan = Plan(Path(__file__).resolve().parent)
    if not plan.workspace.is_dir():
        sys.exit(f"Nothing was changed, because the workspace {plan.workspace} has gone.")
    steps = Steps(plan)
    if steps.obstacles and not is_forced:
        lines = [f"{name!r} {reason}" for name, reason in sorted(steps.obstacles.items())]
        sys.exit("\n".join([*lines, HOW_TO_GO_ON]))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # From here on, a stop would leave half a file.
    undo = Undo(plan)
    try:
        undo.run(steps)
    except OSError as error:
        sys.exit("\n".join([*undo.done, f"The undo stopped early, and can be run again: {error}"]))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The work is done, so `| head` may end it.
    left = what_is_left(plan)
    for line in undo.done + [f"Left: {name!r} {reason}" for name, reason in left.items()]:
        print(line)
    if left:
        print("Not all is as it was before the run: see the lines above that start with Left.")
    else:
        print("All that the run changed is as it was before. Packages and caches are not watched.")


# ---- undo.py ends ----

UNDO_IMPORTS = """\
from __future__ import annotations

import argparse
import functools
import hashlib
import json
import os
import re
import shutil
import signal
import stat
import sys
import tempfile
import time
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
"""


def read_undo_code() -> str:
    """`linecache` finds the source of whatever holds these lines, be it a file or a notebook."""
    source = read_undo_code.__code__.co_filename
    lines = linecache.getlines(source, globals())
    if os.path.isfile(source):  # A file can be read again, so its lines need not stay in memory.
        linecache.cache.pop(source, None)
    found = re.search(r"(?ms)^# -+ undo\.py begins -+\n(.*?)^# -+ undo\.py ends", "".join(lines))
    return found[1] if found else ""


UNDO_CODE = read_undo_code()  # It is read now, since the model may edit this very file.


# ==== Solve =======================================================================================
# This makes the loop a coding agent. A short prompt says what is wanted, a footer under each turn
# keeps the model to the clock, and an answer stands only if the patch passes its checks. However
# the run ends, it leaves through one clean-up that nothing interrupts. `Job` is what every run has,
# and `EverydayJob` adds the backup and the undo. This section needs all those above. It runs
# without Contest, from which it picks the job and the patch for `--source-only`.

SYSTEM_PROMPT = "You are a software engineer. You act only by calling tools."
TASK_PROMPT = """Resolve this issue in the repository, which is the current folder. Fix the root \
cause with the edit tool, where the wrong value is made and not where it is used, also in sibling \
code that shares it. Cover every part of the issue. Confirm with a quick reproduction and cases \
beyond the issue's example, since a fix that it suggests may be wrong. Run nearby tests; some may \
fail already or encode the bug. End with a short summary and a last line DONE."""
NOT_DONE_NOTE = "No tool was called. To act, send the call alone. If all is finished, reply DONE."
NO_CHANGE_NOTE = """No file has changed. If the issue needs a change, make it with the edit tool. \
If it needs none, reply DONE."""
SHORT_TIMEOUT_NOTE = "\n[It got so little time because an earlier call of this reply timed out.]"
DONE = r"(?im)^[*`# ]*DONE[*`.! ]*\Z"  # It is the last line, perhaps dressed up as **DONE**.

MAX_ATTEMPTS = 3  # This many answers may fail the checks.
MAX_SHOWN = 2_000  # A file of fewer characters is cheaper to show than to ask for.
SHORT_TIMEOUT = 10  # After a time-out, the reply's other commands get this many seconds.
MAX_LISTED = 30  # The user is shown this many files under one heading.
SOURCE_ENDINGS = (".py", ".ipynb")  # Only these files are checked for syntax errors.
MAX_COMPILED = 100  # A fix changes a handful of files, and each takes a process to compile.
COMPILE = """import sys; sys.tracebacklimit = 0
compile(sys.stdin.buffer.read(), sys.argv[1], "exec")"""
TEST_RUNNERS = {  # Django and SymPy have no pytest, and each can be known by one file.
    "tests/runtests.py": "python tests/runtests.py LABEL",
    "sympy/abc.py": "python -c \"import sympy; sympy.test('PATH')\"",
}


def solve(
    task: str,
    *,
    workspace: str | Path = ".",
    client: Client | None = None,
    time_limit: float = TIME_LIMIT,
    memory_limit: int = MEMORY_LIMIT,
    max_attempts: int = MAX_ATTEMPTS,
    check: str = "",
    source_only: bool = False,
    ignore: Iterable[str | Path] = (),  # files that are no part of the patch
    task_file: str | Path | None = None,  # where the task came from
) -> Result:
    """Resolve an issue. Call it from the main thread, because its clock is a signal."""
    client = client or Client.from_env(patience=time_limit)
    clock = Clock(time_limit)
    with clock.catching_signals(), closing(Shell(workspace, memory_limit)) as shell:
        client.on_event("notice", f"{RUN_ID}: {task_file or 'a task'} in {shell.workspace}")
        own = own_names(shell, ignore)
        job: Job
        if source_only:
            job = ContestJob(client, Snapshots(shell, own), clock, check, max_attempts)
        else:
            job = EverydayJob(client, Backup(shell, own), clock, check, max_attempts)
        result = job.work(task)
        shell.kill_all()  # No command may still be writing during the last look at the files.
        try:
            job.hand_in(result)
        except OSError as error:
            job.tell_user(f"The clean-up stopped early: {error}")
        result.changed = job.patch.files()
    result.ok = job.is_worth_having(result)
    job.report(result)
    return result


def own_names(shell: Shell, ignore: Iterable[str | Path]) -> list[str]:
    """The files and folders in the workspace that are the agent's own, and no part of the patch."""
    paths = [Path(path).resolve() for path in (*ignore, shell.scratch, shell.private)]
    return [str(it.relative_to(shell.workspace)) for it in paths if shell.workspace in it.parents]


class Stop(BaseException):
    """Ends the job, with a status and a reason. Being no `Exception`, no tool swallows it."""


class Clock:
    """The deadline and the user's signals. Each raises `Stop`, wherever the job is waiting."""

    def __init__(self, time_limit: float) -> None:
        self.time_limit = time_limit
        self.started = time.monotonic()
        self.may_interrupt = False  # It is off during the clean-up.

    def seconds_left(self) -> float:
        reserve = 1 + self.time_limit / 20  # Python's start and the clean-up take time too.
        return self.time_limit - reserve - self.seconds_used()

    def seconds_used(self) -> float:
        return time.monotonic() - self.started

    def share_used(self) -> float:
        return self.seconds_used() / self.time_limit

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        numbers = [signal.SIGALRM, signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under `nohup` it stays ignored.
            numbers.append(signal.SIGHUP)
        old_handlers = {number: signal.signal(number, self._ring) for number in numbers}
        # The alarm repeats, because Python drops an exception that is raised inside a `__del__`.
        signal.setitimer(signal.ITIMER_REAL, max(self.seconds_left(), 0.001), 0.1)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            for number, handler in old_handlers.items():
                signal.signal(number, handler)

    def _ring(self, number: int, frame: object) -> None:
        if not self.may_interrupt:
            return
        if number == signal.SIGALRM:
            raise Stop("timeout", "The time is up.")
        raise Stop("interrupted", f"Stopped by {signal.Signals(number).name}.")


class Patch(Protocol):
    """What a job asks about the changed files. `Backup` answers it, and so do `Snapshots`."""

    shell: Shell

    @property
    def latest(self) -> object:
        """Something that differs from its earlier value if the patch has changed."""

    def before_edit(self, file: Path) -> None:
        """The editor is about to change this file."""

    def update(self) -> None:
        """Look at the workspace again, or raise OSError."""

    def files(self) -> list[str]:
        """All files of the patch: the changed, the new and the deleted."""

    def old_files(self) -> set[str]:
        """Those of them that were there before the run."""

    def old_contents(self, name: str) -> bytes | None:
        """What a file held before the run, if that is known."""

    def files_to_check(self) -> list[str]:
        """The files that must compile, with the likeliest to hold the model's mistake first."""


def deleted_files(patch: Patch) -> set[str]:
    return {name for name in patch.old_files() if not stamp_of(patch.shell.workspace / name)}


class Syntax:
    """Finds the syntax errors that a patch has brought in."""

    def __init__(self, patch: Patch) -> None:
        self.patch, self.shell = patch, patch.shell
        self.errors: dict[str, str] = {}
        self.unchecked: list[str] = []  # the files beyond MAX_COMPILED
        self.trusts_path = False  # whether the first Python on PATH is surely the project's
        self._compile = functools.cache(self._run_compiler)  # Most calls change no file.

    def check(self) -> None:
        sources = [name for name in self.patch.files_to_check() if name.endswith(SOURCE_ENDINGS)]
        names = [name for name in sources if os.path.isfile(self.shell.workspace / name)]
        names.sort(key=lambda name: name not in self.errors)  # A known error is not crowded out.
        errors = {name: self._new_error(name) for name in names[:MAX_COMPILED]}
        self.errors = {name: error for name, error in errors.items() if error}
        self.unchecked = names[MAX_COMPILED:]

    def _new_error(self, name: str) -> str:
        """A file that never compiled, such as a template, is not the model's fault."""
        source = contents_of(self.shell.workspace / name)
        if source is None:  # We may not read it.
            return ""
        error = self._error_in(name, source)
        if error and any(self._error_in(name, old) for old in self._old_versions(name, source)):
            return ""
        return error

    def _old_versions(self, name: str, source: bytes) -> Iterator[bytes]:
        """What a file held before the run, here or, if it has been moved, in its old place."""
        if (old := self.patch.old_contents(name)) is not None:
            yield old
            return
        for deleted in deleted_files(self.patch):  # A moved file has kept its text, or its name.
            old = self.patch.old_contents(deleted) if deleted.endswith(SOURCE_ENDINGS) else None
            if old and (old == source or os.path.basename(deleted) == os.path.basename(name)):
                yield old

    def _error_in(self, name: str, source: bytes) -> str:
        """The judge is the project's Python, which may be years older or newer than ours."""
        if name.endswith(".ipynb"):
            return notebook_error(name, source)
        path = self.shell.env["PATH"]
        python = shutil.which("python", path=path) or shutil.which("python3", path=path)
        python = python or sys.executable
        error = self._compile(python, name, source)
        if not error:
            return ""
        if self._compile(python, "empty.py", b""):  # This Python does not even start.
            return self._compile(sys.executable, name, source)
        if self.trusts_path or Path(python).is_relative_to(self.shell.workspace):
            return error
        # One that is merely on the user's PATH may be too old for the project, so ours must agree.
        # The older of the two may stumble over sound code, so the later line is the real error's.
        our_error = self._compile(sys.executable, name, source)
        return max(our_error, error, key=line_of) if our_error else ""

    def _run_compiler(self, python: str, name: str, source: bytes) -> str:
        try:
            run_program(self.shell, [python, "-S", "-Wignore", "-c", COMPILE, name], source, {})
        except OSError as complaint:
            return f"{complaint}\n"
        return ""


def line_of(error: str) -> int:
    found = re.search(r"line (\d+)", error)
    return int(found[1]) if found else 0


def notebook_error(name: str, source: bytes) -> str:
    """A notebook is JSON, and one unescaped quote keeps it from opening."""
    try:
        json.loads(source)
    except ValueError as error:
        return f"{name} is not valid JSON: {error}\n"
    return ""


@dataclass
class Job(ABC):
    """One run of either kind: what the model is told, and what its answer must pass."""

    client: Client
    patch: Patch
    clock: Clock
    check: str  # the user's command that must pass, if any
    attempts_left: int

    def __post_init__(self) -> None:
        self.shell, self.syntax = self.patch.shell, Syntax(self.patch)
        self.editor = Editor(self.shell, self.patch.before_edit)
        self.messages: Messages = []
        self.earlier_turns = self.client.usage["turns"]  # The client may have worked before.
        self.answers: list[str] = []  # the model's latest replies in a row that had no call
        self.last_answer_turn = 0
        self.is_in_git = False  # `prepare` finds that out.
        self.patch_is_current = False  # whether the last look at the files has worked
        self.server_failed = False  # whether the client gave up on the server
        # This is true while a call of this reply has timed out, and no file has changed since.
        self.may_hang = False

    @abstractmethod
    def rules(self) -> list[str]:
        """The last lines of the prompt."""

    @abstractmethod
    def hand_in(self, result: Result) -> None:
        """The clean-up, once the model has stopped. Nothing interrupts it."""

    @property
    def turn(self) -> int:
        return self.client.usage["turns"] - self.earlier_turns

    def tell_user(self, line: str) -> None:
        self.client.on_event("notice", line)

    def work(self, issue: str) -> Result:
        """Run the loop. Every way in which it can end becomes a result."""
        tools = [Tool.of(self.bash), Tool.of(self.editor.edit), Tool.of(self.editor.write)]
        try:
            self.clock.may_interrupt = True
            self.prepare()
            agent = Agent(self.client, tools, SYSTEM_PROMPT, self.review, self.after_call)
            self.messages = agent.messages
            warning = " On a CPU, a reply can take minutes." if self.client.is_local else ""
            self.tell_user(f"Waiting for {self.client.model}.{warning}")
            result = agent.run(self.prompt(issue))
            # A reply that was sent back is a part of the answer, but is not repeated in it.
            answer = "\n\n".join(dict.fromkeys(self.answers)).strip()
            return Result("success", answer) if result.ok else result
        except Stop as stop:
            status, reason = stop.args
            return Result(status, f"{reason} {self.client.recovery.complaint}".strip())
        except AgentError as error:
            self.server_failed = True
            return Result("failed", str(error))
        except Exception as error:
            # Even after a bug of ours, the user gets the patch and the undo.
            return Result("failed", repr(error))
        finally:
            self.clock.may_interrupt = False

    def prepare(self) -> None:
        self.shell.env = without_key(self.shell.env, self.client.api_key)
        if warning := protect_git(self.shell):
            self.tell_user(warning)
        if sys.platform != "linux":
            self.tell_user("The commands have no memory limit here, since that needs Linux.")
        self.is_in_git = is_in_git(self.shell)

    def prompt(self, issue: str) -> str:
        tracked = git_files(self.shell)
        shown = itertools.islice(files_named_in(issue, tracked, self.shell.workspace), 3)
        seconds = round(self.clock.seconds_left())
        lines = [
            f"<issue>\n{issue}\n</issue>\n{''.join(shown)}\n{TASK_PROMPT}",
            f"You have {seconds} s. Think briefly, and send an edit and its check in one reply.",
            "A reply's calls run in order. Use relative paths. Scratch files go in $TMPDIR.",
        ]
        lines += [f"Run tests with: {run}" for sign, run in TEST_RUNNERS.items() if sign in tracked]
        if cap := self.client.options["max_tokens"]:
            lines.append(f"A reply is cut at {cap} tokens, thinking included.")
        lines.append(f"A result over {MAX_OUTPUT} characters loses its middle.")
        if self.check:
            lines.append(f"This must pass: {self.check}")
        return "\n- ".join(lines + self.rules())

    # The model's calls

    def bash(self, command: str, timeout: float = 0) -> str:
        """Run a command in a fresh shell in the workspace. Also for reading files.
        timeout: seconds, default 60."""
        timeout = timeout or 60
        # If the code loops for ever, each later test in this reply would wait as long as the first.
        is_shortened = self.may_hang and timeout > SHORT_TIMEOUT
        output, _ = self.run_command(command, SHORT_TIMEOUT if is_shortened else timeout)
        if is_shortened and self.shell.has_timed_out:
            output += SHORT_TIMEOUT_NOTE
        return output or "(no output)"

    def run_command(self, command: str, timeout: float) -> tuple[str, int]:
        """No command gets over half of the time left, so one that hangs does not end the run."""
        timeout = min(timeout, self.clock.seconds_left() / 2)
        return self.shell.run(command, max(timeout, 1))

    def after_call(self) -> str:
        """Look at the files. After a reply's last call, return syntax errors, time and advice."""
        self.checkpoint()
        if self.shell.has_timed_out:
            self.may_hang = True
            self.shell.has_timed_out = False  # If an edit comes next, it must not count again.
        # This call has no result yet. If others wait too, they may mend what it has broken.
        if len(unanswered_calls(self.messages)) > 1:
            return ""
        self.may_hang = False
        remarks = [f"{self.clock.seconds_left():.0f} s left", *self.advice()]
        return f"\n{''.join(self.syntax.errors.values())}[{'. '.join(remarks)}]"

    def checkpoint(self) -> None:
        """Bring `patch` and `syntax` up to date, and report a change."""
        earlier = self.patch.latest
        try:
            self.patch.update()
            self.patch_is_current = True
        except OSError:  # The run can go on without knowing its patch.
            self.patch_is_current = False
        self.syntax.check()
        if self.patch.latest != earlier:
            self.may_hang = False
            self.client.on_event("patch", self.patch.files())

    def advice(self) -> list[str]:
        is_late = self.clock.share_used() >= 0.75
        return ["Time is short: leave the code working, and finish"] if is_late else []

    # The model's answer

    def review(self, answer: str) -> str:
        """Take a reply without a call for the answer. Return an objection if it may not stand."""
        if self.turn > self.last_answer_turn + 1:  # The model has acted since its last answer.
            self.answers = []
        self.answers.append(re.sub(DONE, "", answer).strip())
        self.last_answer_turn = self.turn
        self.checkpoint()  # A job in the background may have changed files since the last call.
        return self.why_unfinished(says_done=bool(re.search(DONE, answer))) or self.run_checks()

    def why_unfinished(self, says_done: bool) -> str:
        """An answer with no DONE or no change goes back, but a second one in a row stands."""
        if len(self.answers) > 1:
            return ""
        if not says_done:  # It could be a mere announcement, such as "Now I will edit the file".
            return NOT_DONE_NOTE
        # Models claim fixes that never landed.
        return NO_CHANGE_NOTE if self.patch_is_current and not self.patch.files() else ""

    def run_checks(self) -> str:
        """Object if the code does not compile or the check fails. That uses up an attempt."""
        output, status = "", 0
        if self.check:
            self.tell_user(f"Running the check: {self.check}")
            output, status = self.run_command(self.check, timeout=self.clock.seconds_left())
            self.tell_user("The check has failed." if status else "The check has passed.")
        if status == 0 and not self.syntax.errors:
            return ""
        self.answers = []
        self.attempts_left -= 1
        if self.attempts_left > 0:
            return f"The patch fails its checks.\n{output}"
        failed = self.check if status else f"compiling {', '.join(self.syntax.errors)}"
        raise Stop("max_attempts", f"This still fails: {failed}")

    # The end

    def is_worth_having(self, result: Result) -> bool:
        """A patch is worth having even if the time ran out, unless it has failed a check."""
        is_finished = result.status == "success"
        if self.server_failed or self.syntax.errors or (self.check and not is_finished):
            return False
        return bool(result.changed) if self.is_in_git else is_finished

    def report(self, result: Result) -> None:
        """Tell the user how the run has ended, and then what it has changed."""
        turns = "1 turn" if self.turn == 1 else f"{self.turn} turns"
        seconds = self.clock.seconds_used()
        finished = "The model has finished." if result.changed else "The model left no patch."
        reason = finished if result.status == "success" else result.answer
        outcome = f"Outcome: {result.status}, after {turns} and {seconds:.0f} s. {reason}"
        self.tell_user(" ".join(outcome.split()))
        groups = {title: names for title, names in self.file_groups().items() if names}
        for title, names in groups.items():
            self.tell_user(f"{title}: {listed(names)}")
        if not self.patch_is_current:
            self.tell_user("Git could not follow the run, so more may have changed.")
        elif not groups:
            self.tell_user("Changed files: none")

    def file_groups(self) -> dict[str, Collection[str]]:
        """The files that the user should hear of, under their headings."""
        old, deleted = self.patch.old_files(), deleted_files(self.patch)
        return {
            "Changed files": old - deleted,
            "New files": set(self.patch.files()) - old,
            "Deleted files": deleted,
            "These files do not compile": self.syntax.errors,
            f"Not checked for syntax, as the limit is {MAX_COMPILED} files": self.syntax.unchecked,
        }


class EverydayJob(Job):
    """A run among a user's own files. It changes none of them itself, and ends with an undo."""

    patch: Backup

    def __post_init__(self) -> None:
        super().__post_init__()
        self.editor.has_unread_save = self.patch.has_unread_save
        self.undo: UndoFolder | None = None

    def prepare(self) -> None:
        super().prepare()
        if self.shell.private.is_relative_to(self.shell.workspace):
            self.tell_user("The backup is at risk: every temporary folder is in the workspace.")

    def rules(self) -> list[str]:
        rules = ["Git only reads. If the issue is only a question, answer it and change nothing."]
        if (self.shell.workspace / "AGENTS.md").is_file():
            rules.append("Read AGENTS.md first.")
        return rules

    def run_command(self, command: str, timeout: float) -> tuple[str, int]:
        self.patch.before_command(command)
        return super().run_command(command, timeout)

    def hand_in(self, result: Result) -> None:
        """Leave the files as they are, and give the result its undo."""
        try:
            self.checkpoint()
            self.undo = UndoFolder(self.patch)
            result.undo = self.undo.save()
        finally:
            # The shell would remove its scratch folder, where the model may have put a user's file.
            if any(self.shell.scratch.glob("*")):
                kept = self.shell.scratch.with_name(f"scratch-{os.urandom(4).hex()}")
                self.shell.scratch.rename(kept)  # This works even on a full disk.
                self.tell_user(f"The model's scratch files are kept in {kept}")

    def file_groups(self) -> dict[str, Collection[str]]:
        return super().file_groups() | (self.undo.remarks() if self.undo else {})

    def report(self, result: Result) -> None:
        super().report(result)
        if self.undo and result.changed:
            diff = ["diff", "-ruN", f"{self.undo.path}/before", f"{self.undo.path}/after"]
            self.tell_user(f"To see this run's change alone, run:\n{shlex.join(diff)}")
        if result.undo:
            self.tell_user(f"To take the whole patch back, run:\n{result.undo}")


def listed(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:MAX_LISTED])
    return f"{shown} and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else shown


def files_named_in(issue: str, tracked: list[str], workspace: Path) -> Iterator[str]:
    """Quote each small file that the issue names, as a/b.py or as a.b.function."""
    # With dots for slashes and without the last part, both forms and the file's name become "a.b".
    words = re.findall(r"[\w.-]+", issue.replace("/", "."))
    mentioned = {word.strip(".-").rpartition(".")[0] for word in words} - {""}
    for name in tracked:
        if name.rpartition(".")[0].replace("/", ".") in mentioned:
            with suppress(OSError), open(workspace / name, errors="replace") as file:
                text = file.read(MAX_SHOWN)
                if len(text) < MAX_SHOWN:
                    yield f'<file path="{name}">\n{text}</file>\n'


# ==== Contest =====================================================================================
# With `--source-only` the checkout is disposable, and only its final diff counts. So here, and
# nowhere else, the agent changes files behind the model's back, and it names each one. There is no
# backup: git takes a snapshot after each call. The model gets a throw-away git in which it can
# stash and undo. It may not search for the upstream fix, and is urged to make one of its own. At
# the end a lost fix is put back, and only source code stays. This section needs all those above,
# of Backup only `LITTER`, `is_our_log` and `is_small_file`. Nothing but `--source-only` needs it.

MAX_UNTRACKED = 1_000  # A top folder with more untracked files, such as a venv, is in no snapshot.
READING_TURNS = 12  # In recorded runs that went well, the model had made an edit by then.

NO_FIX_NOTE = "No existing source file has changed. Call the edit tool to make the fix."
STASH_NOTE = """
[A stash lasts one command, so yours was put back, except in files that had changed again. \
Check your fix with git diff. To discard a change, use git checkout -- FILE.]"""
SEARCH_NOTE = """not run, because of {!r}: the rules forbid fetching or searching elsewhere. \
Work from the workspace."""
EDIT_FIRST_NOTE = """not run: time is short and there is no fix. Call the edit tool now with your \
best try, and then bash will work again."""

# Below the top, a folder named `test` is often shipped code, as django/test is.
TEST_PATHS = (
    r"(^|/)tests/",  # tests/a.py and pkg/tests/a.py
    r"^(src/)?test(ing)?/",  # testing/a.py and src/test/A.java
    r"/test(ing)?/(.*/)?test_",  # pkg/test/test_a.py, but not pkg/test/client.py
)
FORBIDDEN_SEARCHES = (  # These lead to a later release, and so to its ready fix.
    r"\bpip[\d.]* (-\S+ )*(download|index|cache)",
    r"\bpip[\d.]* (-\S+ )*install(?!( -\S+)* \.)",  # but not `pip install -e .`
    r"\b(conda|\w*mamba|apt|apt-get|npm) (install|create|search|download|source|view|pack)\b",
    r"\b(curl|wget) [^;&|\n]*://(?!localhost|127\.)",
    r"\bgit clone\b|--batch-all-objects",  # Both would show later commits.
    # This is `find /` or `grep -r WORD /opt`, but not `grep -r "a / b" .`.
    r"""\b(find|rg|grep -\w*[rR]\w*)([^;&|\n"']|"[^"]*"|'[^']*')*? """
    r"/(\*|opt/?|opt/\w*conda\w*/?)?(\s|;|$)",
    r"(conda|forge|mamba)\w*/pkgs\b|\.cache/pip\b",  # the package managers' caches
    r"\s/(agent|task)(?!/TASK\.md)([/\s;]|$)",  # the contest's own folders
)

# This rule comes before READ_ONLY_RULE in the script. In the workspace's own repository, as opposed
# to a submodule, it puts the throw-away one in the place of .git.
THROWAWAY_RULE = r"""
if [[ $git_dir == "$("$real_git" -C "$top" rev-parse --absolute-git-dir)" ]]; then
  git_dir=$private/store
  # Of two, git takes the later: so a command may name its own work tree, but not the real .git.
  options=(--work-tree "$top" "${options[@]}" --git-dir "$git_dir")
  # Ours has no name for a later commit, but could still find one by its id. So for each
  # word of hex digits, `rev-list` is asked for a commit that it reaches and no name does.
  ids=$(grep -owE '[0-9a-f]{6,}' <<<"$*")
  for id in $ids; do
    [[ $(git rev-list -1 "$id" --not --all -- 2>/dev/null) ]] && refuse "Only the past is in view."
  done

  if ! [[ $* =~ $reading ]]; then
    hint="Use git diff, log, show, stash, apply or checkout -- FILE."
    [[ $1 =~ ^(stash|checkout|restore|reset|apply)$ ]] || refuse "Refused. $hint"
    # Code from another commit would end up in the patch.
    for word in "${@:2}"; do
      [[ $1 == stash || $word == -- ]] && break
      commit=$(git rev-parse -q --verify "${word#--source=}^{commit}" 2>/dev/null) || continue
      [[ $commit == "$(git rev-parse HEAD)" ]] || refuse "Name no commit but HEAD. $hint"
    done
    touch "$private/has-written"  # Until then, the agent need not look for a stash.
    sleep 1  # Python trusts a .pyc whose source has kept its size and its second.
    git -c submodule.recurse=false "$@" || refuse "$hint"
    git reset --quiet  # Nothing stays staged, so `git diff` shows the whole patch.
    exit 0
  fi
fi
"""


class Snapshots:
    """What has changed in the workspace since `begin`. Names are relative to the workspace.

    A snapshot is what git calls a tree: an id for the contents of all files. Git takes it with an
    index and an object folder of our own, so .git stays as it is.
    """

    def __init__(self, shell: Shell, own: list[str]) -> None:
        self.shell, self.workspace = shell, shell.workspace
        self.start = self.latest = ""  # These snapshots stay empty outside git.
        self.edited: set[str] = set()  # the old files that differ in the latest snapshot
        self.new: set[str] = set()  # the files that git did not see at the start
        self.text: set[str] = set()  # the edited and new files that git can show as text
        self.store = shell.private / "store"
        self.first_index = self.store / "first-index"  # Each later snapshot starts from it.
        self._index = self.store / "latest-index"
        self._left_out: set[str] = set()  # the untracked files that the first snapshot lacks
        self._named: set[str] = set()  # the files that the editor has changed
        self._unseen: dict[str, bytes | None] = {}  # what the editor found where git sees nothing
        self._scope = ["--", ".", *(f":(exclude,literal){name}" for name in own)]

    def git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        """Run git with our index and our object folder in place of the user's."""
        index, objects = str(self._index), str(self.store / "objects")
        places = {"GIT_INDEX_FILE": index, "GIT_OBJECT_DIRECTORY": objects}
        return run_git(self.shell, *arguments, stdin=stdin, **places)

    def begin(self) -> None:
        """Take the first snapshot, with any uncommitted work in it, or raise OSError."""
        # `alternates` lets git read the real objects, while it writes new ones to our folder.
        real_objects = git_path(self.shell, "--git-common-dir") / "objects"
        (self.store / "objects/info").mkdir(parents=True)
        (self.store / "objects/info/alternates").write_bytes(os.fsencode(real_objects))
        # Git trusts an index as far as its time allows, so the copy must keep that time.
        with suppress(FileNotFoundError):  # A new repository has no index yet.
            shutil.copy2(git_path(self.shell, "--git-dir") / "index", self._index)
        self._left_out = self._untracked()
        self.git("add", "--update")
        self._add_untracked(self._left_out)
        snapshot = self.git("write-tree").decode().strip()
        shutil.copy2(self._index, self.first_index)
        self.start = self.latest = snapshot

    def before_edit(self, file: Path) -> None:
        """A snapshot lacks an ignored file, for one, so we remember what the editor found there."""
        name = os.path.relpath(file, self.workspace)
        self._named.add(name)
        is_known = name in self.new or self.old_contents(name) is not None
        if not (is_known or file.is_relative_to(self.shell.scratch)):
            self._unseen.setdefault(name, contents_of(file))

    def update(self) -> None:
        """Take a snapshot. If git raises OSError, what we know is old or incomplete."""
        self._index.with_suffix(".lock").unlink(missing_ok=True)  # A killed git leaves its lock.
        shutil.copy2(self.first_index, self._index)
        new = self._untracked() - self._left_out
        self.git("add", "--update")
        try:
            self._add_untracked(new)
        finally:  # A new file that git cannot take must not hide the changes to the old ones.
            snapshot = self.git("write-tree").decode().strip()
            differences = self.differences(self.start, snapshot)
            self.text = {name for name, is_text in differences.items() if is_text}
            self.edited, self.new, self.latest = set(differences) - new, new, snapshot

    def files(self) -> list[str]:
        unseen = {it for it, old in self._unseen.items() if old != contents_of(self.workspace / it)}
        return sorted(self.edited | self.new | unseen)

    def old_files(self) -> set[str]:
        return self.edited | {name for name in self.files() if self._unseen.get(name) is not None}

    def old_contents(self, name: str) -> bytes | None:
        with suppress(OSError):
            return self.git("cat-file", "blob", f"{self.start}:./{name}")
        return self._unseen.get(name)

    def files_to_check(self) -> list[str]:
        """The editor's files come first, and then old ones. Tests are not handed in at all."""
        names = [name for name in {*self.text, *self.edited, *self._unseen} if not is_test(name)]
        return sorted(names, key=lambda name: (name not in self._named, name in self.new, name))

    def differences(self, old: str, new: str) -> dict[str, bool]:
        """The files that differ between two snapshots, less our logs, and whether each is text."""
        flags = ["-r", "-z", "--numstat", "--relative", "--ignore-submodules"]
        differences = {}
        for row in split_names(self.git("diff-tree", *flags, old, new, *self._scope)):
            lines_added, _, name = row.split("\t", 2)  # A binary file has "-" for its lines.
            if not is_our_log(self.workspace / name):
                differences[name] = lines_added != "-"
        return differences

    def _untracked(self) -> set[str]:
        listing = ["ls-files", "-z", "--others", "--exclude-standard"]
        listing += [f"--exclude={name}" for name in LITTER]
        return set(split_names(self.git(*listing, *self._scope)))

    def _add_untracked(self, untracked: set[str]) -> None:
        """Add to our index those untracked files that are worth keeping."""
        counts = Counter(map(top_folder, untracked))
        few = [name for name in untracked if counts[top_folder(name)] <= MAX_UNTRACKED]
        names = [name for name in few if is_small_file(self.workspace / name)]
        if names:  # With --remove, a file that has vanished in the meantime is no error.
            self.git("update-index", "--add", "--remove", "-z", "--stdin", stdin=join_names(names))


def join_names(names: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


def top_folder(name: str) -> str:
    """Of "venv/lib/a.py" it is "venv", and of "app.py" it is ""."""
    return name.partition("/")[0] if "/" in name else ""


class ContestJob(Job):
    """A run in a disposable checkout."""

    patch: Snapshots

    def __post_init__(self) -> None:
        super().__post_init__()
        # The throw-away repository is made around the snapshots' object folder. So they can be
        # compared with its stashes, and files can be restored from either.
        self.throwaway = self.patch.store
        self.syntax.trusts_path = True  # A task's image has the project's Python, and no stray one.
        self.last_fix = ""  # the newest snapshot that held a fix that compiles

    def prepare(self) -> None:
        for name in ("PYTHONHOME", "VIRTUAL_ENV"):  # Here they are the agent's own.
            self.shell.env.pop(name, None)
        # Some images hold an installed copy of the project, which a script in $TMPDIR would import.
        self.shell.env["PYTHONPATH"] = str(self.shell.workspace)
        # A container sees all of its host's cores, but may use only two.
        self.shell.env |= {"OMP_NUM_THREADS": "2", "DJANGO_TEST_PROCESSES": "2"}
        super().prepare()
        if self.is_in_git:
            with suppress(OSError):  # If git fails, the model keeps the one that only reads.
                self.patch.begin()
                self.make_throwaway()
                install_git(self.shell, THROWAWAY_RULE + READ_ONLY_RULE)
        self.is_in_git = bool(self.patch.start)

    # The throw-away git

    def make_throwaway(self) -> None:
        """Make a repository that knows only HEAD's past, and ends with the first snapshot."""
        run_git(self.shell, "init", "--bare", "--template=", self.throwaway)
        shutil.copy2(self.patch.first_index, self.throwaway / "index")
        with suppress(FileNotFoundError):  # This file says where a shallow history stops.
            shutil.copy(git_path(self.shell, "--git-common-dir") / "shallow", self.throwaway)
        # Builds take their version from `git describe`, which needs the tags of the past.
        as_commands = "--format=create %(refname) %(objectname)"
        refs = run_git(self.shell, "for-each-ref", "--merged=HEAD", as_commands)
        self.throwaway_git("update-ref", "--stdin", stdin=refs)
        (self.throwaway / "HEAD").write_bytes(run_git(self.shell, "rev-parse", "HEAD"))
        # Whatever was uncommitted at the start is committed here, so that no undo goes past it.
        if self.throwaway_git("status", "--porcelain", "-uno", "--ignore-submodules"):
            author = ["-c", "user.name=User", "-c", "user.email=user"]
            self.throwaway_git(*author, "commit", "--no-gpg-sign", "-am", "Uncommitted work")

    def throwaway_git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        """Run the real git on the workspace's files, with the throw-away one in place of .git."""
        top = git_path(self.shell, "--show-toplevel")
        places = ["--git-dir", str(self.throwaway), "--work-tree", str(top)]
        return run_git(self.shell, *places, *arguments, stdin=stdin)

    def newest_stash(self) -> str:
        return self.throwaway_git("stash", "list", "-1", "--format=%H").decode().strip()

    def put_back_stashes(self) -> bool:
        """A failing test skips the `pop` in `git stash && test && git stash pop`, so we do it."""
        if not (self.shell.private / "has-written").exists():  # This saves a git call a turn.
            return False
        had_stash = False
        with suppress(OSError):  # A command may have damaged that repository.
            while stash := self.newest_stash():
                had_stash = True
                time.sleep(1)  # As in the script, no stale .pyc may pass for the restored source.
                self.patch.update()
                names = set(self.patch.differences(self.patch.start, stash)) - self.patch.edited
                self.tell_user(f"Popping a stash of: {', '.join(sorted(names))}")
                try:
                    self.throwaway_git("stash", "pop")
                except OSError:  # Some of its files have changed again, and those stay as they are.
                    self.restore(names, stash, "A stash could not be popped whole")
                    self.throwaway_git("stash", "drop")
        return had_stash

    # Keeping the model to the task

    def rules(self) -> list[str]:
        return ["Add no tests. Do not look for the upstream fix."]

    def bash(self, command: str, timeout: float = 0) -> str:
        # It has no docstring, so the model reads the one of `Job.bash`.
        self.refuse_search(command)
        self.insist_on_an_edit()
        output = super().bash(command, timeout)
        return output + STASH_NOTE if self.put_back_stashes() else output

    def refuse_search(self, command: str) -> None:
        for pattern in FORBIDDEN_SEARCHES:
            if found := re.search(pattern, command):
                raise PermissionError(SEARCH_NOTE.format(found[0].strip()))

    def insist_on_an_edit(self) -> None:
        """Many good runs edit late, so we insist only when the clock is short as well."""
        is_overdue = self.turn > READING_TURNS and self.clock.share_used() >= 0.6
        if is_overdue and self.has_never_fixed() and not self.editor.was_used:
            raise PermissionError(EDIT_FIRST_NOTE)

    def has_never_fixed(self) -> bool:
        """Outside git we cannot tell, and so do not say so."""
        return self.patch_is_current and not (self.last_fix or self.fixed_files())

    def advice(self) -> list[str]:
        is_slow = self.turn >= READING_TURNS or self.clock.share_used() >= 0.3
        if is_slow and self.has_never_fixed():
            return ["The source has no fix yet: edit now", *super().advice()]
        return super().advice()

    def why_unfinished(self, says_done: bool) -> str:
        """An answer without a fix is sure to lose, so it goes back however often it comes."""
        if self.patch_is_current and not self.fixed_files():
            return NO_FIX_NOTE
        return super().why_unfinished(says_done)

    # Handing in

    def source_files(self) -> set[str]:
        """The changed files, old or new, that are neither tests nor binary."""
        return {name for name in self.patch.text if not is_test(name)}

    def fixed_files(self) -> set[str]:
        """The old source files that have changed. A new script alone is no fix."""
        return self.source_files() & self.patch.edited

    def has_fix_that_compiles(self) -> bool:
        fixed = self.fixed_files()
        return bool(fixed) and fixed.isdisjoint(self.syntax.errors)

    def checkpoint(self) -> None:
        super().checkpoint()
        if self.patch_is_current and self.has_fix_that_compiles():
            self.last_fix = self.patch.latest

    def hand_in(self, result: Result) -> None:
        """Leave the best patch that the run has had, and nothing that could spoil it."""
        self.put_back_stashes()
        self.checkpoint()
        # The run may have been cut short in the middle of an edit, or of a look at the old code.
        # No file is changed on the word of a snapshot that is out of date.
        if self.patch_is_current:
            self.put_back_broken_files()
        if self.patch_is_current and self.last_fix and not self.has_fix_that_compiles():
            names = self.patch.differences(self.last_fix, self.patch.latest)
            self.restore(names, self.last_fix, "The fix was undone")
            self.checkpoint()
        if self.patch_is_current:
            self.keep_only_source()
            self.checkpoint()

    def put_back_broken_files(self) -> None:
        """Only these go back, since another file may hold a later part of the fix."""
        fixed = self.fixed_files()
        broken = fixed.intersection(self.syntax.errors)
        has_other_fix = self.last_fix or fixed - broken  # Without one, nothing would be left.
        if broken and has_other_fix:
            snapshot = self.last_fix or self.patch.start
            self.restore(broken, snapshot, "An edit does not compile")
            self.checkpoint()

    def restore(self, names: Iterable[str], snapshot: str, reason: str) -> None:
        """Make these files as they were in the snapshot. One that it lacks is deleted."""
        if names:
            command = ["--literal-pathspecs", "restore", f"--source={snapshot}"]
            names_from_stdin = ["--pathspec-from-file=-", "--pathspec-file-nul"]
            self.patch.git(*command, *names_from_stdin, stdin=join_names(names))
            self.tell_user(f"{reason}. Put back: {', '.join(sorted(names))}")

    def keep_only_source(self) -> None:
        """A binary file can make the grader undo the whole patch, and a test can block its own."""
        source = self.source_files()
        if not source:  # An empty patch is sure to lose.
            return
        self.restore(self.patch.edited - source, self.patch.start, "Only source is handed in")

        # Python's caches are binary too. The snapshots overlook them, but the grader does not.
        caches = self.patch.git("ls-files", "-z", "-o", "--exclude-standard", "*__pycache__/*")
        unwanted = sorted((self.patch.new - source).union(split_names(caches)))
        for name in unwanted:
            if name.endswith("/"):  # Git lists a nested repository as a folder.
                shutil.rmtree(self.shell.workspace / name)
            else:
                (self.shell.workspace / name).unlink()
        if unwanted:
            self.tell_user(clip(f"Removed from the patch: {', '.join(unwanted)}"))


def is_test(name: str) -> bool:
    return any(re.search(pattern, name) for pattern in TEST_PATHS)


# ==== Command line ================================================================================
# Everything above reports through one function, `on_event`, and never prints. Here the events go
# to stderr for a person and to a trajectory for later, and stdout gets one line for a program.
# This section needs Solve and all that it needs.

MAX_TASK = 2**20  # The task is never trimmed, so it may take only this many bytes of a request.
# These events are shown, each in an ANSI style: 2 is dim, 33 yellow, 35 magenta and 36 cyan.
STYLES = {"thinking": 2, "text": 0, "call": 36, "tool": 2, "user": 35, "notice": 33}
EDIT_SIGNS = {"old_string": "-", "new_string": "+"}  # An edit is shown as in a diff.


class Printer:
    """An `on_event` that shows a run on stderr."""

    def __init__(self) -> None:
        self._streaming = ""  # the kind of event whose line is still unfinished

    def __call__(self, kind: str, data: Any) -> None:
        if kind == "message":  # Its role decides: the model's own were shown as they streamed.
            kind, text = data["role"], re.sub("(?m)^", "  | ", clip(data["content"], 1000))
        elif kind == "call":
            text = "\n    ".join([f"> {data['name']}", *argument_lines(data["arguments"])])
        else:
            text = str(data)
        if kind in STYLES:
            with suppress(OSError):  # The reader of a pipe may have gone.
                self._show(kind, printable(text.replace("\r\n", "\n")))

    def end_line(self) -> None:
        if self._streaming:
            print(file=sys.stderr)
        self._streaming = ""

    def _show(self, kind: str, text: str) -> None:
        if sys.stderr.isatty() and not os.getenv("NO_COLOR"):
            text = f"\x1b[{STYLES[kind]}m{text}\x1b[0m"
        if kind != self._streaming:
            self.end_line()
        self._streaming = kind if kind in ("thinking", "text") else ""
        print(text, end="" if self._streaming else "\n", file=sys.stderr, flush=True)


def argument_lines(arguments: Json) -> Iterator[str]:
    """Show a call's arguments so that every line of a text keeps its indentation."""
    for name, value in arguments.items():
        lines = re.split(r"\r?\n", clip(str(value), 1000))
        if name in EDIT_SIGNS:
            if value:  # An edit that only deletes adds no line.
                yield from (f"{EDIT_SIGNS[name]} {line}" for line in lines)
        elif len(lines) == 1:
            yield f"{name}: {lines[0]}"
        else:
            yield f"{name}:"
            yield from (f"  {line}" for line in lines)


class Recorder:
    """An `on_event` that shows a run, and appends it to a trajectory file as it goes."""

    def __init__(self, path: str) -> None:
        open(path, "a").close()  # A bad path should be reported before the run starts.
        self._path = path
        self._show = Printer()
        self._last_kind = ""

    def __call__(self, kind: str, data: Any) -> None:
        # Pieces and calls come again inside a whole message. A thought's first piece dates it.
        comes_again = kind in ("text", "call") or kind == self._last_kind == "thinking"
        self._last_kind = kind
        if not comes_again:
            with suppress(OSError), open(self._path, "a") as log:  # A full disk must not end it.
                print(json.dumps({"event": kind, "time": time.time(), "data": data}), file=log)
        self._show(kind, data)


def printable(text: str) -> str:
    """Replace control codes, which could take over the terminal, and halves of characters."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def confirm(folder: str | Path) -> bool:
    """On a terminal, ask whether commands may run."""
    if not (sys.stdin and sys.stdin.isatty()):
        return True
    question = f"The model's commands will run unconfirmed in {Path(folder).resolve()}. Go on?"
    print(question, end=" [y/N] ", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def positive(text: str) -> int:
    """An argparse type for a count. The upper bound keeps a time within what an alarm can take."""
    if not 0 < int(text) < 1e8:
        raise ValueError
    return int(text)


def option(text: str) -> tuple[str, Any]:
    """An argparse type for NAME=VALUE, where the value is JSON or else plain text."""
    name, value = text.split("=", 1)
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Resolve an issue and leave a patch. The model's commands run with your "
        "permissions, in no sandbox. The endpoint's key is read from OPENAI_API_KEY."
    )
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--task-file", help="a file with the issue in UTF-8; - for stdin")
    task.add_argument("--task", help="the issue itself")
    add = parser.add_argument

    def add_count(flag: str, default: int, meaning: str) -> None:
        add(flag, type=positive, default=default, help=f"{meaning} (default: {default})")

    add("--workspace", default=".", help="where to work (default: here)")
    add("--base-url", help="the endpoint (default: OPENAI_BASE_URL)")
    add("--model", help="the model (default: OPENAI_MODEL)")
    add("--option", type=option, action="append", default=[], help="NAME=VALUE for each request")
    add_count("--time-limit", TIME_LIMIT, "seconds")
    add_count("--memory-limit", MEMORY_LIMIT, "MiB")
    add_count("--max-attempts", MAX_ATTEMPTS, "how many answers may fail the checks")
    add("--check", default="", help="a command that must pass")
    danger = "only for a disposable checkout, since it reverts and deletes files, with no undo"
    add("--source-only", action="store_true", help=f"the contest's mode: {danger}")
    add("--yes", action="store_true", help="do not ask before running commands")
    add("--trajectory", default="", help="append the run to this file")
    return parser.parse_args(argv)


def read_task(flags: argparse.Namespace) -> str:
    task: str = flags.task
    if task is None:
        source = 0 if flags.task_file == "-" else flags.task_file  # Descriptor 0 is stdin.
        with open(source, encoding="utf-8-sig") as file:
            task = file.read(MAX_TASK + 1)
    if not task.strip():
        raise AgentError("The task is empty.")
    if len(task.encode()) > MAX_TASK:
        raise AgentError("The task is over 1 MiB.")
    return task.strip()


def solve_and_summarise(task: str, client: Client, flags: argparse.Namespace) -> int:
    """Run the task, print the JSON line, and return the exit status."""
    client.on_event("start", {"version": 1, "model": client.model, "options": client.options})
    started = time.monotonic()
    result = solve(
        task,
        workspace=flags.workspace,
        client=client,
        time_limit=flags.time_limit,
        memory_limit=flags.memory_limit,
        max_attempts=flags.max_attempts,
        check=flags.check,
        source_only=flags.source_only,
        ignore=[flags.trajectory or os.devnull],
        task_file=None if flags.task_file == "-" else flags.task_file,
    )
    counts = ("turns", "cut_replies", "tokens_in", "tokens_cached", "tokens_out")
    summary = {
        "status": result.status,
        "seconds": round(time.monotonic() - started, 1),
        **{name: client.usage[name] for name in counts},
        "answer": client.hide_key(result.answer),
        "changed": result.changed,
        "undo": result.undo,
    }
    client.on_event("end", summary)
    print(json.dumps(summary))
    return 0 if result.ok else 1


def main(argv: Sequence[str] | None = None) -> int:
    if sys.platform == "win32":
        sys.exit("This agent needs Linux or macOS. On Windows, run it in WSL: `wsl --install`.")
    flags = parse_flags(argv)
    try:
        task = read_task(flags)
        if not os.path.isdir(flags.workspace):
            raise AgentError(f"No such workspace: {flags.workspace}")
        client = Client.from_env(flags.base_url, flags.model, patience=flags.time_limit)
        client.options.update(flags.option)
        if not (flags.yes or confirm(flags.workspace)):
            return 1
        client.on_event = Recorder(flags.trajectory or os.devnull)
    except (AgentError, OSError, UnicodeError) as error:
        reason = "The task is not UTF-8." if isinstance(error, UnicodeError) else error
        print(f"error: {reason}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 1
    return solve_and_summarise(task, client, flags)


# The public names stand at the end, so that a file of pasted sections promises none that it lacks.
__all__ = ["Agent", "AgentError", "Client", "Result", "Shell", "TooLarge", "Tool", "trim"]
__all__ += ["Printer", "confirm", "option", "positive", "printable", "protect_git", "solve"]

if __name__ == "__main__":
    sys.exit(main())
