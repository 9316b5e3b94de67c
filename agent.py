"""A coding agent in one file: it reads an issue, works in a repository and leaves a patch.

    issue --> THINK -- calls --> ACT --> OBSERVE --+      Loop      Agent, Tool
               ^ |                                 |      Tools     Shell, Editor
               | +-- answer --> REVIEW --> patch   |      Client    one valid reply a request
               |                  | objection      |      History   shrink
               +------------------+----------------+      Solve     prompts, clock, patch

    export OPENAI_BASE_URL=... OPENAI_API_KEY=... OPENAI_MODEL=...
    python agent.py --task-file TASK.md --workspace path/to/repository

It runs commands that a model wrote, with your permissions. It is no sandbox.
"""

from __future__ import annotations

import argparse
import email.utils
import inspect
import itertools
import json
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import typing
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal

import httpx

__all__ = ["Agent", "AgentError", "Client", "Result", "Shell", "Tool", "solve"]
__all__ += ["Printer", "confirm"]  # for programs that run on a terminal

TIME_LIMIT = 600  # seconds: the contest's limit, like the next two
MEMORY_LIMIT = 2048  # MiB
MAX_TOKENS = 4096  # for each reply, reasoning included
MAX_HISTORY = 3_900_000  # bytes: with the tool schemas, still under the contest's 4 MiB body
MAX_TASK = 2**20  # bytes: the task is never trimmed, so it must leave room for the work
MAX_FILE = 2**23  # bytes: a larger file is data, not source
MAX_OUTPUT = 16_000  # characters: a few hundred lines, which every later turn pays for again
MAX_CARRIED = 4_000  # characters of cut reasoning: enough to pick up the thread
MAX_ATTEMPTS = 3  # answers that may fail the checks
IDLE_WARNING = 3  # turns in a row with nothing new: one or two are an honest second look
IDLE_LIMIT = 12  # by now no warning will help

Json = dict[str, Any]


# ==== Loop: think, act, observe ===================================================================

EMPTY_NOTE = "Your reply was empty. Take the next step, or give your final answer."
IDLE_NOTE = "Your last turns brought nothing new. Try something different."
CUT_NOTE = """Your reply hit the output limit or ended in a broken call; the unfinished part was \
not run. Think less and take one small action now. Write long text in smaller pieces."""


class AgentError(Exception):
    """Something that ends the run, said in one line for the user."""


@dataclass
class Result:
    status: str  # success, failed; from `solve` also max_attempts, timeout, interrupted
    answer: str  # the model's last word, or why there is none
    ok: bool = False  # whether the caller got something to use
    changed: list[str] = field(default_factory=list)  # from `solve`: the files of the patch


@dataclass
class Agent:
    """A conversation in which a model calls tools until it has an answer."""

    client: Client
    tools: Sequence[Tool] = ()
    system: str = ""
    review: Callable[[str], str] = lambda answer: ""  # an objection sends the answer back
    footer: Callable[[], str] = lambda: ""  # ends every observation, such as the time left
    max_turns: int = sys.maxsize  # for each `run`
    messages: list[Json] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._size, self._size_limit = 0, MAX_HISTORY
        if self.system and not self.messages:
            self._add({"role": "system", "content": self.system})

    def run(self, task: str) -> Result:
        """Work until the model answers. Call it again to continue the conversation."""
        self._size = size_of(self.messages)
        self._question = self._add({"role": "user", "content": task})
        seen: set[int] = set()
        idle = 0
        for _ in range(self.max_turns):
            reply = self._think()
            outcomes = [(call.name, call.arguments, self._act(call)) for call in reply.calls]

            feedback = ""
            if reply.cut:
                feedback = cut_note(reply)
            elif not reply.calls:
                feedback = self.review(reply.text) if reply.text else EMPTY_NOTE
                if not feedback:
                    return Result("success", reply.text, ok=True)

            news = hash(repr(outcomes or reply.cut or feedback))  # all cut thoughts count as one
            idle = idle + 1 if news in seen else 0
            seen.add(news)
            if idle == IDLE_LIMIT:
                return Result("failed", f"{idle} turns in a row brought nothing new.")
            if idle >= IDLE_WARNING:
                feedback = f"{feedback}\n{IDLE_NOTE}".lstrip()
            if feedback:
                self._add({"role": "user", "content": feedback + self.footer()})
        return Result("failed", f"No answer in {self.max_turns} turns.")

    def _think(self) -> Reply:
        """Get the next reply, shrinking the history only when it has to."""
        while True:
            if self._size > self._size_limit:
                self.messages[:] = shrink(self.messages, self._size_limit, self._question)
                self._size = size_of(self.messages)
                self.client.on_event("notice", f"Shortened the history to {self._size:,} bytes.")
            try:
                reply = self.client.complete(self.messages, self.tools)
            except TooLarge as refusal:
                self._size = size_of(self.messages)  # the caller may have edited them
                spare = self._size - size_of(essentials(self.messages, self._question))
                if spare <= size_of([GAP]):
                    raise AgentError(f"Nothing more can be left out. {refusal}") from None
                self._size_limit = self._size - spare // 4
                continue
            if reply.calls or (reply.text and not reply.cut):
                self._add(reply.message)
            return reply

    def _act(self, call: Call) -> str:
        """Run one call and record what came of it. Whatever a tool raises is text for the model."""
        self.client.on_event("call", {"name": call.name, "arguments": call.arguments})
        tools = {tool.schema["name"]: tool for tool in self.tools}
        try:
            if call.name not in tools:
                raise ValueError(f"there is no tool {call.name!r}; the tools are {list(tools)}")
            output = tools[call.name].call(call.arguments)
        except Exception as error:
            output = f"{type(error).__name__}: {error}"
        self._add({"role": "tool", "tool_call_id": call.id, "content": output + self.footer()})
        return output

    def _add(self, message: Json) -> Json:
        message["content"] = self.client.hide_key(message["content"])
        self.messages.append(message)
        self._size += size_of([message])
        self.client.on_event("message", message)
        return message


def cut_note(reply: Reply) -> str:
    """Hand back the end of a cut thought as text, since a gateway may drop the reasoning field."""
    thought = f"{reply.reasoning}\n{reply.text}".strip()
    if reply.calls or not thought or is_looping(thought):
        return CUT_NOTE
    return f"{CUT_NOTE} You had got this far:\n...{thought[-MAX_CARRIED:]}"


def is_looping(text: str) -> bool:
    """Whether the text ends by repeating itself, word for word or nearly."""
    tail = text[-MAX_CARRIED:].encode(errors="replace")
    return text.count(text[-200:]) > 3 or len(zlib.compress(tail)) < len(tail) / 10


@dataclass
class Tool:
    """A function that the model may call, and the schema that the model sees."""

    function: Callable[..., object]
    schema: Json

    @classmethod
    def of(cls, function: Callable[..., object]) -> Tool:
        """Describe a function to the model by its name, docstring and type hints."""
        hints, given = typing.get_type_hints(function), inspect.signature(function).parameters
        parameters = {
            "type": "object",
            "properties": {name: schema_of(hints.get(name, Any)) for name in given},
            "required": [name for name, p in given.items() if p.default is p.empty],
        }
        name, description = function.__name__, " ".join((function.__doc__ or "").split())
        return cls(function, {"name": name, "description": description, "parameters": parameters})

    def call(self, arguments: Json) -> str:
        """Mend the slips that have only one reading, refuse the others, and run the function."""
        expected = self.schema["parameters"]["properties"]
        try:
            for wrapper in {"arguments", "input"} - set(expected):
                if list(arguments) == [wrapper]:
                    arguments = mend(arguments[wrapper], {"type": "object"})
            mended = {
                name: mend(value, expected.get(name, {}))
                for name, value in arguments.items()
                if value is not None and (name in expected or name != "description")
            }
            inspect.signature(self.function).bind(**mended)
        except (TypeError, ValueError) as error:
            raise ValueError(f"bad arguments ({error}); expected {json.dumps(expected)}") from None
        return clip(str(self.function(**mended)))


# ==== Tools: their arguments, a shell and an editor; text in, text out ============================

JSON_TYPES: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}
JSON_TYPES |= {list: "array", dict: "object"}


def schema_of(hint: Any) -> Json:
    kind, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, UnionType):
        options = [schema_of(member) for member in members if member is not NoneType]
        return options[0] if len(options) == 1 else {"anyOf": options}
    if kind is Literal:
        return schema_of(type(members[0])) | {"enum": list(members)}
    if kind is list:
        return {"type": "array", "items": schema_of(members[0]) if members else {}}
    if kind is dict and members:
        return {"type": "object", "additionalProperties": schema_of(members[1])}
    if kind is not Any and kind not in JSON_TYPES:
        raise TypeError(f"a tool's argument must be made of JSON types, not {hint}")
    return {} if kind is Any else {"type": JSON_TYPES[kind]}


def mend(value: Any, schema: Json) -> Any:
    """The value in the type that the schema wants: "[1, 9]" for a list, 5.0 for an integer."""
    wanted = schema.get("type")
    if isinstance(value, str) and wanted not in ("string", None):
        with suppress(ValueError):
            value = json.loads(value)
    if type(value) in (int, float):
        if wanted == "string":
            value = str(value)
        elif wanted == "number":
            value = float(value)
        elif wanted == "integer" and value % 1 == 0:
            value = int(value)
    has_wanted_type = wanted in (None, JSON_TYPES.get(type(value)))
    if not has_wanted_type or value not in schema.get("enum", [value]):
        raise ValueError(f"{value!r:.80} does not fit {json.dumps(schema)}")
    return [mend(item, schema.get("items", {})) for item in value] if wanted == "array" else value


def clip(text: str, limit: int = MAX_OUTPUT) -> str:
    """The head and the tail of a long text: a command's verdict is usually at its end."""
    if len(text) <= limit + 200:  # slack, so that a clipped text is not clipped again
        return text
    head, tail = text[: limit // 2], text[len(text) - limit // 2 :]
    return f"{head}\n[... {len(text) - limit:,} characters left out ...]\n{tail}"


# Runs before every command. The git function guards against habit; `command git` gets past it.
PRELUDE = r"""
ulimit -d "$AGENT_MEMORY_KIB" 2>/dev/null
{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null
git_reads_the_past() {
  local reading='diff|status|log|show|blame|grep|ls-files|ls-tree|cat-file|rev-parse|rev-list'
  reading+='|describe|shortlog|merge-base|check-ignore|archive|help|version|init (.* )?/[^ ]+'
  reading+='|branch --show-current|config (--get|--list|-l)|stash list'
  local all_refs='(log|show|shortlog|rev-list).* (--(all|branches|tags|remotes|glob|reflog)|-g)'
  [[ "$* " =~ ^($reading)\  && ! "$* " =~ ^$all_refs[\ =] ]] || return 1
  for word in "${@:2}"; do  # no word may name a commit that HEAD does not descend from
    [[ $word == -* || ! $(command git rev-list -1 "${word%%:*}" ^HEAD 2>/dev/null) ]] || return 1
  done
}
git() (
  set +eu; options=() guarded=
  while [[ $1 == -* ]]; do
    case $1 in -C | -c | --git-dir | --work-tree) options+=("$1"); shift ;; esac
    options+=("$1"); shift
  done
  own=$(command git -C "$AGENT_WORKSPACE" rev-parse --absolute-git-dir 2>/dev/null)
  here=$(command git "${options[@]}" rev-parse --absolute-git-dir 2>/dev/null)
  [[ $1 && $own && ($here == "$own"* || $here == "$AGENT_WORKSPACE"/*) ]] && guarded=1
  if [[ $guarded ]] && ! git_reads_the_past "$@"; then
    echo "git $1 refused: git is read-only here and sees only HEAD's past. Make and undo edits" \
      'with the editor. For the old code: git show HEAD:./PATH, or unpack git archive HEAD' \
      'in $TMPDIR.' >&2
    exit 1
  fi
  exec git "${options[@]}" "$@"
)
agent_command=$2; set --
"""


class Shell:
    """Runs each command in a fresh bash, in a session of its own. Close it when you are done."""

    def __init__(self, workspace: str | Path = ".", memory_limit: int = MEMORY_LIMIT) -> None:
        self.workspace = Path(workspace).resolve()
        self.scratch = Path(tempfile.mkdtemp(prefix="agent-")).resolve()
        self.env = project_environment(self.workspace) | {
            "TMPDIR": str(self.scratch),
            "AGENT_WORKSPACE": str(self.workspace),
            "AGENT_MEMORY_KIB": str(memory_limit * 1024 * 3 // 4),
        }
        self._shells: list[subprocess.Popen[bytes]] = []

    def run(self, command: str, timeout: float = TIME_LIMIT / 10) -> tuple[str, int]:
        """The clipped output, with a last line on any failure, and the exit status."""
        process = subprocess.Popen(
            ["bash", "-c", 'eval "$1"; eval "$agent_command"', "bash", PRELUDE, command],
            cwd=self.workspace,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._shells.append(process)
        output = capture(process, deadline=time.monotonic() + timeout).rstrip()
        if process.poll() is None:
            kill_sessions([process])
            output += f"\n[killed: timed out after {timeout:.3g} s]"
        elif process.returncode:
            output += f"\n[exit status {process.returncode}]"
        return output.lstrip("\n"), process.returncode

    def close(self) -> None:
        """Kill whatever the commands left running, and remove the scratch folder."""
        kill_sessions(self._shells)
        self._shells.clear()
        shutil.rmtree(self.scratch, ignore_errors=True)


def capture(process: subprocess.Popen[bytes], deadline: float) -> str:
    """Read until the shell ends, even if a child keeps its pipe, holding only a head and a tail."""
    assert process.stdout
    kept, total, half, ended = bytearray(), 0, MAX_OUTPUT // 2, False
    while not ended and time.monotonic() < deadline:
        ended = process.poll() is not None  # asked first, so the last read misses nothing
        if select.select([process.stdout], [], [], 0 if ended else 0.02)[0]:
            chunk = os.read(process.stdout.fileno(), 2**16)
            if not chunk:
                process.stdout.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
                break
            total += len(chunk)
            kept += chunk
            del kept[half:-half]
    if total > len(kept):
        kept[half:half] = f"\n[... {total - len(kept):,} bytes left out ...]\n".encode()
    return kept.decode(errors="replace")


def kill_sessions(shells: Sequence[subprocess.Popen[bytes]]) -> None:
    """Kill by session, not by process group: `timeout` and job control leave the group."""
    living = process_sessions()
    # If the id of a shell that has ended is alive again, it is a stranger's now.
    ours = {shell.pid for shell in shells if shell.returncode is None or shell.pid not in living}
    killed: set[int] = set()
    while targets := {pid for pid, session in living.items() if session in ours} - killed:
        # Shells first, or one could outlive its child and go on to its next command.
        for pid in sorted(targets, key=lambda pid: (pid not in ours, pid)):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= targets
        living = process_sessions()  # some may have forked meanwhile
    for shell in shells:
        shell.__exit__(None, None, None)  # closes the pipe and collects the exit status


def process_sessions() -> dict[int, int]:
    on_linux = os.path.isdir("/proc/self")  # slim images have no `ps`; macOS has no /proc
    names = os.listdir("/proc") if on_linux else subprocess.getoutput("ps -Ao pid=").split()
    sessions = {}
    for name in names:
        with suppress(OSError, ValueError):
            sessions[int(name)] = os.getsid(int(name))
    return sessions


def project_environment(workspace: Path) -> dict[str, str]:
    """Our variables without the agent's own, with the project's Python active."""
    private = ("OPENAI_API_KEY", "PYTHONPATH", "PYTHONHOME")
    env = {name: value for name, value in os.environ.items() if name not in private}
    locale = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"
    env |= {"LANG": locale, "LC_ALL": locale, "PAGER": "cat", "GIT_PAGER": "cat", "TERM": "dumb"}
    env |= {"PYTHONUNBUFFERED": "1"}  # or a time-out loses what was printed
    env |= {"OPENBLAS_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}  # each thread reserves memory
    env |= {"GIT_OPTIONAL_LOCKS": "0"}  # or `git status` writes to .git
    # In a container the workspace often belongs to another user, and git would refuse to read it.
    env |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory"}
    env |= {"GIT_CONFIG_VALUE_0": str(workspace)}

    condas = filter(None, [env.get("CONDA_EXE"), shutil.which("conda")])
    roots = [Path(conda).resolve().parent.parent for conda in condas]
    names = ("miniconda3", "conda", "anaconda3", "miniforge3", ".conda")
    roots += [Path(os.path.expanduser(base), name) for base in ("/opt", "~") for name in names]
    prefixes = [("CONDA_PREFIX", root / "envs/testbed") for root in roots]
    for variable, prefix in [*prefixes, ("VIRTUAL_ENV", workspace / ".venv")]:
        if os.path.isdir(prefix / "bin"):
            path = f"{prefix}/bin:{env.get('PATH', os.defpath)}"
            return env | {variable: str(prefix), "PATH": path}
    return env


@dataclass
class Editor:
    workspace: Path
    scratch: Path

    def str_replace_editor(
        self,
        command: Literal["view", "create", "str_replace", "insert"],
        path: str,
        file_text: str | None = None,
        old_str: str = "",
        new_str: str = "",
        insert_line: int | None = None,
        view_range: list[int] | None = None,
    ) -> str:
        """View, create or edit a file. old_str must match exactly once. insert puts new_str
        after insert_line. view_range is [first, last]."""
        file = (self.workspace / path.replace("$TMPDIR", str(self.scratch))).resolve()
        if command == "view" and file.is_dir():
            return "\n".join(sorted(entry.name + "/" * entry.is_dir() for entry in file.iterdir()))
        is_new = command == "create" and not file.exists()
        text, encoding = ("", "utf-8") if is_new else read_text(file)
        if command == "view":
            return numbered(text, view_range or [1, -1])

        if command == "str_replace" and not file_text:
            start, end = only_match(text, old_str)
        elif command == "insert" and insert_line is not None and new_str:
            start, new_str = insertion(text, insert_line, new_str)
            end = start
        elif command == "create" and file_text is not None:
            start, end, new_str = 0, len(text), file_text
        else:
            raise ValueError("only create takes file_text; insert needs insert_line and new_str")
        if ending := re.search(r"\r?\n", text[start:]) or re.search(r"\r?\n", text):
            new_str = re.sub(r"\r?\n", ending[0], new_str)
        edited = text[:start] + new_str + text[end:]
        self.write(file, edited.encode(encoding))
        if command == "create":
            return f"Created {path}." if is_new else f"Overwrote the existing {path}."
        first = text.count("\n", 0, start) + 1
        last = first + new_str.count("\n")
        return f"Edited {path}:\n{numbered(edited, [max(first - 3, 1), last + 3])}"

    def write(self, file: Path, data: bytes) -> None:
        """Write beside the file and then swap, so that a failure loses nothing."""
        allowed = file.is_relative_to(self.workspace) or file.is_relative_to(self.scratch)
        if not allowed or ".git" in map(str.lower, file.parts):
            raise PermissionError(f"write in {self.workspace} or {self.scratch}, and not in .git")
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".agent-{os.getpid()}.tmp")
        try:
            draft.write_bytes(data)
            if file.exists():
                shutil.copymode(file, draft)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def read_text(file: Path) -> tuple[str, str]:
    """A file's text, and an encoding that turns it back into the very same bytes."""
    if file.stat().st_size > MAX_FILE or not file.is_file():
        raise ValueError(f"{file} is too large or no regular file; use bash")
    data = file.read_bytes()
    encoding = "utf-8-sig" if data.startswith(b"\xef\xbb\xbf") else "utf-8"
    try:
        return data.decode(encoding), encoding
    except UnicodeDecodeError:
        return data.decode("latin-1"), "latin-1"


def lines_of(text: str) -> list[str]:
    return re.findall(r".*\n|.+", text)  # splitlines would also break at a form feed


def numbered(text: str, view_range: list[int]) -> str:
    lines, first, last = lines_of(text) or ["(empty file)"], view_range[0], view_range[-1]
    if len(view_range) != 2 or not 1 <= first <= len(lines) or (last < first and last != -1):
        raise ValueError(f"view_range must be [first, last] within 1 to {len(lines)}")
    shown = enumerate(lines[first - 1 : None if last == -1 else last], first)
    return "\n".join(f"{number}\t" + line.rstrip("\r\n") for number, line in shown)


def only_match(text: str, old: str) -> tuple[int, int]:
    """Where `old` stands in the text, whichever line endings either of them has."""
    if not old:
        raise ValueError("str_replace needs a non-empty old_str")
    pattern = r"(?:\r\n|(?<!\r)\n)".join(map(re.escape, re.split(r"\r?\n", old)))
    matches = re.finditer(f"(?=({pattern}))", text)  # a look-ahead finds overlapping ones too
    spans = [match.span(1) for match in itertools.islice(matches, 20)]
    if not spans:
        raise ValueError("old_str was not found; it must match exactly, whitespace included")
    if len(spans) > 1:
        lines = [text.count("\n", 0, start) + 1 for start, _ in spans]
        raise ValueError(f"old_str matches at lines {lines}; add context to make it unique")
    return spans[0]


def insertion(text: str, after_line: int, new: str) -> tuple[int, str]:
    """The offset after that line, and `new` with the line break it needs to stand alone."""
    lines = lines_of(text)
    if not 0 <= after_line <= len(lines):
        raise ValueError(f"insert_line must be within 0 to {len(lines)}")
    before = "".join(lines[:after_line])
    if before and not before.endswith("\n"):
        return len(before), "\n" + new
    return len(before), new.removesuffix("\n") + "\n"


# ==== Client: messages in, one valid reply out ====================================================

DEFAULT_OPTIONS: Json = {
    "temperature": 0.2,
    "max_tokens": MAX_TOKENS,
    "reasoning_effort": "high",
    "stream_options": {"include_usage": True},
}
OVERFLOW = (
    r"(prompt|input|message|request|body|payload|entity)s? (is )?too (long|large)"
    r"|context[ _](length|size|window|limit)"
)
FIXES = {  # what a refusal of the very first request says, and what the user can do about it
    r"^HTTP 40[13]": "Check OPENAI_API_KEY.",
    r"support tools": "Set OPENAI_MODEL to a model that can call tools.",
    r"^HTTP 4.*model": "Check OPENAI_MODEL; with Ollama, run `ollama pull {model}`.",
    r"": "Check OPENAI_BASE_URL ({url}), which usually ends in /v1.",
}


class TooLarge(AgentError):
    """The server wants a shorter history."""


@dataclass
class Failure(Exception):
    """One request that brought no reply."""

    text: str
    status: int = 0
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
    message: Json  # the reply as it goes into the history


class Client:
    """A streaming Chat Completions client. Its waits are shares of `patience`, in seconds."""

    def __init__(
        self,
        base_url: str,
        model: str,
        api_key: str = "",
        *,
        patience: float = TIME_LIMIT,
        on_event: Callable[[str, Any], None] = lambda kind, data: None,
    ) -> None:
        self.model, self.on_event = model, on_event
        self.usage = Counter[str]()
        self._key = api_key.strip()
        self.http = connect(base_url.strip(), self._key)
        self._patience, self._stall = patience, patience / 8
        self._proven = False  # whether a good reply has come yet
        self._renamed: dict[str, str] = {}  # refused options: their new name, or "" to drop them
        self._reasoning_field = ""

    @classmethod
    def from_env(cls, base_url: str = "", model: str = "", **options: Any) -> Client:
        """A client for OPENAI_BASE_URL, OPENAI_MODEL and OPENAI_API_KEY."""
        given = {"OPENAI_BASE_URL": base_url, "OPENAI_MODEL": model}
        settings = {name: (value or os.getenv(name, "")).strip() for name, value in given.items()}
        if missing := [name for name, value in settings.items() if not value]:
            raise AgentError(f"Set {' and '.join(missing)}.")
        base_url, model = settings.values()
        return cls(base_url, model, os.getenv("OPENAI_API_KEY", ""), **options)

    def complete(self, messages: list[Json], tools: Sequence[Tool] = (), **options: Any) -> Reply:
        """Ask until a whole reply arrives. `options` go into the request as they are."""
        request: Json = {"model": self.model, "messages": messages, "stream": True}
        if tools:
            request["tools"] = [{"type": "function", "function": tool.schema} for tool in tools]
        started, failures = time.monotonic(), 0
        while True:
            usable = {self._renamed.get(k, k): v for k, v in (DEFAULT_OPTIONS | options).items()}
            usable.pop("", None)
            try:
                draft = self._stream(request | usable)
                break
            except Failure as failure:
                failures += 1
                if not self._adapt(failure, usable, is_repeat=failures > 1):
                    self._wait_or_give_up(failure, failures, time.monotonic() - started)

        reply = draft.to_reply(usable.get("max_tokens"))
        self._proven, self._reasoning_field = True, draft.reasoning_field
        self.usage.update(draft.usage, turns=1, cut_replies=int(reply.cut))
        if not (reply.text or reply.reasoning or reply.calls or reply.cut):
            time.sleep(self._patience / 200)  # more likely the gateway's fault than the model's
        return reply

    def _stream(self, request: Json) -> Draft:
        draft, body = Draft(self.on_event, self._reasoning_field), encode(request)
        problem = "The stream ended before the reply did"
        timeout = httpx.Timeout(self._stall, connect=5)
        try:
            exchange = self.http.stream("POST", "chat/completions", content=body, timeout=timeout)
            with exchange as response:
                if not response.is_success:
                    response.read()
                    raise Failure(response.text, response.status_code, retry_after(response))
                draft.read(response.iter_bytes(), self._stall)
        except (httpx.ReadTimeout, TimeoutError):
            problem = f"No progress for {self._stall:.0f} s"
            self._stall *= 2  # the gateway may just be slow
        except (httpx.HTTPError, ValueError, TypeError, LookupError, AttributeError) as error:
            problem = f"{type(error).__name__}: {error}"  # the last four: JSON of another shape
        if not draft.finish:
            raise Failure(problem)
        return draft

    def _adapt(self, failure: Failure, options: Json, is_repeat: bool) -> bool:
        """Learn from a failure that blames the request. A doubtful one must come twice."""
        words, status = self._words(failure), failure.status
        is_overflow = status != 429 and re.search(OVERFLOW, failure.text, re.I)
        if status == 413 or (is_overflow and (status < 500 or is_repeat)):
            raise TooLarge(f"The request is too large ({words}).")
        words = words.replace("support thinking", "support reasoning_effort")
        blamed = next((name for name in options if name in words), "")
        is_credible = status in (400, 422) and (is_repeat or not self._proven)
        if not (blamed and is_credible) or blamed in self._renamed:
            return False
        has_new_name = blamed == "max_tokens" and "max_completion_tokens" in words
        self._renamed[blamed] = "max_completion_tokens" if has_new_name else ""
        self.on_event("notice", f"The server refuses {blamed}; going on without it.")
        return True

    def _wait_or_give_up(self, failure: Failure, failures: int, waited: float) -> None:
        """The one retry rule: before the first good reply a refusal is a set-up mistake."""
        words, status, patience = self._words(failure), failure.status, self._patience
        is_refusal = 300 <= status < 500 and status not in (408, 429)
        is_web_page = status == 200 and failures > 1
        if not self._proven and (is_refusal or is_web_page):
            fix = next(fix for sign, fix in FIXES.items() if re.search(sign, words, re.I))
            raise AgentError(f"{words}. {fix.format(model=self.model, url=self.http.base_url)}")
        if not self._proven and words.startswith(("Connect", "Proxy")):
            words = f"Cannot reach {self.http.base_url} ({words}). For Ollama, run `ollama serve`"
            patience /= 10
        if waited >= patience:
            raise AgentError(f"{words}. Gave up after {waited:.0f} s.")
        backoff = 2 ** min(failures, 5) / 8
        wait = min(max(backoff, failure.retry_after), max(patience / 20, 5), patience - waited)
        self.on_event("notice", f"{words}. Retrying in {wait:.3g} s.")
        time.sleep(wait)

    def _words(self, failure: Failure) -> str:
        """What the server said, on one line and without its JSON wrapping."""
        words = failure.text
        with suppress(ValueError, LookupError, TypeError):
            words = error = json.loads(words)["error"]
            words = error["message"]
        words = " ".join(self.hide_key(str(words)).split())[:500].rstrip(".")
        return f"HTTP {failure.status}: {words}" if failure.status else words

    def hide_key(self, text: str) -> str:
        is_secret = len(self._key) >= 8 and not self._key.isalpha()  # "ollama" is just a word
        return text.replace(self._key, "[API key]") if is_secret else text


def connect(base_url: str, key: str) -> httpx.Client:
    try:
        url = httpx.URL(base_url)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise AgentError(f"OPENAI_BASE_URL must be an http:// or https:// URL, not {base_url!r}.")
    is_local = re.fullmatch(r"localhost|127\.[\d.]+|0\.0\.0\.0|::1", url.host)
    if not (key or is_local):
        raise AgentError("Set OPENAI_API_KEY (to any word, if the server needs no key).")
    if not (key.isascii() and key.isprintable()):
        raise AgentError("OPENAI_API_KEY holds a character that no key has; paste it again.")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key or 'none'}"}
    limits = httpx.Limits(keepalive_expiry=120)  # the default would not outlast a test run
    try:
        return httpx.Client(base_url=url, headers=headers, limits=limits, trust_env=not is_local)
    except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
        raise AgentError(f"Check the proxy (*_PROXY) and SSL_CERT_* variables: {error}") from None


def encode(value: object) -> bytes:
    """Compact JSON. A lone surrogate, which servers refuse, becomes a question mark."""
    text = json.dumps(value, ensure_ascii=False, check_circular=False, separators=(",", ":"))
    return text.encode(errors="replace")


def retry_after(response: httpx.Response) -> float:
    value = response.headers.get("Retry-After", "0")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    return 0


def events_in(chunks: Iterable[bytes]) -> Iterator[Json]:
    """The server-sent events in a response, or its one object if it was not streamed."""
    pending = unstreamed = b""
    for chunk in itertools.chain(chunks, [b"\n"]):
        *lines, pending = (pending + chunk).split(b"\n")  # iter_lines would split at U+2028 too
        for line in lines:
            name, _, value = line.decode(errors="replace").strip().partition(":")
            if name == "data" and value.strip() not in ("", "[DONE]"):
                yield json.loads(value)
            elif name == "error":
                yield {"error": value}
            elif name not in ("", "data", "event", "id", "retry"):
                unstreamed += line
        yield {}  # even a keep-alive lets the reader look at its watch
    if unstreamed:
        if unstreamed.lstrip().startswith(b"<"):
            raise Failure("a web page, not a reply", status=200)
        yield json.loads(unstreamed)


def token_counts(usage: Json) -> dict[str, int]:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return {
        "tokens_in": int(usage.get("prompt_tokens") or 0),
        "tokens_cached": int(cached or usage.get("prompt_cache_hit_tokens") or 0),
        "tokens_out": int(usage.get("completion_tokens") or 0),
    }


@dataclass
class Draft:
    """A reply while it streams in."""

    on_event: Callable[[str, Any], None]
    reasoning_field: str = ""
    reasoning: str = ""
    text: str = ""
    finish: str = ""
    calls: list[Json] = field(default_factory=list)
    usage: Json = field(default_factory=dict)

    def read(self, chunks: Iterable[bytes], stall: float) -> None:
        last_progress = time.monotonic()
        for event in events_in(chunks):
            if event.get("error"):
                raise Failure(json.dumps(event))
            if event.get("usage"):
                self.usage = token_counts(event["usage"])
            if event.get("choices") and self.add(event["choices"][0]):
                last_progress = time.monotonic()
            elif time.monotonic() - last_progress > stall:
                raise TimeoutError

    def add(self, choice: Json) -> bool:
        """Take in one piece, and say whether it held anything."""
        delta = choice.get("delta") or choice.get("message") or {}
        for name in ("reasoning", "reasoning_content"):
            if delta.get(name) or (name in delta and not self.reasoning_field):
                self.reasoning_field = name
        if thought := delta.get(self.reasoning_field):
            self.reasoning += thought
            self.on_event("thinking", thought)
        if text := delta.get("content"):
            self.text += text
            self.on_event("text", text)
        for fragment in delta.get("tool_calls") or []:
            self.add_fragment(fragment)
        finish = choice.get("finish_reason") or ("stop" if choice.get("message") else "")
        if finish in ("insufficient_system_resource", "aborted", "abort", "error"):
            raise Failure(f"The server broke off the reply: {finish}")
        self.finish = finish or self.finish
        return bool(thought or text or finish or delta.get("tool_calls"))

    def add_fragment(self, fragment: Json) -> None:
        """Calls come in pieces by index, or whole, and then sometimes all under one index."""
        function, index = fragment.get("function") or {}, fragment.get("index") or 0
        name, piece = function.get("name") or "", function.get("arguments") or ""
        piece = piece if isinstance(piece, str) else json.dumps(piece)
        call = next((call for call in reversed(self.calls) if call["index"] == index), None)
        if call and name and call["name"]:
            has_other_id = fragment.get("id") not in (None, "", call["id"])
            if has_other_id or (piece and parse_arguments(call["arguments"]) is not None):
                call = None
        if not call:
            call = {"index": index, "id": fragment.get("id"), "name": "", "arguments": ""}
            self.calls.append(call)
        call["name"] = call["name"] or name
        call["arguments"] += piece

    def to_reply(self, max_tokens: int | None) -> Reply:
        """The one gate into the history: whatever passes is valid to send back."""
        thought, _, text = self.text.rpartition("</think>")
        text, _, unclosed = text.partition("<think>")
        prose = re.split(f"</?{DSML}", text)[0]
        reasoning = re.sub("</?think>", "", self.reasoning + thought + unclosed)

        cut, calls = self.finish == "length", list[Call]()
        for draft in self.calls or written_calls(text):
            arguments = parse_arguments(draft["arguments"] or ("" if cut else "{}"))
            if arguments is None:
                cut = True
                continue
            is_usable = draft.get("id") and all(draft["id"] != call.id for call in calls)
            call_id = draft["id"] if is_usable else f"call_{os.urandom(6).hex()}"
            calls.append(Call(call_id, draft["name"] or "unnamed", arguments))
        if not self.calls and prose != text:  # written calls: the last one must have been closed
            cut |= not calls or text.count("invoke name=") > len(calls)
        if calls and max_tokens and self.usage.get("tokens_out") == max_tokens:
            cut = True  # Ollama drops a second call that hits the cap; only the count tells

        message: Json = {"role": "assistant", "content": prose}
        if self.reasoning_field:
            message[self.reasoning_field] = "" if is_looping(reasoning) else reasoning
        for call in calls:
            function = {"name": call.name, "arguments": encode(call.arguments).decode()}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return Reply(prose.strip(), reasoning, calls, cut, message)


def parse_arguments(text: str) -> Json | None:
    """A call's arguments, or None if its JSON is broken."""
    try:
        value = json.loads(text, strict=False)  # models put raw newlines in strings
    except ValueError:
        return None
    if isinstance(value, str):  # encoded twice
        value = parse_arguments(value)
    return value if isinstance(value, dict) else {}


DSML = "｜+DSML｜+ ?"  # DeepSeek's own call syntax, which a gateway sometimes passes on as text


def written_calls(text: str) -> Iterator[Json]:
    parameter = f'<{DSML}parameter name="(.*?)"(?: string="(.*?)")?>(.*?)</{DSML}parameter>'
    for tool, body in re.findall(f'<{DSML}invoke name="(.*?)">(.*?)</{DSML}invoke>', text, re.S):
        arguments = {}
        for name, is_string, value in re.findall(parameter, body, re.S):
            arguments[name] = value
            if is_string == "false":
                with suppress(ValueError):
                    arguments[name] = json.loads(value)
        yield {"name": tool, "arguments": json.dumps(arguments)}


# ==== History: shrink a list of messages and keep it valid ========================================

GAP = {"role": "user", "content": "[Older parts of this conversation were removed to save space.]"}


def size_of(messages: Iterable[Json]) -> int:
    return sum(len(encode(message)) + 1 for message in messages)


def essentials(messages: Sequence[Json], question: Json) -> list[Json]:
    """What always stays: the system prompt, the task, and the question being answered."""
    task = next(message for message in messages if message["role"] == "user")
    return [m for m in messages if m["role"] == "system" or m is task or m is question]


def shrink(messages: Sequence[Json], limit: int, question: Json) -> list[Json]:
    """Get well under `limit` bytes in one step, since every rewrite forfeits the server's cache."""
    kept = essentials(messages, question)
    turns: list[list[Json]] = []  # a turn is a message and its tool results: they go together
    for message in messages:
        if message["role"] == "tool":
            turns[-1].append(message)
        elif message != GAP:
            turns.append([message])
    spare = [turn for turn in turns if not any(turn[0] is message for message in kept)]
    replies = [index for index, turn in enumerate(spare) if turn[0]["role"] == "assistant"]
    old, newest = spare[: max(replies, default=0)], spare[max(replies, default=0) :]

    # The passes, in order: which turns, the size to get under, and the room that `thin` leaves.
    passes = [(old, (size_of(kept) + limit) // 2, room) for room in (0, None)]
    passes += [(newest, limit, room) for room in (8000, 4000, 1000, 0, None)]
    size = size_of([GAP, *itertools.chain(*turns)])
    for group, target, room in passes:
        for turn in group:
            if size > target:
                smaller = [] if room is None else [thin(message, room) for message in turn]
                size -= size_of(turn) - size_of(smaller)
                turn[:] = smaller

    result = list(itertools.chain(*turns))
    result.insert([message["role"] for message in result].index("user") + 1, GAP)
    return result


def thin(message: Json, room: int) -> Json:
    """The message without its reasoning, and with `room` characters of its output."""
    if message["role"] == "assistant":
        return message | {name: "" for name in message if name.startswith("reasoning")}
    return message | {"content": clip(message["content"], room)}


# ==== Solve: the prompts, the clock and the patch =================================================

SYSTEM_PROMPT = "You are a software engineer who resolves issues in a repository."
TASK_PROMPT = """\
<issue>
{issue}
</issue>

Resolve this issue in the workspace, {workspace}. Find the root cause and make a general fix in \
the source. Confirm it with one quick reproduction and the nearby existing tests, then stop and \
say so in one line. An existing test may encode the bug: the issue wins. Break no other test; \
some may fail already. Do not look for upstream fixes.

- Scratch files go in {scratch} ($TMPDIR).
- git is read-only: no stash, checkout or commit.
- You have {seconds:.0f} s, and {tokens} tokens a reply, thinking included. Think briefly, and \
make several calls a reply when you can.
{facts}"""
REVIEW_PROMPT = """\
Read your patch once against the issue. Does it handle each example there? Does the fault survive \
on another path or in sibling code? Is anything in the patch a leftover? Run only what you are \
unsure of, fix what you find, and end with a short summary.

Changed: {files}
{diff}"""
NO_PATCH_NOTE = "No source file has changed yet. Make the fix with the tools, then finish."
NEW_FILES_SUFFICE = "NEW FILES ONLY"
ONLY_NEW_NOTE = f"""You have only added files. Move scripts to $TMPDIR and fix the existing \
source. If new files really are the whole fix, answer {NEW_FILES_SUFFICE}."""
OWN_TEST_RUNNERS = {  # a file that marks a runner, and how to call it; the first match wins
    "tests/test_sqlite.py": "python tests/runtests.py --settings=test_sqlite --parallel 1 LABEL",
    "tests/runtests.py": "python tests/runtests.py",
    "bin/test": "bin/test PATH",
    "sympy/*/runtests.py": "python -c \"import sympy; sympy.test('PATH', colors=False)\"",
}
PYTEST = "python -m pytest -q --tb=short --disable-warnings --continue-on-collection-errors PATH"
UNITTEST = "python -m unittest -q MODULE"
HAS_PYTEST = "import importlib.util as u; assert u.find_spec('pytest')"
COMPILE_ALL = """import sys
sys.tracebacklimit = 0
for name in sys.argv[1:]: compile(open(name, "rb").read(), name, "exec")"""


class Stop(BaseException):
    """Ends `solve` from anywhere. No tool's `except Exception` swallows it."""

    def __init__(self, status: str, reason: str) -> None:
        self.result = Result(status, reason)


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
    ignore: Iterable[str | Path] = (),
) -> Result:
    """Resolve an issue. `ignore` names files, such as a log, that are no part of the patch.
    Call it in the main thread, since its clock is a signal."""
    client = client or Client.from_env(patience=time_limit)
    clock, shell = Clock(time_limit), Shell(workspace, memory_limit)
    patch = Patch(shell, source_only, {Path(file).resolve() for file in ignore})
    job, error = Job(shell, patch, clock, check, max_attempts), None
    with closing(clock), closing(shell):
        try:
            result = clock.run(lambda: job.run(task, client))
        except Stop as stop:
            result = stop.result
        except Exception as raised:
            error, result = raised, Result("failed", str(raised))
        shell.close()  # first, so that no command writes behind the clean-up
        result.changed, removed = patch.tidy()
    if removed:
        client.on_event("notice", f"Removed from the patch: {', '.join(removed)}")
    has_outcome = bool(result.changed) if patch.in_git else result.ok
    result.ok = has_outcome and not isinstance(error, AgentError) and not job.check_failed
    return result


class Clock:
    """Turns the deadline, SIGTERM and Ctrl-C into `Stop`, wherever the program is waiting."""

    def __init__(self, limit: float) -> None:
        self.limit, self.started, self.armed = limit, time.monotonic(), True
        self.previous_handlers: dict[int, Any] = {}

    def run(self, work: Callable[[], Result]) -> Result:
        try:
            for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGINT):
                self.previous_handlers[number] = signal.signal(number, self.ring)
            # It rings again and again, since Python ignores an exception inside a finaliser.
            signal.setitimer(signal.ITIMER_REAL, max(self.seconds_left(), 0.001), 0.1)
            return work()
        finally:
            self.armed = False  # until `close`, signals are ignored and the clean-up is safe

    def ring(self, number: int, frame: object) -> None:
        if self.armed and number == signal.SIGALRM:
            raise Stop("timeout", "The time is up.")
        if self.armed:
            raise Stop("interrupted", f"Stopped by {signal.Signals(number).name}.")

    def share_used(self) -> float:
        return (time.monotonic() - self.started) / self.limit

    def seconds_left(self) -> float:
        return self.limit * (0.95 - self.share_used())  # the rest is for cleaning up and leaving

    def longest_command(self) -> float:
        return max(self.seconds_left() / 2, 1)  # a hung command must not end the run

    def close(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)


class Patch:
    """What this run has changed in a git workspace, leaving out what it found changed."""

    def __init__(self, shell: Shell, source_only: bool, ignored: set[Path]) -> None:
        self.workspace, self.env, self.started = shell.workspace, shell.env, time.time()
        self.source_only, self.ignored = source_only, ignored
        # A folder that the enclosing repository ignores lists nothing, and so counts as outside.
        has_own_git = (self.workspace / ".git").exists() and self.git("rev-parse", "--git-dir")
        self.in_git = bool(has_own_git or self.git("ls-files", "-co", "--exclude-standard"))
        self.before = self.snapshot("--modified", "--others")

    def git(self, *arguments: str) -> str:
        command = ["git", "--literal-pathspecs", *arguments]
        with suppress(FileNotFoundError):
            done = subprocess.run(command, cwd=self.workspace, env=self.env, capture_output=True)
            return os.fsdecode(done.stdout)
        return ""

    def snapshot(self, *which: str) -> dict[str, object]:
        names = self.git("ls-files", "-z", "--exclude-standard", *which).split("\0")
        files = {name: self.workspace / name for name in names if name}
        return {name: fingerprint(file) for name, file in files.items() if file not in self.ignored}

    def survey(self) -> tuple[list[str], list[str], list[str]]:
        """The files that this run edited or deleted, those it added, and its litter."""
        untracked = self.snapshot("--others")
        now = self.snapshot("--modified") | untracked
        added = untracked.keys() - self.before.keys()
        edited = {name for name in now | self.before if now.get(name) != self.before.get(name)}
        litter = {name for name in added if self.source_only and self.is_litter(name, now[name])}
        caches = {name for name in edited if "__pycache__/" in name}  # made by merely running
        return sorted(edited - added - caches), sorted(added - litter - caches), sorted(litter)

    def is_litter(self, name: str, content: object) -> bool:
        """A binary file can spoil the whole patch, and a new test can block the graders' own."""
        file = self.workspace / name
        if not (file.is_file() and os.access(file, os.R_OK)):
            return False
        if content in self.before.values() or file.lstat().st_ctime < self.started:
            return False  # the user's own file, only renamed or no longer ignored
        with file.open("rb") as stream:
            is_binary = b"\0" in stream.read(8000)  # git's own rule
        return is_binary or bool(re.search(r"(^|/)(test|tests|testing)/", name))

    def tidy(self) -> tuple[list[str], list[str]]:
        """Remove the litter, unless it is all there is. Gives what stays and what went."""
        edited, added, litter = self.survey()
        if not (edited or added):
            return [name for name in litter if "__pycache__/" not in name], []
        for name in litter:
            with suppress(OSError):
                (self.workspace / name).unlink()
        return sorted(edited + added), litter


def fingerprint(file: Path) -> object:
    with suppress(OSError):
        status = file.lstat()
        is_small = file.is_file() and status.st_size <= MAX_FILE
        return status.st_mode, zlib.crc32(file.read_bytes()) if is_small else status.st_mtime_ns
    return "deleted"


@dataclass
class Job:
    """One issue: what the model is told, and what its answer must pass."""

    shell: Shell
    patch: Patch
    clock: Clock
    check: str
    attempts_left: int
    python: str = ""
    vouched: bool = False  # the model says that new files alone are the fix
    reviewed: bool = False
    check_failed: bool = False

    def run(self, issue: str, client: Client) -> Result:
        editor = Editor(self.shell.workspace, self.shell.scratch)
        tools = [Tool.of(self.bash), Tool.of(editor.str_replace_editor)]
        prompt = TASK_PROMPT.format(
            issue=issue,
            workspace=self.shell.workspace,
            scratch=self.shell.scratch,
            seconds=self.clock.limit,
            tokens=MAX_TOKENS,
            facts="\n".join(f"- {fact}" for fact in self.facts()),
        )
        return Agent(client, tools, SYSTEM_PROMPT, self.review, self.time_note).run(prompt)

    def facts(self) -> Iterator[str]:
        """What the model would otherwise spend its first turns finding out."""
        workspace, path = self.shell.workspace, self.shell.env.get("PATH")
        python = "python" if shutil.which("python", path=path) else "python3"
        output, lacks_pytest = self.shell.run(f'{python} -V && {python} -c "{HAS_PYTEST}"')
        if version := re.search(r"Python \d\S*", output):
            self.python = python
            yield f"`{python}` is the project's {version[0]}."
            common = dict.fromkeys(["test*", "*/test*"], UNITTEST if lacks_pytest else PYTEST)
            runners = OWN_TEST_RUNNERS | common
            if marker := next((file for file in runners if any(workspace.glob(file))), None):
                yield f"Run tests with: {runners[marker].replace('python', python)}"
        if self.check:
            yield f"This must pass: {self.check}"
        if self.patch.source_only:
            yield "Add no tests, and leave outdated ones failing: change only the source."

    def bash(self, command: str, timeout: float = 0) -> str:
        """Run a command in a fresh bash shell in the workspace: cd and variables do not persist.
        timeout is in seconds. Long output is clipped."""
        wanted = timeout if timeout > 0 else self.clock.limit / 10
        output, _ = self.shell.run(command, min(wanted, self.clock.longest_command()))
        return output or "(no output)"

    def time_note(self) -> str:
        used, advice = self.clock.share_used(), ""
        if used >= 0.6 and self.lacks_a_fix(*self.patch.survey()[:2]):
            advice = ". The source has not changed yet: edit now"
        if used >= 0.9:
            advice += ". Finish now"
        return f"\n[{self.clock.seconds_left():.0f} s left{advice}]"

    def lacks_a_fix(self, edited: list[str], added: list[str]) -> bool:
        """In a source-only run, new files alone are likely scripts that reproduce the bug."""
        return self.patch.in_git and not (edited or (added and not self.patch.source_only))

    def review(self, answer: str) -> str:
        """Why the answer goes back to the model, or nothing if it stands."""
        edited, added, _ = self.patch.survey()
        work = edited + added
        self.vouched |= NEW_FILES_SUFFICE in answer
        if self.lacks_a_fix(edited, added) and not (added and self.vouched):
            return ONLY_NEW_NOTE if added else NO_PATCH_NOTE
        if problem := self.syntax_error(work) or self.check_failure():
            self.attempts_left -= 1
            if self.attempts_left <= 0:
                raise Stop("max_attempts", f"No attempts left. {problem.splitlines()[0]}")
            return problem
        if work and not self.reviewed and self.clock.share_used() <= 0.5:
            self.reviewed = True
            diff = self.patch.git("diff", "--no-color", "--no-ext-diff", "--", *work[:100])
            return clip(REVIEW_PROMPT.format(files=", ".join(work), diff=diff))
        return ""

    def syntax_error(self, files: list[str]) -> str:
        """Asks the project's Python, which may be years older than ours."""
        sources = [f for f in files if f.endswith(".py") and (self.shell.workspace / f).is_file()]
        if not (sources and self.python):
            return ""
        command = shlex.join([self.python, "-c", COMPILE_ALL, *sources[:500]])
        output, failed = self.shell.run(command)
        return f"A changed file does not compile.\n{output}" if failed else ""

    def check_failure(self) -> str:
        if not self.check:
            return ""
        output, status = self.shell.run(self.check, self.clock.longest_command())
        self.check_failed = status != 0
        return f"The check failed: {self.check}\n{output}" if self.check_failed else ""


# ==== Command line: flags, printing, exit status ==================================================

TRAJECTORY_VERSION = 1
COLOURS = {"thinking": 2, "text": 0, "call": 36, "tool": 2, "user": 35, "notice": 33}  # ANSI


class Printer:
    """An `on_event` that shows a run on stderr as it happens."""

    def __init__(self) -> None:
        self._open_line = ""  # the kind of streamed text that the cursor stands in

    def __call__(self, kind: str, data: Any) -> None:
        if kind == "message" and data["role"] in COLOURS:
            kind, data = data["role"], indented(data["content"], "  | ")
        elif kind == "call":
            values = (indented(str(value), "    ") for value in data["arguments"].values())
            data = "\n".join([f"> {data['name']}({', '.join(data['arguments'])})", *values])
        if kind not in COLOURS:
            return
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", data.replace("\r\n", "\n"))
        if sys.stderr.isatty() and not os.getenv("NO_COLOR"):
            text = f"\x1b[{COLOURS[kind]}m{text}\x1b[0m"
        if kind != self._open_line:
            self.end_line()
        self._open_line = kind if kind in ("thinking", "text") else ""
        self._write(text if self._open_line else text + "\n")

    def end_line(self) -> None:
        """Finish streamed text, so that whatever is printed next starts a line."""
        self._write("\n" if self._open_line else "")
        self._open_line = ""

    def _write(self, text: str) -> None:
        with suppress(OSError):  # a closed pipe is no reason to lose the task
            print(text, end="", file=sys.stderr, flush=True)


def indented(text: str, margin: str) -> str:
    """The two ends of a text behind a margin, wrapped so that the margin stays whole."""
    width = shutil.get_terminal_size().columns - len(margin) if sys.stderr.isatty() else 2000
    lines = clip(text, 1000).splitlines()
    rows = [row for line in lines for row in textwrap.wrap(line, max(width, 20)) or [""]]
    return "\n".join(margin + row for row in rows)


def confirm(folder: str | Path) -> bool:
    """Ask once whether model-written commands may run. Without a terminal nobody is asked."""
    if not (sys.stdin and sys.stdin.isatty()):
        return True
    warning = f"Commands that the model writes will run unconfirmed in {Path(folder).resolve()}."
    print(f"{warning}\nContinue? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def positive(text: str) -> int:
    if not 0 < int(text) < 10**8:
        raise ValueError(text)
    return int(text)


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Resolve an issue and leave a patch.")
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--task-file", metavar="FILE", help="the issue in UTF-8; - for stdin")
    task.add_argument("--task", metavar="TEXT", help="the issue itself")
    add = parser.add_argument
    add("--workspace", default=".", metavar="DIR", help="where to work (default: here)")
    add("--base-url", default="", metavar="URL", help="default: OPENAI_BASE_URL")
    add("--model", default="", help="default: OPENAI_MODEL")
    add("--time-limit", type=positive, default=TIME_LIMIT, metavar="SECONDS")
    add("--memory-limit", type=positive, default=MEMORY_LIMIT, metavar="MIB")
    add("--max-attempts", type=positive, default=MAX_ATTEMPTS, metavar="N")
    add("--check", default="", metavar="COMMAND", help="must pass before an answer is accepted")
    add("--source-only", action="store_true", help="remove new tests and binary files at the end")
    add("--yes", action="store_true", help="do not ask before running commands")
    add("--trajectory", metavar="FILE", help="append the run to this file as JSON Lines")
    return parser.parse_args(argv)


def read_task(flags: argparse.Namespace) -> str:
    if flags.task is None:
        with open(0 if flags.task_file == "-" else flags.task_file, "rb") as stream:
            data = stream.read(MAX_TASK + 1)
    else:
        data = os.fsencode(flags.task)
    if len(data) > MAX_TASK:
        raise AgentError("The task is over 1 MiB.")
    try:
        task = data.decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeDecodeError as error:
        raise AgentError(f"The task is not UTF-8 (byte {error.start}); save it as UTF-8.") from None
    if not task:
        raise AgentError("The task is empty.")
    return task


def recorder(path: str | None, model: str) -> Callable[[str, Any], None]:
    """An `on_event` that prints the run and, given a path, appends it there as it goes."""
    show = Printer()

    def append(kind: str, data: object) -> None:
        if path and kind not in ("thinking", "text", "call"):  # messages hold these whole
            with open(path, "a") as log:
                print(json.dumps({"event": kind, "time": time.time(), "data": data}), file=log)

    def on_event(kind: str, data: Any) -> None:
        show(kind, data)
        with suppress(OSError):  # a full disk is no reason to lose the task
            append(kind, data)

    append("start", {"version": TRAJECTORY_VERSION, "model": model})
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
        if not (flags.yes or confirm(flags.workspace)):
            return 1
        client.on_event = report = recorder(flags.trajectory, client.model)
    except (AgentError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 1

    start_up = min(time.process_time(), flags.time_limit / 2)  # Python's own is on the clock too
    started = time.monotonic() - start_up
    result = solve(
        task,
        workspace=flags.workspace,
        client=client,
        time_limit=flags.time_limit - start_up,
        memory_limit=flags.memory_limit,
        max_attempts=flags.max_attempts,
        check=flags.check,
        source_only=flags.source_only,
        ignore=[flags.trajectory] if flags.trajectory else [],
    )
    if result.status != "success":
        report("notice", f"{result.status}: {result.answer}")
    report("notice", f"Changed files: {', '.join(result.changed) or 'none'}")
    summary = {"status": result.status, "seconds": round(time.monotonic() - started, 1)}
    for name in ("turns", "cut_replies", "tokens_in", "tokens_cached", "tokens_out"):
        summary[name] = client.usage[name]
    report("end", summary)
    print(json.dumps(summary))
    return 0 if result.ok else 1


if __name__ == "__main__":
    sys.exit(main())
