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
"""

from __future__ import annotations

import argparse
import inspect
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import IO, Any, Literal, Union, get_args, get_origin, get_type_hints

import httpx

__all__ = ["Agent", "AgentError", "Client", "Result", "Shell", "Tool", "solve"]
__all__ += ["Printer", "confirm", "option", "positive", "printable"]

TIME_LIMIT = 600  # seconds: the contest's limit, like the next two
MEMORY_LIMIT = 2048  # MiB
MAX_BODY = 2**22  # bytes in a request: 4 MiB
MAX_TASK = 2**20  # bytes: the task is never trimmed
MAX_FILE = 2_000_000  # bytes: a larger file is data, not source
MAX_WATCHED = 100  # files in a checkpoint: a fix has a handful
MAX_OUTPUT = 16_000  # characters: later turns pay for them again
MAX_CARRIED = 4_000  # characters of a cut thought: enough to go on from
MAX_SHOWN = 2_000  # characters: cheaper to show than to ask for
MAX_ATTEMPTS = 3  # answers that may fail the checks
READING_TURNS = 12  # good runs have made an edit by then
IDLE_WARNING = 3  # turns with nothing new: two may be a second look
IDLE_LIMIT = 12  # by now no warning will help

Json = dict[str, Any]
Messages = list[Json]
OnEvent = Callable[[str, Any], None]
Process = subprocess.Popen[bytes]


# ==== Loop ========================================================================================
# An agent is a loop: the model thinks, its calls are run, and it sees what came of them. The list
# of messages is all that it remembers. Servers bill little for a prefix that they have seen, so
# the list only grows, until a server says that it is too long.

EMPTY_NOTE = "Your reply was empty. Take the next step, or give your final answer."
IDLE_NOTE = "Your last turns brought nothing new. Try something different."
CUT_NOTE = """Your reply hit the output limit or broke; the unfinished part was not run. \
Think less and take one small action now. Write long text in smaller pieces."""
CONTEXT_NOTICE = "The server seems to cut the prompt. With Ollama, raise OLLAMA_CONTEXT_LENGTH."


class AgentError(Exception):
    """What ends the run, in one line for the user."""


@dataclass
class Result:
    status: str  # success, failed, max_attempts, timeout or interrupted
    answer: str  # the model's last word, or why there is none
    ok: bool = False  # whether the caller got something to use
    changed: list[str] = field(default_factory=list)


@dataclass
class Agent:
    """A model that calls tools until it has an answer."""

    client: Client
    tools: Sequence[Tool] = ()
    system: str = ""
    review: Callable[[str], str] = lambda answer: ""  # an objection sends it back
    footer: Callable[[], str] = lambda: ""  # ends every observation
    max_turns: int = sys.maxsize
    messages: Messages = field(default_factory=list)
    _counted = 0  # the server's count of the last prompt
    _has_warned = False

    def __post_init__(self) -> None:
        if self.system and not self.messages:
            self._add("system", self.system)

    def run(self, task: str) -> Result:
        """Work until the model answers. A second call continues."""
        question = self._say(task)
        seen, idle = set(), 0
        for _ in range(self.max_turns):
            reply = self._think(question)
            outcomes = [self._act(call) for call in reply.calls]

            feedback = cut_note(reply) if reply.cut else ""
            if not (reply.calls or reply.cut):
                feedback = self.review(reply.text) if reply.text else EMPTY_NOTE
                if not feedback:
                    return Result("success", reply.text, ok=True)

            news = repr(outcomes or reply.cut or feedback)
            idle = idle + 1 if news in seen else 0
            seen.add(news)
            if idle == IDLE_LIMIT:
                return Result("failed", f"{idle} turns in a row brought nothing new.")
            if idle >= IDLE_WARNING:
                feedback += f"\n{IDLE_NOTE}"
            if not reply.calls:
                self._say(feedback + self.footer())
            elif feedback:  # no user may speak in the model's turn
                self.messages[-1]["content"] += f"\n{feedback}"
                self.client.on_event("notice", feedback)
        return Result("failed", f"No answer in {self.max_turns} turns.")

    def _think(self, question: Json) -> Reply:
        try:
            reply = self.client.complete(self.messages, self.tools)
        except TooLarge as refusal:
            shorter = shorten(self.messages, question)
            if shorter == self.messages:
                raise AgentError(f"{refusal}. Nothing more can be left out.") from None
            self.client.on_event("notice", f"{refusal}. Shortened the history.")
            self.messages[:] = shorter
            self._counted = 0
            return self._think(question)
        counted = reply.usage["tokens_in"]
        if 0 < counted <= self._counted and not self._has_warned:
            self._has_warned = True  # the history grew, but its token count did not
            self.client.on_event("fault", "context")
            self.client.on_event("notice", CONTEXT_NOTICE)
        self._counted = counted
        if reply.calls or (reply.text and not reply.cut):
            self._add(**reply.message)
        return reply

    def _act(self, call: Call) -> str:
        """Whatever a tool raises is text for the model."""
        self.client.on_event("call", vars(call))
        tools = {tool.schema["name"]: tool for tool in self.tools}
        try:
            if call.name not in tools:
                raise ValueError(f"no tool {call.name!r}; the tools are {list(tools)}")
            output = tools[call.name].call(call.arguments)
        except Exception as error:
            self.client.on_event("fault", "call")
            output = f"{type(error).__name__}: {error}"
        self._add("tool", output + self.footer(), tool_call_id=call.id)
        return f"{call.name}({call.arguments}): {output}"

    def _say(self, text: str) -> Json:
        """Servers want every call answered, and the roles to take turns."""
        newest, *results = turns_of(self.messages)[-1] or [{}]
        for call in newest.get("tool_calls", [])[len(results) :]:
            self._add("tool", "[interrupted]", tool_call_id=call["id"])
        if self.messages and self.messages[-1]["role"] in ("user", "tool"):
            self._add("assistant", "(no answer yet)")
        self._counted = 0  # a server may rightly drop old reasoning now
        return self._add("user", text)

    def _add(self, role: str, content: str, **fields: Any) -> Json:
        message = {"role": role, "content": self.client.hide_key(content), **fields}
        self.messages.append(message)
        self.client.on_event("message", message)
        return message


def turns_of(messages: Messages) -> list[Messages]:
    """The opening, and then each reply with what answered it."""
    starts = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    return [messages[start:end] for start, end in itertools.pairwise([0, *starts, None])]


def shorten(messages: Messages, question: Json) -> Messages:
    """Keep the task, the question and the newest quarter of the turns."""
    turns = turns_of(messages)
    spare = [n for n in range(1, len(turns)) if turns[n][-1] is not question]
    for n in spare[: len(spare) * 3 // 4]:
        turns[n] = []
    if len(spare) == 1:  # halve it, and when it is short, let it go
        turn = turns[spare[0]]
        halved = [m | {"content": clip(m["content"], len(m["content"]) // 2)} for m in turn]
        turns[spare[0]] = halved if halved != turn else []
    return sum(turns, [])


def cut_note(reply: Reply) -> str:
    """A cut thought goes back as text: a gateway may drop reasoning."""
    thought = reply.reasoning + reply.text
    if reply.calls or not thought or is_looping(thought):
        return CUT_NOTE
    return f"{CUT_NOTE} You had got this far:\n...{thought[-MAX_CARRIED:]}"


def is_looping(text: str) -> bool:
    """Whether the text ends by repeating itself."""
    tail = text[-MAX_CARRIED:].encode(errors="replace")
    return text.count(text[-200:]) > 3 or len(zlib.compress(tail)) < len(tail) / 10


# ==== Tools =======================================================================================
# A tool is a plain function: text in, text out. `Tool` describes it to the model and checks what
# the model sends. The coding agent has a shell that no command can hang or flood, and `edit` and
# `write`, which change exactly what was asked or else say why not.

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
JSON_TYPES |= {list: "array", dict: "object"}
COMMAND_SETTINGS = {
    "LC_ALL": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",
    "PYTHONUNBUFFERED": "1",  # or a time-out loses what was printed
    "OMP_NUM_THREADS": "2",  # a container sees every core
    "DJANGO_TEST_PROCESSES": "2",
}


@dataclass
class Tool:
    function: Callable[..., object]
    schema: Json  # all that the model sees of the function

    @classmethod
    def of(cls, function: Callable[..., object]) -> Tool:
        """Describe a function by its docstring and type hints."""
        hints = get_type_hints(function)
        given = inspect.signature(function).parameters.values()
        parameters = {
            "type": "object",
            "properties": {p.name: schema_of(hints.get(p.name, Any)) for p in given},
            "required": [p.name for p in given if p.default is p.empty],
        }
        schema = {"name": function.__name__, "description": inspect.getdoc(function) or ""}
        return cls(function, schema | {"parameters": parameters})

    def call(self, arguments: Json) -> str:
        """Mend the slips that have only one reading."""
        expected = self.schema["parameters"]["properties"]
        try:
            for wrapper in {"arguments", "input"} & arguments.keys() - expected.keys():
                arguments = mend(arguments[wrapper], {"type": "object"})
            given = without({"description"} - expected.keys(), arguments)  # some add one
            mended = {name: mend(given[name], expected.get(name, {})) for name in given}
            inspect.signature(self.function).bind(**mended)
        except (TypeError, ValueError) as error:
            raise ValueError(f"bad arguments ({error}); expected {expected}") from None
        return clip(str(self.function(**mended)))


def schema_of(hint: Any) -> Json:
    kind, members = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        options = [schema_of(member) for member in members if member is not NoneType]
        return options[0] if len(options) == 1 else {"anyOf": options}
    if kind is Literal:
        return schema_of(type(members[0])) | {"enum": list(members)}
    if kind is list:
        return {"type": "array", "items": schema_of(members[0]) if members else {}}
    if kind is Any:
        return {}
    if kind not in JSON_TYPES:
        raise TypeError(f"a tool's argument must be made of JSON types, not {hint}")
    return {"type": JSON_TYPES[kind]}


def mend(value: Any, schema: Json) -> Any:
    """The value in the wanted type: "[1, 9]" for a list, 5.0 for an integer."""
    wanted = schema.get("type")
    if type(value) is str and wanted not in ("string", None):
        with suppress(ValueError):
            value = json.loads(value)
    for kind in (str, int, float):
        if wanted == JSON_TYPES[kind] and type(value) in (int, float) and value % 1 == 0:
            value = kind(value)
    has_wanted_type = wanted in (None, JSON_TYPES.get(type(value)))
    if not has_wanted_type or value not in schema.get("enum", [value]):
        raise ValueError(f"{value!r:.80} does not fit {schema}")
    if wanted == "array":
        return [mend(item, schema["items"]) for item in value]
    return value


def clip(text: str, limit: int = MAX_OUTPUT) -> str:
    """The head and the tail: a command's verdict is usually at its end."""
    if len(text) <= limit + 200:  # so that a clipped text is not clipped again
        return text
    return f"{text[: limit // 2]}\n[... the middle is left out ...]\n{text[-limit // 2 :]}"


class Shell:
    """Each command gets a fresh bash and its own session."""

    def __init__(self, workspace: str | Path = ".", memory_limit: int = MEMORY_LIMIT) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="agent-", ignore_cleanup_errors=True)
        self.scratch = Path(self._folder.name).resolve()
        self.workspace = Path(workspace).resolve()
        self.env = project_environment(self.workspace) | {"TMPDIR": str(self.scratch)}
        self._shells: list[Process] = []
        self._kills = ""  # kept until the model has been told
        threading.Thread(target=self._guard_memory, args=[memory_limit], daemon=True).start()

    def run(self, command: str, timeout: float = 60) -> tuple[str, int]:
        """The clipped output and the exit status."""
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
        output = bytearray()
        reader = threading.Thread(target=capture, args=[process.stdout, output], daemon=True)
        try:
            reader.start()
            ending = f"\n[exit status {process.returncode}]" if process.wait(timeout) else ""
        except subprocess.TimeoutExpired:
            ending = f"\n[killed: timed out after {timeout:.3g} s]"
        finally:
            if process.poll() is None:
                kill_sessions([process])
        reader.join(0.3)  # a child in the background may hold the pipe
        text = clip(output.decode(errors="replace").rstrip()) + self._kills + ending
        self._kills = ""
        return text.lstrip("\n"), process.wait()

    def _guard_memory(self, limit: int) -> None:
        """Kill the largest process when the sum nears the limit."""
        while sys.platform == "linux" and self.scratch.exists():
            time.sleep(0.05)
            with suppress(OSError):  # a process has just ended
                pids = processes_of(self._shells)
                pages = [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids]
                if sum(pages) * os.sysconf("SC_PAGE_SIZE") > 0.8 * limit * 2**20:
                    self._kills = f"\n[killed a process: all share {limit} MiB of memory]"
                    os.kill(pids[pages.index(max(pages))], signal.SIGKILL)

    def close(self) -> None:
        kill_sessions(self._shells)
        self._folder.cleanup()


def capture(pipe: IO[bytes], output: bytearray) -> None:
    """Read to the end, keeping only what `clip` needs."""
    with pipe:
        while chunk := os.read(pipe.fileno(), 65536):
            output += chunk
            del output[4 * MAX_OUTPUT : -4 * MAX_OUTPUT]


def kill_sessions(shells: list[Process]) -> None:
    for _ in range(3):  # one may have started another meanwhile
        for pid in processes_of(shells):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def processes_of(shells: list[Process]) -> list[int]:
    """Found by session, since `timeout` leaves the process group."""
    on_linux = sys.platform == "linux"  # slim images have no `ps`
    sessions = {}
    for name in os.listdir("/proc") if on_linux else subprocess.getoutput("ps -Ao pid=").split():
        with suppress(OSError, ValueError):
            sessions[int(name)] = os.getsid(int(name))
    # If the id of a shell that has ended is alive again, it is a stranger's now.
    ours = {s.pid for s in shells if s.returncode is None or s.pid not in sessions}
    return [pid for pid in sessions if sessions[pid] in ours]


def project_environment(workspace: Path) -> dict[str, str]:
    """Our secrets stay out, and the project's Python comes first."""
    own = {"OPENAI_API_KEY", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV"}
    env = without(own, {"PATH": os.defpath, **os.environ, **COMMAND_SETTINGS})
    conda = Path(env.get("CONDA_EXE") or shutil.which("conda") or "/").resolve()
    roots = [conda.parent.parent, *Path("/opt").glob("*"), *Path.home().glob("*")]
    for folder in [root / "envs/testbed/bin" for root in roots] + [workspace / ".venv/bin"]:
        if os.path.isdir(folder):
            return env | {"PATH": f"{folder}:{env['PATH']}"}
    return env


def editing_tools(shell: Shell) -> list[Tool]:
    def edit(file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> str:
        """Replace old_string with new_string. Copy it exactly; one line is best."""
        file = find(file_path)
        data = file.read_bytes()
        for line_end in (b"\r\n", b"\n"):
            old = re.sub(b"\r?\n", line_end, old_string.encode())
            new = re.sub(b"\r?\n", line_end, new_string.encode())
            if line_end in data and old in data:
                break
        if old in (b"", new):
            raise ValueError("old_string must be text from the file, and new_string must differ")
        matches = re.finditer(b"(?=%s)" % re.escape(old), data)  # they may overlap
        lines = [data.count(b"\n", 0, m.start()) + 1 for m in itertools.islice(matches, 20)]
        if not lines:
            raise ValueError(f"old_string is not in {file_path}; copy one line of the file exactly")
        if len(lines) > 1 and not replace_all:
            raise ValueError(f"old_string is at lines {lines}; add context, or set replace_all")
        save(file, data.replace(old, new))
        return f"Edited {file_path} at lines {lines}."

    def write(file_path: str, content: str) -> str:
        """Create or overwrite a whole file."""
        save(find(file_path), content.encode())
        return f"Wrote {file_path}."

    def find(path: str) -> Path:
        path = re.sub(r"^\$\{?(\w+)\}?", lambda name: shell.env.get(name[1], "/"), path)
        file = (shell.workspace / os.path.expanduser(path)).resolve()
        is_ours = any(map(file.is_relative_to, [shell.workspace, shell.scratch]))
        if not is_ours or ".git" in map(str.lower, file.parts):
            raise PermissionError("use a path relative to the workspace or in $TMPDIR, not in .git")
        return file

    return [Tool.of(edit), Tool.of(write)]


def save(file: Path, data: bytes) -> None:
    """Write in place, so that owner, mode and links stay."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    old = file.read_bytes()
    try:
        with file.open("r+b") as stream:
            stream.truncate(stream.write(data))
    except BaseException:
        with file.open("r+b") as stream:  # the old bytes fit even on a full disk
            stream.truncate(stream.write(old))
        raise


# ==== Client ======================================================================================
# Messages go in, and one valid reply comes out. Servers stall, refuse and break off, each in its
# own words, so one rule judges a failure by its status and by whether it comes again. Only what
# passes `assemble` is ever sent back, so a bad reply cannot spoil the conversation.

DEFAULT_OPTIONS: Json = {"max_tokens": 4096, "temperature": 0.2}  # the contest's
DEFAULT_OPTIONS |= {"stream_options": {"include_usage": True}, "reasoning_effort": "high"}
REASONING_NAMES = ("reasoning", "reasoning_content")  # both are sent back
SIGNED_FIELDS = ("extra_content", "reasoning_details")  # Gemini's and OpenRouter's
BROKEN_OFF = r"insufficient|abort|error|content_filter"  # finish reasons
NO_CONNECTION, BAD_REPLY, STALL = 0, 200, 408  # for failures that have no status
OVERFLOW = r"(?i)(prompt|input|request|body)( is)? too (long|large)|context.(length|size|window)"
DSML = "｜+DSML｜+ ?"  # DeepSeek's own call syntax
FIXES = {  # what to do about a failure at the start
    r"^HTTP 401": "Check OPENAI_API_KEY",
    r"^Cannot connect": "Check OPENAI_BASE_URL ({url}); for Ollama, run `ollama serve`",
    r"support tools": "Set OPENAI_MODEL to a model that can call tools",
    r"(?i)model.*not (found|exist)": "Check OPENAI_MODEL; for Ollama, run `ollama pull {model}`",
    r"^HTTP (3|40[45])|^<|endpoint or method": "Check OPENAI_BASE_URL ({url}) and its /v1",
}


class TooLarge(AgentError):
    """The server wants a shorter history."""


@dataclass
class Failure(Exception):
    text: str
    status: int = BAD_REPLY
    retry_after: float = 0


@dataclass
class Call:
    id: str
    name: str
    arguments: Json


@dataclass
class Reply:
    text: str
    reasoning: str
    calls: list[Call]  # whole calls only
    cut: bool
    message: Json  # what goes into the history
    usage: dict[str, int]


@dataclass(eq=False, repr=False)
class Client:
    """A streaming Chat Completions client."""

    base_url: str
    model: str
    api_key: str = ""
    patience: float = TIME_LIMIT  # seconds for one request
    on_event: OnEvent = lambda kind, data: None
    options: Json = field(default_factory=dict)  # None leaves a default out
    _reasoning_name = ""  # the server's own

    def __post_init__(self) -> None:
        self.api_key = self.api_key.strip()
        self.options = DEFAULT_OPTIONS | self.options
        self.http = connect(self.base_url.strip(), self.api_key)
        self.usage = Counter[str]()
        self._refused = set[str]()  # names of options and fields

    @classmethod
    def from_env(cls, base_url: str = "", model: str = "", **options: Any) -> Client:
        base_url = base_url or os.getenv("OPENAI_BASE_URL", "")
        model = model or os.getenv("OPENAI_MODEL", "").strip()
        if not model:
            raise AgentError(f"Set {'' if base_url else 'OPENAI_BASE_URL and '}OPENAI_MODEL.")
        return cls(base_url, model, os.getenv("OPENAI_API_KEY", ""), **options)

    def complete(self, messages: Messages, tools: Sequence[Tool] = (), **options: Any) -> Reply:
        """Ask until a whole reply arrives."""
        started = time.monotonic()
        failed = Counter[int]()  # by status
        while True:
            request = {
                "model": self.model,
                "messages": self._history(messages, failed),
                "tools": [{"type": "function", "function": t.schema} for t in tools] or None,
                "stream": True,
            }
            request = without(self._refused, request | self.options | options)
            try:
                reply = self._send(request, self.patience / 8 * 2 ** failed[STALL])
                break
            except Failure as failure:
                failed[failure.status] += 1
                self._judge(failure, failed, request, time.monotonic() - started)

        self.usage.update(reply.usage, turns=1, cut_replies=reply.cut)
        self.on_event("reply", dict(reply.usage, seconds=time.monotonic() - started, cut=reply.cut))
        if not (reply.text or reply.reasoning or reply.calls):
            time.sleep(self.patience / 200)  # likely the gateway's fault
        return reply

    def _history(self, messages: Messages, failed: Counter[int]) -> Messages:
        blank = dict.fromkeys(REASONING_NAMES if self._reasoning_name else (), "")
        history = [blank | m if m["role"] == "assistant" else m for m in messages]
        history = [without(self._refused, message) for message in history]
        if failed[BAD_REPLY] + failed[500] + failed[502] > 1:  # the prompt may be the cause
            history[-1]["content"] += f"\n[Try {failed.total() + 1}.]"
        return history

    def _send(self, request: Json, stall: float) -> Reply:
        body = json.dumps(request, ensure_ascii=False).encode(errors="replace")
        if len(body) > MAX_BODY:
            raise TooLarge("The request is over 4 MiB")
        timeout = httpx.Timeout(stall, connect=5)
        try:
            with self.http.stream("POST", "chat/completions", content=body, timeout=timeout) as got:
                if not got.is_success:
                    status = 402 if b"insufficient_quota" in got.read() else got.status_code
                    wait = got.headers.get("Retry-After", "0")
                    raise Failure(got.text, status, int(wait) if wait.isdecimal() else 5)
                whole = self._listen(deltas_in(got.iter_bytes()), stall)
            return assemble(whole, request, self._reasoning_name)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Failure(f"Cannot connect: {error}", NO_CONNECTION) from None
        except httpx.TimeoutException:
            raise Failure(f"No progress for {stall:.0f} s", STALL) from None
        except (httpx.HTTPError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise Failure(repr(error)) from None  # also unreadable JSON

    def _listen(self, deltas: Iterable[Json], stall: float) -> Json:
        """Add the pieces up, and show them as they come."""
        whole = Json()
        last_progress = time.monotonic()
        for delta in deltas:
            for name, piece in delta.items():
                if name in REASONING_NAMES and (piece or not self._reasoning_name):
                    self._reasoning_name = name
                if piece and name != "role":
                    last_progress = time.monotonic()
                    is_more = name in whole and isinstance(piece, str | list)
                    whole[name] = whole[name] + piece if is_more else piece
                    if name in ("content", self._reasoning_name):
                        self.on_event("text" if name == "content" else "thinking", piece)
            if time.monotonic() - last_progress > stall:
                raise httpx.ReadTimeout("only keep-alives")
        return whole

    def _judge(self, failure: Failure, failed: Counter[int], request: Json, age: float) -> None:
        """The one retry rule: raise, leave something out, or wait."""
        self.on_event("fault", "server")
        words, status = self._words(failure), failure.status
        is_start = not self.usage["turns"]
        is_repeat = failed[status] > 1  # act only on a second failure
        if status == 413 or is_repeat and status != 429 and re.search(OVERFLOW, failure.text):
            raise TooLarge(f"The request is too large ({words})")
        if is_repeat and status in (400, 422):
            if suspects := self._suspects(words, request):
                self.on_event("notice", f"{words}. Trying without {suspects[0]}.")
                self._refused.add(suspects[0])
                return
            if not is_start and failed[status] > 3:  # maybe an overflow
                raise TooLarge(words)

        is_refusal = 300 <= status < 500 and status not in (STALL, 429)
        if is_start and (status == 401 or is_repeat and is_refusal):
            raise AgentError(f"{words}.")
        is_doubtful = is_start and is_repeat and status in (NO_CONNECTION, BAD_REPLY, 500)
        if age >= self.patience / (10 if is_doubtful else 1):
            raise AgentError(f"{words}. Gave up after {age:.0f} s.")
        backoff = 2 ** min(failed.total(), 5) / 8
        wait = min(max(backoff, failure.retry_after), max(self.patience / 20, 5))
        self.on_event("notice", f"{words}. Retrying in {wait:.3g} s.")
        time.sleep(wait)

    def _suspects(self, words: str, request: Json) -> list[str]:
        options = list(without({"model", "messages", "stream", "tools"}, request))
        named = [name for name in options if name in words]
        if not self.usage["turns"]:
            return named + options[::-1]  # the user's own go first
        sent = set().union(*request["messages"]).intersection(REASONING_NAMES)
        return [*named, *sent - {self._reasoning_name}]

    def _words(self, failure: Failure) -> str:
        """What the server said, and at the start what to do."""
        words = failure.text
        with suppress(ValueError, LookupError, TypeError):  # as far as it goes
            words = error = json.loads(words)["error"]
            words = error["message"]
            words += f": {error['metadata']['raw']}"
        words = " ".join(self.hide_key(str(words)).split())[:500].rstrip(".")
        if failure.status not in (NO_CONNECTION, BAD_REPLY, STALL):
            words = f"HTTP {failure.status}: {words}"
        for sign, fix in FIXES.items():
            if not self.usage["turns"] and re.search(sign, words):
                return f"{words}. {fix.format(model=self.model, url=self.http.base_url)}"
        return words

    def hide_key(self, text: str) -> str:
        if len(self.api_key) < 8 or self.api_key.isalpha():  # "ollama" is just a word
            return text
        return text.replace(self.api_key, "[API key]")


def connect(base_url: str, key: str) -> httpx.Client:
    address, _, query = base_url.partition("?")  # httpx would put the path after it
    if not re.match(r"(?i)https?://[^/]", address):
        raise AgentError(f"Set OPENAI_BASE_URL to an http:// or https:// URL, not {base_url!r}.")
    local = re.match(r"\w+://(localhost|127\.[\d.]+|0\.0\.0\.0|\[::1\])([:/]|$)", address)
    if not re.fullmatch("[ -~]*" if local else "[ -~]+", key):  # printable ASCII
        raise AgentError("Set OPENAI_API_KEY: it is missing, or has an odd character.")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key or 'none'}"}
    try:
        return httpx.Client(base_url=address, params=query, headers=headers, trust_env=not local)
    except Exception as error:
        raise AgentError(f"Check OPENAI_BASE_URL, *_PROXY and SSL_CERT_*: {error}") from None


def signed(fields: Json) -> Json:
    return {name: fields[name] for name in SIGNED_FIELDS if name in fields}


def without(names: set[str], fields: Json) -> Json:
    return {k: v for k, v in fields.items() if v is not None and k not in names}


def deltas_in(chunks: Iterable[bytes]) -> Iterator[Json]:
    """One for each event, or just one if nothing was streamed."""
    pending = unstreamed = b""
    for chunk in itertools.chain(chunks, [b"\n"]):
        *lines, pending = (pending + chunk).split(b"\n")  # iter_lines also splits at U+2028
        for line in lines:
            name, _, value = map(bytes.strip, line.partition(b":"))
            if value == b"[DONE]":
                return
            if name == b"data" and value:
                yield delta_of(value)
            elif name not in (b"", b"data", b"event", b"id", b"retry"):
                unstreamed += line
        yield {}  # so that a stall is noticed
    if unstreamed:
        yield delta_of(unstreamed)


def delta_of(data: bytes) -> Json:
    text = data.decode(errors="replace")
    event = parse_object(text)
    if event is None or event.get("error"):
        raise Failure(text)
    choice = (event.get("choices") or [{}])[0]
    delta: Json = choice.get("delta") or choice.get("message") or {}
    if type(delta.get("content")) is list:  # Mistral's way, when it thinks
        delta["content"] = "".join(part.get("text", "") for part in delta["content"])
    finish = choice.get("finish_reason") or (choice.get("message") and "stop")
    return delta | {"finish": finish, "usage": event.get("usage")}


def assemble(whole: Json, request: Json, reasoning_name: str) -> Reply:
    """The one gate into the history."""
    finish = whole.get("finish", "error")
    if "refusal" in whole or re.search(BROKEN_OFF, finish):
        raise Failure(f"The reply broke off or was refused: {whole.get('refusal', finish)}")
    thought, _, text = whole.get("content", "").rpartition("</think>")
    text, _, unclosed = text.partition("<think>")
    reasoning = re.sub("</?think>", "", whole.get(reasoning_name, "") + thought + unclosed)
    entries = streamed_calls(whole.get("tool_calls", []))
    if not entries:
        text, entries = written_calls(text, request.get("tools", []))

    message = {"role": "assistant", "content": text, **signed(whole)}
    if reasoning_name:
        message |= dict.fromkeys(REASONING_NAMES, "" if is_looping(reasoning) else reasoning)
    usage = token_counts(whole.get("usage", {}))
    cut = "length" in finish or usage["tokens_out"] == request.get("max_tokens")
    calls: list[Call] = []
    for entry in entries:
        arguments = parse_object(entry["json"] or ("" if cut else "{}"))
        if arguments is None:
            cut = True
            continue
        call = Call(entry.get("id", ""), entry.get("name", "unnamed"), arguments)
        if not call.id or call.id in [other.id for other in calls]:
            call.id = f"call_{os.urandom(6).hex()}"
        calls.append(call)
        function = {"name": call.name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        stored = {"id": call.id, "type": "function", "function": function, **signed(entry)}
        message.setdefault("tool_calls", []).append(stored)
    return Reply(text.strip(), reasoning, calls, cut, message, usage)


def token_counts(usage: Json) -> Json:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return {
        "tokens_in": int(usage.get("prompt_tokens") or 0),
        "tokens_cached": int(cached or usage.get("prompt_cache_hit_tokens") or 0),
        "tokens_out": int(usage.get("completion_tokens") or 0),
    }


def streamed_calls(fragments: list[Json]) -> list[Json]:
    """Calls come in pieces by index, or whole under any index."""
    calls: list[Json] = []
    for fragment in fragments:
        part = fragment | (fragment.get("function") or {})
        part = {name: value for name, value in part.items() if value}
        piece = part.pop("arguments", "")
        call = {c.get("index"): c for c in calls}.get(part.get("index"), {})
        has_other_id = part.get("id") not in (None, call.get("id"))
        if not call or "name" in part and (has_other_id or piece and parse_object(call["json"])):
            calls.append(call := {"json": ""})
        call |= part | call
        call["json"] += piece if type(piece) is str else json.dumps(piece)
    return calls


def parse_object(text: str) -> Json | None:
    """A JSON object, even if encoded twice, or None if broken."""
    with suppress(ValueError):
        value = json.loads(text, strict=False)  # models put raw newlines in strings
        value = parse_object(value) if type(value) is str else value
        return value if type(value) is dict else {}
    return None


def written_calls(text: str, tools: list[Json]) -> tuple[str, list[Json]]:
    """The prose, and the calls that were written out as text."""
    tagged = re.findall(r"(?ms)^<\w+>\s*(\{.*?)</\w+>$", text)  # such as <tool_call>
    found = map(parse_object, tagged or [text.strip("` \n").removeprefix("json")])
    names = [tool["function"]["name"] for tool in tools]
    if calls := [call for call in found if call and call.get("name") in names]:
        return "", [{"name": c["name"], "json": json.dumps(c.get("arguments"))} for c in calls]

    for invoke in re.split(f'<{DSML}invoke name="', text)[1:]:
        pairs = re.findall(f'name="([^"]*)"[^>]*>([^｜]*)</{DSML}parameter>', invoke)
        written = json.dumps(dict(pairs)) if "invoke>" in invoke else "cut"
        calls.append({"name": invoke.split('"')[0], "json": written})
    return re.split(f"</?{DSML}", text)[0], calls


# ==== Patch =======================================================================================
# Models lean on `git stash` and `git checkout`, yet .git must not change. So a script on their
# PATH gives git a private folder, which knows only HEAD's past and has the user's uncommitted work
# as its last commit. After each call the patch is compiled, and a sound one is remembered.

GIT_SETUP = r"""
private=$1 real_git=$(command -v git)
# Old git accepts another user's workspace only from a system-wide file.
git config -f "$GIT_CONFIG_SYSTEM" include.path /etc/gitconfig
git config -f "$GIT_CONFIG_SYSTEM" safe.directory "$(pwd -P)"
top=$(git rev-parse --show-toplevel) && ! git check-ignore -q . || exit
git_dir=$(git rev-parse --absolute-git-dir)
common=$(cd "$(git rev-parse --git-common-dir)"; pwd)
own() { git --git-dir "$private" --work-tree "$top" -c core.hooksPath=/dev/null "$@" >&2; }
GIT_DEFAULT_HASH=$(git rev-parse --show-object-format) own init --template=
echo "$common/objects" >"$private/objects/info/alternates"
cp -pR "$git_dir"/{index,sharedindex.*} "$common"/{info,shallow} "$private"
own config include.path "$common/config"
git for-each-ref --merged HEAD --format='create %(refname) %(objectname)' | own update-ref --stdin
own update-ref --no-deref HEAD "$(git rev-parse HEAD)"
own update-index --really-refresh
own -c user.name=User -c user.email=user commit --no-gpg-sign -am "Uncommitted work"
{ echo '#!/usr/bin/env bash'; declare -p private real_git top git_dir; echo "$2"; } >"$private/git"
chmod +x "$private"/git"""
GIT_SCRIPT = r"""
while [[ $1 == -* ]]; do
  case $1 in -C | -c | --git-dir | --work-tree) flags+=("$1"); shift ;; esac
  flags+=("$1"); shift
done
git() { "$real_git" "${flags[@]}" "$@"; }
fail() { echo "$1Use git diff, log, show, stash, apply or checkout -- FILE." >&2; exit 1; }
if [[ -z $1 || $* == init*\ /* || $(git rev-parse --absolute-git-dir 2>&1) != "$git_dir" ]]; then
  git "$@"; exit  # this is about another repository
fi
flags+=(--git-dir "$private" --work-tree "$top")
for id in $(grep -owE '[0-9a-f]{6,}' <<<"$*"); do
  [[ $(git rev-list -1 "$id" --not --all -- 2>/dev/null) ]] && fail "Only HEAD's past is in view. "
done
reading='diff.*|status|log|show.*|blame|grep|ls-(files|tree)|cat-file|rev-.*|check(out)?-.*|help'
reading+='|describe|shortlog|merge-base|archive|branch|tag|reflog|version|config (--get|-l).*'
[[ "$* " =~ ^($reading)\  && $* != *all-objects* ]] && { git "$@"; exit; }
# An undo goes back to HEAD, and spares the user's untracked files.
for word; do [[ $word =~ ^(HEAD|-[a-z]*[afu][a-z]*|--all|--incl.*)$ ]] || undo+=("$word"); done
[[ $1 == checkout ]] && undo[0]=restore
undoing='^(stash|restore|apply|reset --hard$)( |$)'
[[ ${undo[*]} =~ $undoing ]] || fail "Refused: edits stay unstaged. "
[[ $2 == pop && -z $(git stash list) ]] || sleep 1  # a .pyc misses a change within a second
git "${undo[@]}" || fail
"""
# Below the top, a folder named test is often shipped code, like django/test.
TEST = re.compile(r"(^|/)tests/|^(src/)?test(ing)?/|/test(ing)?/(.*/)?test_")
COMPILE = """import sys; sys.tracebacklimit = 0
compile(sys.stdin.buffer.read(), sys.argv[1], "exec")"""


@dataclass
class Patch:
    """What this run has changed. Outside git it sees nothing."""

    shell: Shell
    source_only: bool
    ignored: set[str]
    on_event: OnEvent
    in_git = False
    has_fix = True  # new files and tests alone are no fix
    errors = ""  # why changed files no longer compile

    def __post_init__(self) -> None:
        self.root = self.shell.workspace
        self.private = Path(tempfile.mkdtemp(prefix="agent-git-"))
        self.started = self.private.stat().st_mtime
        self.files = list[str]()
        self.litter = set[str]()
        self.contents = self.sound = Json()  # bytes by name, or None if deleted

    def begin(self) -> None:
        self.shell.env["GIT_CONFIG_SYSTEM"] = f"{self.private}/system"
        self.shell.env["PATH"] = f"{self.private}:{self.shell.env['PATH']}"
        set_up = self.run("bash", "-c", GIT_SETUP, "-", self.private, GIT_SCRIPT)
        self.found = self.untracked()
        self.in_git = set_up.returncode == 0

    def run(self, *command: Any, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        place: Json = {"cwd": self.root, "env": self.shell.env, "start_new_session": True}
        return subprocess.run(["env", *command], input=stdin, capture_output=True, **place)

    def git_list(self, command: str) -> list[str]:
        git = shutil.which("git") or "git"  # the real one, not the script
        done = self.run(git, "--git-dir", self.private, *command.split(), "-z")
        return os.fsdecode(done.stdout).split("\0")[:-1]

    def untracked(self) -> dict[str, float]:
        """When each was last written: a new time means an edit."""
        times = {}
        for name in self.git_list("ls-files -o --exclude-standard -x __pycache__"):
            with suppress(OSError):
                times[name] = os.lstat(f"{self.root}/{name}").st_mtime
        return times

    def survey(self) -> None:
        """Sort the changed files into the patch and the litter."""
        diff = self.git_list("diff HEAD --numstat --relative --no-renames --ignore-submodules")
        rows = [row.split("\t", 2) for row in diff]
        times = self.untracked()
        added = times.keys() - self.found - self.ignored
        edited = {row[2] for row in rows}.union(dict(self.found.items() - times.items()))
        is_whole = self.found.keys() <= times.keys()  # else one may be renamed
        self.made = {name for name in added if is_whole and times[name] >= self.started}
        if self.source_only:  # a binary file can make the grader undo the patch
            self.litter = {name for lines, _, name in rows if lines == "-"}
            self.litter.update(filter(self.is_litter, self.made))
        edited -= self.litter | self.ignored
        self.files = sorted(edited) + sorted(added - self.litter)
        self.has_fix = not all(map(TEST.search, edited))

    def is_litter(self, name: str) -> bool:
        """A repository, a binary file, or a test, which could block the graders' own."""
        with suppress(OSError), open(self.root / name, "rb") as stream:
            return bool(TEST.search(name)) or b"\0" in stream.read(8000)
        return name.endswith("/")

    def checkpoint(self) -> None:
        """Remember the patch if it is sound."""
        if self.in_git:
            self.survey()
        contents = Json()
        for name in self.files[:MAX_WATCHED]:
            file = self.root / name
            with suppress(OSError):
                if not os.path.lexists(file):
                    contents[name] = None
                elif not file.is_symlink() and file.stat().st_size <= MAX_FILE:
                    contents[name] = file.read_bytes()
        if contents != self.contents:
            self.errors = "".join(map(self.new_syntax_error, contents, contents.values()))
            self.contents = contents  # last, in case the alarm rings
            self.on_event("patch", self.files)
        if contents and self.has_fix and not self.errors:
            self.sound = contents

    def new_syntax_error(self, name: str, source: bytes | None) -> str:
        """Ask the project's Python, which may be years older than ours."""
        if not (source and name.endswith(".py")):
            return ""
        python = shutil.which("python", path=self.shell.env["PATH"]) or "python3"
        command = [python, "-S", "-Wignore", "-c", COMPILE, name]
        after = self.run(*command, stdin=source)
        if not after.returncode:
            return ""
        before = self.run(*command, stdin=self.run("git", "show", f"HEAD:./{name}").stdout)
        return "" if before.returncode else clip(after.stderr.decode(errors="replace"), 1000)

    def pop_stashes(self) -> None:
        while self.in_git and self.run("git", "stash", "pop").returncode == 0:
            self.on_event("notice", "Put back a stash that was never popped.")
        self.checkpoint()

    def undo(self, names: set[str]) -> None:
        self.run("git", "checkout-index", "--force", "--", *names - self.made)
        self.run("rm", "-rf", "--", *names & self.made)

    def hand_in(self, is_finished: bool) -> None:
        self.pop_stashes()
        if self.sound and self.sound != self.contents and not is_finished:
            self.undo(self.contents.keys() - self.sound)
            for name, source in self.sound.items():
                if source is None:
                    self.run("rm", "--", name)
                else:
                    save(self.root / name, source)
            self.on_event("notice", "The fix was undone or broken. Put back the last sound patch.")
            self.survey()
        if self.source_only:  # Python's caches are binary files too
            self.run("rm", "--", *self.git_list("ls-files -o --exclude-standard *.*.pyc"))
        if self.files and self.litter:
            self.undo(self.litter)
            self.on_event("notice", f"Removed from the patch: {', '.join(sorted(self.litter))}")


# ==== Solve =======================================================================================
# This makes the loop a coding agent. A short prompt says what is wanted, a footer under each result
# keeps the model to the clock, and an answer stands only if the patch passes its checks. However
# the run ends, it leaves through one clean-up that nothing interrupts.

SYSTEM_PROMPT = "You are a software engineer. You act only by calling tools."
TASK_PROMPT = """<issue>\n{issue}\n</issue>\n{files}
Resolve this issue in the repository, which is the current folder. Fix the root cause with the \
edit tool, also in sibling code that shares it. Confirm with a quick reproduction and nearby \
tests; some may fail already or encode the bug. End with a short summary and a last line DONE.
- You have {seconds:.0f} s. Think briefly, and make several calls a reply when you can.
- Use relative paths. Scratch files go in $TMPDIR."""
NOT_DONE_NOTE = "No tool was called. To act, send the call alone. If all is finished, reply DONE."
NO_FIX_NOTE = "No existing source file has changed. Call the edit tool to make the fix."
HUNT_NOTE = "not run: the rules forbid fetching or searching elsewhere. Work from the workspace."
RUNNERS = {  # files that mark a project without pytest
    "tests/runtests.py": "python tests/runtests.py LABEL",
    "sympy/abc.py": "python -c \"import sympy; sympy.test('PATH')\"",
}
DONE = r"(?im)^[*`# ]*DONE[*`.! ]*\Z"
PROSE = r"""(?s)<<-? ?['"]?(\w+).*?\n\s*\1\b|"[^"]*"|'[^']*'"""  # here-documents and quotes
HUNT = (  # ways to a later release and its ready fix
    r"\bpip[\d.]* (-\S+ )*(download|index|install(?!( -\S+)* \.))"
    r"|\b(conda|\w*mamba|apt|apt-get|npm) (install|create|search|download|source|view|pack)\b"
    r"|\b(curl|wget|git clone) [^;&|\n]*://(?!localhost|127\.)"
    r"|\b(find|rg|grep -\w*[rR]\w*)( [^;&|\n]*)? /(\*|opt/?|opt/\w*conda\w*/?)?(\s|;|$)"
    r"|(conda|forge|mamba)\w*/pkgs\b"
)


class Stop(BaseException):
    """Ends `solve`. No `except Exception` swallows it."""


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
) -> Result:
    """Resolve an issue. Only in the main thread: its clock is a signal."""
    client = client or Client.from_env(patience=time_limit)
    shell = Shell(workspace, memory_limit)
    ignored = {os.path.relpath(Path(file).resolve(), shell.workspace) for file in ignore}
    patch = Patch(shell, source_only, ignored, client.on_event)
    job = Job(client, patch, time_limit, check, max_attempts, time.monotonic())
    with ExitStack() as clean_up:
        job.set_alarm(clean_up)
        clean_up.callback(shutil.rmtree, patch.private, ignore_errors=True)
        result = job.run(task)
        shell.close()  # first, so that no command still writes
        patch.hand_in(result.ok)
    if not result.ok:
        client.on_event("notice", f"{result.status}: {result.answer}")
    result.changed = sorted(patch.files or patch.litter)
    has_outcome = bool(result.changed) if patch.in_git else result.ok
    result.ok = has_outcome and not job.is_refused and (result.ok or not check)
    changed = ", ".join(result.changed) if patch.in_git else "not tracked outside git"
    client.on_event("notice", f"Changed files: {changed or 'none'}")
    return result


@dataclass
class Job:
    """What the model is told, and what its answer must pass."""

    client: Client
    patch: Patch
    time_limit: float
    check: str
    attempts_left: int
    started: float
    is_running = is_refused = False
    answer = ""

    def set_alarm(self, clean_up: ExitStack) -> None:
        """The deadline and signals raise `Stop` wherever the job waits."""
        for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                clean_up.callback(signal.signal, number, signal.signal(number, self.ring))
        # It repeats, since an exception raised during __del__ is lost.
        signal.setitimer(signal.ITIMER_REAL, max(self.seconds_left(), 0.001), 0.1)
        clean_up.callback(signal.setitimer, signal.ITIMER_REAL, 0)

    def ring(self, number: int, frame: object) -> None:
        if self.is_running:
            if number == signal.SIGALRM:
                raise Stop("timeout", "The time is up.")
            raise Stop("interrupted", f"Stopped by {signal.Signals(number).name}.")

    def run(self, issue: str) -> Result:
        tools = [Tool.of(self.bash), *editing_tools(self.patch.shell)]
        try:
            self.is_running = True
            self.patch.begin()
            agent = Agent(self.client, tools, SYSTEM_PROMPT, self.review, self.footer)
            self.messages = agent.messages
            result = agent.run(self.prompt(issue))
            return Result("success", self.answer, ok=True) if result.ok else result
        except Stop as stop:
            return Result(*stop.args)
        except Exception as error:
            self.is_refused = isinstance(error, AgentError)
            return Result("failed", str(error) if self.is_refused else repr(error))
        finally:
            self.is_running = False

    def prompt(self, issue: str) -> str:
        files = "".join(itertools.islice(self.head_start(issue), 3))
        text = TASK_PROMPT.format(issue=issue, files=files, seconds=self.seconds_left())
        if cap := self.client.options["max_tokens"]:
            text += f"\n- A reply is cut at {cap} tokens, thinking included."
        if self.check:
            text += f"\n- This must pass: {self.check}"
        if self.patch.source_only:
            text += "\n- Add no tests. Do not look for the upstream fix."
        elif (self.patch.root / "AGENTS.md").is_file():
            text += "\n- Read AGENTS.md first."
        return text

    def head_start(self, issue: str) -> Iterator[str]:
        """How to run tests, and small files that the issue names as a/b.py or a.b.c."""
        names = re.findall(r"\b([\w.-]+)\.\w", issue.replace("/", "."))
        for name in self.patch.git_list("ls-files"):
            if name in RUNNERS:
                yield f"Run tests with: {RUNNERS[name]}\n"
            if name.rpartition(".")[0].replace("/", ".") in names:
                with suppress(OSError), open(self.patch.root / name, errors="replace") as file:
                    if len(text := file.read(MAX_SHOWN)) < MAX_SHOWN:
                        yield f'<file path="{name}">\n{text}</file>\n'

    def bash(self, command: str, timeout: float = 0) -> str:
        """Run a command in a fresh shell in the workspace. Also for reading files.
        timeout: seconds, default 60."""
        code = re.sub(PROSE, lambda text: "" if " " in text[0] else text[0].strip("'\""), command)
        if self.patch.source_only and re.search(HUNT, code):
            raise PermissionError(HUNT_NOTE)
        return self.run_in_time(command, timeout or 60)[0] or "(no output)"

    def footer(self) -> str:
        """Tell of syntax errors and the time."""
        self.patch.checkpoint()
        used = (time.monotonic() - self.started) / self.time_limit
        has_edited = self.patch.sound if self.patch.source_only else self.patch.files
        is_late = used >= 0.3 or len(turns_of(self.messages)) > READING_TURNS
        advice = ""
        if is_late and self.patch.in_git and not has_edited:
            advice += ". The source has no fix yet: edit now"
        if used >= 0.75:
            advice += ". Time is short: leave the code working, and finish"
        return f"\n{self.patch.errors}[{self.seconds_left():.0f} s left{advice}]"

    def review(self, answer: str) -> str:
        """Without DONE an answer may be a mere announcement, so it must come twice."""
        summary, says_done = re.subn(DONE, "", answer)
        is_second = self.messages[-2]["content"].startswith((NOT_DONE_NOTE, NO_FIX_NOTE))
        self.answer = summary.strip() or (self.answer if is_second else "")
        if not (says_done or is_second):
            return NOT_DONE_NOTE
        self.patch.pop_stashes()
        insists = self.patch.files and says_done and is_second
        if self.patch.source_only and not (self.patch.has_fix or insists):
            return NO_FIX_NOTE

        output, has_failed = self.run_in_time(self.check or "true", self.time_limit)
        if not (has_failed or self.patch.errors):
            return ""
        self.attempts_left -= 1
        if self.attempts_left <= 0:
            raise Stop("max_attempts", "A changed file does not compile, or the check fails.")
        return f"The patch fails its checks.\n{output}"

    def seconds_left(self) -> float:
        spare = 1 + self.time_limit / 20  # for Python's start and the clean-up
        return self.started + self.time_limit - spare - time.monotonic()

    def run_in_time(self, command: str, timeout: float) -> tuple[str, int]:
        """A hung command must leave time to go on."""
        return self.patch.shell.run(command, max(min(timeout, self.seconds_left() / 2), 1))


# ==== Command line ================================================================================
# Everything above reports through one function, `on_event`, and never prints. Here the events go
# to stderr for a person and to a trajectory for later, and stdout gets one line for a program.

COLOURS = {"thinking": 2, "text": 0, "call": 36, "tool": 2, "user": 35, "notice": 33}  # ANSI


class Printer:
    """An `on_event` that shows a run on stderr."""

    _streaming = ""  # the kind of the unfinished line

    def __call__(self, kind: str, data: Any) -> None:
        if kind == "message":
            kind, data = data["role"], re.sub("(?m)^", "  | ", clip(data["content"], 1000))
        elif kind == "call":
            values = [f"{name}: {clip(str(v), 1000)}" for name, v in data["arguments"].items()]
            data = "\n".join([f"> {data['name']}", *values]).replace("\n", "\n    ")
        if kind not in COLOURS:
            return
        text = printable(data.replace("\r\n", "\n"))
        if sys.stderr.isatty() and not os.getenv("NO_COLOR"):
            text = f"\x1b[{COLOURS[kind]}m{text}\x1b[0m"
        with suppress(OSError):  # the pipe may be closed
            if kind != self._streaming:
                self.end_line()
            self._streaming = kind if kind in ("thinking", "text") else ""
            print(text, end="" if self._streaming else "\n", file=sys.stderr, flush=True)

    def end_line(self) -> None:
        if self._streaming:
            print(file=sys.stderr)
        self._streaming = ""


def printable(text: str) -> str:
    """Control codes could take over the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def confirm(folder: str | Path) -> bool:
    """On a terminal, ask whether commands may run."""
    if not (sys.stdin and sys.stdin.isatty()):
        return True
    question = f"The model's commands will run unconfirmed in {Path(folder).resolve()}. Go on?"
    print(question, end=" [y/N] ", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def positive(text: str) -> int:
    if not 0 < int(text) < 1e8:
        raise ValueError
    return int(text)


def option(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where the value is JSON or else plain text."""
    name, value = text.split("=", 1)
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Resolve an issue and leave a patch.")
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--task-file", help="the issue in UTF-8; - for stdin")
    task.add_argument("--task")
    add = parser.add_argument
    add("--workspace", default=".", help="where to work (default: here)")
    add("--base-url", help="default: OPENAI_BASE_URL")
    add("--model", help="default: OPENAI_MODEL")
    add("--option", type=option, action="append", default=[], metavar="NAME=VALUE")
    add("--time-limit", type=positive, default=TIME_LIMIT, metavar="SECONDS")
    add("--memory-limit", type=positive, default=MEMORY_LIMIT, metavar="MIB")
    add("--max-attempts", type=positive, default=MAX_ATTEMPTS)
    add("--check", help="a command that must pass")
    add("--source-only", action="store_true", help="keep new tests and binary files out")
    add("--yes", action="store_true", help="do not ask before running commands")
    add("--trajectory", default="", help="append the run to this file")
    return parser.parse_args(argv)


def read_task(flags: argparse.Namespace) -> str:
    task: str = flags.task
    if task is None:
        with open(0 if flags.task_file == "-" else flags.task_file, encoding="utf-8-sig") as file:
            task = file.read(MAX_TASK + 1)
    if not task.strip() or len(task.encode()) > MAX_TASK:
        raise AgentError(f"The task is {'over 1 MiB' if task.strip() else 'empty'}.")
    return task.strip()


def recorder(path: str) -> OnEvent:
    """Print the run, and append it to a file as it goes."""
    show = Printer()
    open(path, "a").close()  # a bad path is reported before the run

    def on_event(kind: str, data: Any) -> None:
        # Pieces come again as whole messages, so only a thought's start is kept.
        if kind not in ("text", "call", show._streaming):
            with suppress(OSError), open(path, "a") as log:  # the disk may be full
                print(json.dumps({"event": kind, "time": time.time(), "data": data}), file=log)
        show(kind, data)

    return on_event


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
        client.on_event = recorder(flags.trajectory or os.devnull)
    except (AgentError, OSError, UnicodeError) as error:
        reason = "The task is not UTF-8." if isinstance(error, UnicodeError) else error
        print(f"error: {reason}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 1

    client.on_event("start", {"version": 1, "model": client.model, "options": client.options})
    started = time.monotonic()
    names = ("workspace", "time_limit", "memory_limit", "max_attempts", "check", "source_only")
    settings = {name: getattr(flags, name) for name in names}
    result = solve(task, client=client, ignore=[flags.trajectory], **settings)
    summary = {"status": result.status, "seconds": round(time.monotonic() - started, 1)}
    for name in ("turns", "cut_replies", "tokens_in", "tokens_cached", "tokens_out"):
        summary[name] = client.usage[name]
    summary |= {"answer": client.hide_key(result.answer), "changed": result.changed}
    client.on_event("end", summary)
    print(json.dumps(summary))
    return 0 if result.ok else 1


if __name__ == "__main__":
    sys.exit(main())
