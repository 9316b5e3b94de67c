# SPDX-License-Identifier: MIT-0
"""A small coding agent to copy: a ReAct loop, a 413 trimmer, a streaming client and two tools.

    export OPENAI_BASE_URL=... OPENAI_MODEL=... OPENAI_API_KEY=...
    python small_agent.py --workspace path/to/repository --task "median([1, 2]) should be 1.5"

Or import it. A tool of your own is a plain function with a docstring:

    answer = solve("Is the weather in README.md right?", tools=[bash, edit, weather])

It needs only httpx. Each cure for a fault of break_it.py is marked with the fault's name.

It runs commands that a model wrote, with your permissions, and is no sandbox. Unlike agent.py, it
does not guard .git or the memory, find the project's Python, check the patch or offer an undo.
"""

import argparse
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import httpx

Json = dict[str, Any]
Tool = Callable[..., object]


class AgentError(Exception):
    """What ends a run: the server has refused us, or the time is up."""


def show(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


# ==== Loop ========================================================================================
# The model thinks, its calls are run, and it sees what came of them. A reply without a call is the
# answer. The list of messages is all that the agent remembers.

CUT_NOTE = "Your reply was cut off, empty or not valid JSON, so nothing was run. Take a small step."
EARLY_NOTE = "No tool was called. If the task needs one, call it now. If not, answer again."


def react(messages: list[Json], tools: Iterable[Tool]) -> str:
    """Add to the messages until the model answers the last of them, and return that answer."""
    table = {tool.__name__: tool for tool in tools}
    # A small model often only says what it would do. So a first reply with no call goes back.
    may_answer = False
    answers: list[str] = []  # The first may be right after all, and the second only "as I said".
    while True:
        reply, is_cut = think(messages, table.values())
        messages.append(reply)
        if is_cut:
            # Cure for `cut`: half a reply is no answer. Its calls are taken out, because a server
            # refuses every later request once the history holds a broken one.
            reply.pop("tool_calls", None)
            reply["content"] += "[cut off]"
            tell(messages, "user", CUT_NOTE)
        elif "tool_calls" in reply:
            answers = []
            for call in reply["tool_calls"]:
                result = f"{act(call['function'], table)}\n[{seconds_left():.0f} s left]"
                tell(messages, "tool", result, tool_call_id=call["id"])
        else:
            answers.append(reply["content"].strip())
            if may_answer:
                return "\n\n".join(dict.fromkeys(answers))  # A repeated answer stands once.
            tell(messages, "user", EARLY_NOTE)
        may_answer = True


def tell(messages: list[Json], role: str, content: str, **fields: str) -> None:
    """Whatever the model is told, the user is shown."""
    messages.append({"role": role, "content": content, **fields})
    show(content)


def trim(messages: list[Json]) -> None:
    """Cure for `413`: keep the task, and forget the older half of the turns.

    A turn is a reply and all that answered it, so no result is ever parted from its call.
    """
    starts = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    if len(starts) < 2:
        raise AgentError("The request is too large for the server, and no old turn is left.")
    del messages[starts[0] : starts[len(starts) // 2]]


# ==== Client ======================================================================================
# Messages go in, and one reply comes out. A failure that may pass is tried again.

SETTINGS = ("OPENAI_BASE_URL", "OPENAI_MODEL", "OPENAI_API_KEY")
OPTIONS: Json = {}  # These go into each request, as does --option. None of them suits every server.
LOCAL_HOSTS = ("localhost", "127.0.0.1", "0.0.0.0", "::1")
FIRST_TRIES = 4  # A server that has never answered, and is not busy, is probably set up wrongly.


class TryAgain(Exception):
    """The next request may work."""


class Busy(TryAgain):
    """The set-up is right, but others are ahead of us, as when a class shares one key."""


def think(messages: list[Json], tools: Iterable[Tool] = ()) -> tuple[Json, bool]:
    """Ask until a reply has come to its end. Return it, and whether it was cut off."""
    failures = 0
    is_set_up = any(message["role"] == "assistant" for message in messages)
    while True:
        try:
            return ask(messages, tools)
        except (TryAgain, httpx.RequestError, json.JSONDecodeError) as error:
            # Cure for `drop`: throw away what has come, wait a little longer each time, ask again.
            failures += 1
            is_set_up = is_set_up or isinstance(error, Busy)
            if failures == FIRST_TRIES and not is_set_up:
                raise AgentError(f"No reply from OPENAI_BASE_URL: {error}") from None
            show(f"Asking again: {error}")
            time.sleep(2 ** min(failures, 6) / 4)  # It doubles from 0.5 s to 16 s.


def ask(messages: list[Json], tools: Iterable[Tool]) -> tuple[Json, bool]:
    url, model, key = endpoint()
    schemas = [{"type": "function", "function": schema_of(tool)} for tool in tools]
    request = {"model": model, "messages": messages, "tools": schemas or None, "stream": True}
    request |= OPTIONS
    body = json.dumps({name: value for name, value in request.items() if value is not None})
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    silence = seconds_left() / 2  # A model on a CPU can be silent for minutes.
    # The system's proxy cannot reach a server on this machine. Its certificates count either way.
    is_remote = httpx.URL(url).host not in LOCAL_HOSTS
    http = httpx.Client(timeout=silence, trust_env=is_remote, verify=httpx.create_ssl_context())
    with http, http.stream("POST", url, content=body, headers=headers) as response:
        if response.is_success:
            return read_reply(response)
        response.read()
    status = response.status_code
    words = f"HTTP {status}: {' '.join(hide_key(response.text).split())[:300]}"
    if status == 413 or (status == 400 and ("context" in words or "too long" in words)):
        trim(messages)
        raise TryAgain(f"the history was shortened after {words}")
    if status in (408, 429) or status > 500:
        raise Busy(words)
    if status == 500:
        raise TryAgain(words)
    raise AgentError(f"{words} (check {', '.join(SETTINGS)})")


def endpoint() -> tuple[str, str, str]:
    url, model, key = (os.getenv(name, "").strip() for name in SETTINGS)
    if not (httpx.URL(url).scheme in ("http", "https") and model):
        raise AgentError("Set OPENAI_BASE_URL to an http:// or https:// URL, and OPENAI_MODEL.")
    if not (key.isascii() and key.isprintable()):  # The error of httpx would show the key.
        raise AgentError("OPENAI_API_KEY has an odd character.")
    return f"{url.rstrip('/')}/chat/completions", model, key or "none"


# ==== Replies =====================================================================================
# A reply arrives as lines of `data: {JSON}`, each with a piece of the text, of the reasoning or of
# a call. The last piece gives the reason why the reply has ended.

BROKEN_OFF = r"error|abort|interrupt|insufficient|content_filter"  # finish reasons of a failure


def read_reply(response: httpx.Response) -> tuple[Json, bool]:
    reply: Json = {"role": "assistant", "content": ""}
    finish_reason = ""
    for event in events_of(response):
        if event.get("error"):
            raise TryAgain(event["error"])
        for choice in event.get("choices") or []:
            add_piece(reply, choice.get("delta") or {})
            finish_reason = choice.get("finish_reason") or finish_reason
    show("")
    if not finish_reason or re.search(BROKEN_OFF, finish_reason):
        raise TryAgain(f"the reply broke off ({finish_reason or 'no finish reason'})")
    for call in reply.get("tool_calls", []):  # A tool without parameters may get no arguments.
        call["function"]["arguments"] = call["function"]["arguments"] or "{}"
    return reply, finish_reason == "length" or not is_whole(reply)


def is_whole(reply: Json) -> bool:
    """Not every server says that it has cut a reply, but broken JSON or an empty reply shows it."""
    try:
        calls = [json.loads(call["function"]["arguments"]) for call in reply.get("tool_calls", [])]
    except ValueError:
        return False
    return bool(calls or reply["content"].strip())


def events_of(response: httpx.Response) -> Iterator[Json]:
    # httpx's own iter_lines also splits at U+2028, which can stand inside a JSON string.
    unfinished = ""
    for chunk in response.iter_text():
        *lines, unfinished = (unfinished + chunk).split("\n")
        for line in lines:
            name, _, value = map(str.strip, line.partition(":"))
            if value == "[DONE]":
                return
            if name == "data" and value:  # The other lines only keep the connection alive.
                yield json.loads(value)


def add_piece(reply: Json, delta: Json) -> None:
    # A server wants the reasoning back under the name that it gave it, even when it is empty.
    for name in ("reasoning", "reasoning_content", "content"):
        if isinstance(delta.get(name), str):
            reply[name] = reply.get(name, "") + delta[name]
            show(delta[name], end="")
    # A fragment with a name starts a call, and any other continues it. The index is no guide,
    # since Ollama may give the same one to several calls.
    for fragment in delta.get("tool_calls") or []:
        calls, piece = reply.setdefault("tool_calls", []), fragment.get("function") or {}
        if piece.get("name") or not calls:
            function = {"name": piece.get("name"), "arguments": ""}
            calls.append({"id": fragment.get("id"), "type": "function", "function": function})
        calls[-1]["function"]["arguments"] += piece.get("arguments") or ""


# ==== Tools =======================================================================================
# A tool is a plain function. The model is shown its name, its docstring and its parameters, whose
# type hints may be those of JSON_TYPES. Whatever it returns or raises is text for the model.

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
KEPT = 8_000  # This many characters are kept of each end of a result. Every later turn pays for it.
KEY_MASK = f"HIDDEN_KEY_{os.urandom(4).hex()}"  # The random part keeps it out of honest text.


def schema_of(tool: Tool) -> Json:
    parameters = inspect.signature(tool, eval_str=True).parameters.values()
    properties = {p.name: {"type": JSON_TYPES.get(p.annotation, "string")} for p in parameters}
    required = [p.name for p in parameters if p.default is p.empty]
    schema = {"type": "object", "properties": properties, "required": required}
    return {"name": tool.__name__, "description": inspect.getdoc(tool) or "", "parameters": schema}


def act(function: Json, table: dict[str, Tool]) -> str:
    """Run one call, which has a `name`, and `arguments` as JSON text."""
    show(f"> {function['name']} {function['arguments']}")
    if KEY_MASK in function["arguments"]:  # In a file it would take the real key's place.
        return f"Not run: {KEY_MASK} only stands for a secret. Leave that alone."
    try:
        tool = table[function["name"]]
        text = str(tool(**json.loads(function["arguments"])))
    except Exception as error:  # The model reads its own mistake, and tries something else.
        text = f"{type(error).__name__}: {error} (the tools are {', '.join(table)})"
    text = hide_key(text)
    # Cure for `flood`: a long result loses its middle, since a command's verdict is at its end.
    return text if len(text) <= 2 * KEPT else f"{text[:KEPT]}\n[... left out ...]\n{text[-KEPT:]}"


def hide_key(text: str, mask: str = KEY_MASK) -> str:
    """`cat .env` must not send the key to the model. One such as "ollama" is just a word."""
    key = os.getenv("OPENAI_API_KEY", "").strip()
    is_secret = len(key) >= (20 if key.isalpha() else 8)  # Twenty letters are no word.
    return text.replace(key, mask) if is_secret else text


def bash(command: str) -> str:
    """Run a command in a fresh shell, for up to 60 s. Its background jobs end with it."""
    # Cure for `hang`: a command has no keyboard to wait for, and it has a time-out. It gets a
    # session of its own, so that one signal reaches the programs that it has started as well.
    timeout = min(60, seconds_left() / 2)  # The model needs time to try another command.
    env = {name: hide_key(value, mask="") for name, value in os.environ.items()}
    env.pop("OPENAI_API_KEY", None)
    process = subprocess.Popen(
        ["bash", "-c", command],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    output = bytearray()
    reader = threading.Thread(target=capture, args=[process.stdout, output], daemon=True)
    try:
        reader.start()
        ending = f"[exit status {process.wait(timeout)}]"
    except subprocess.TimeoutExpired:
        ending = f"[timed out after {timeout:.0f} s]"
    finally:
        with suppress(OSError):  # They may all have ended already.
            os.killpg(process.pid, signal.SIGKILL)
    reader.join(1)  # A program that has escaped the signal may hold the pipe open for ever.
    return output.decode(errors="replace") + ending


def capture(pipe: IO[bytes], output: bytearray) -> None:
    """Read to the end, but hold on to little more than `act` keeps, so that memory is safe."""
    while chunk := os.read(pipe.fileno(), 65536):
        output += chunk
        # The key is masked before the cut. Latin-1 gives each byte back as it was.
        output[:] = hide_key(output.decode("latin-1")).encode("latin-1")
        del output[5 * KEPT : -5 * KEPT]


def edit(file_path: str, old_string: str, new_string: str) -> str:
    """Replace old_string, which must be in the file exactly once, with new_string."""
    file = Path(file_path)
    data = file.read_bytes()  # As bytes, the rest of the file stays as it is.
    if not new_string.isascii():
        data.decode()  # This refuses a file in another encoding, which must not get UTF-8 as well.
    # The model cannot see line ends. So its own match either kind, and new ones follow the file's.
    old_lines = old_string.encode().split(b"\n")
    pattern = rb"\r?\n".join(map(re.escape, old_lines))
    parts = re.split(pattern, data)
    if len(parts) != 2:
        raise ValueError(f"old_string is in the file {len(parts) - 1} times; read it, and copy")
    line_end = "\r\n" if data.count(b"\r\n") > data.count(b"\n") / 2 else "\n"
    new = re.sub(r"\r?\n", line_end, new_string).encode()
    try:
        file.write_bytes(parts[0] + new + parts[1])
    except BaseException:  # The disk is full or the run is being stopped, and there is no undo.
        file.write_bytes(data)
        raise
    return f"Edited {file_path}."


# ==== Solve =======================================================================================
# A prompt gives the loop its job, and a clock its end. A time-out bounds one wait, but a run has
# many, so the clock is an alarm that ends the run wherever it is waiting.

PROMPT = """You are a software engineer. Do the user's task in the current folder by calling \
tools: read the code, change it, and check the change. Then reply with a short summary."""


def solve(task: str, tools: Iterable[Tool] = (bash, edit), seconds: float = 600) -> str:
    """Do the task in the current folder. Return the answer, or raise AgentError.

    Call it from the main thread, because its clock is a signal.
    """
    # Without the real names, a small model invents paths.
    names = sorted(name for name in os.listdir() if not name.startswith("."))[:50]
    task += f"\n\nThe current folder holds: {', '.join(names)}"
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": task}]
    old_handler = signal.signal(signal.SIGALRM, seconds_left)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return react(messages, tools)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)  # This stops the timer.
        signal.signal(signal.SIGALRM, old_handler)


def seconds_left(*_: object) -> float:
    """Raise once the time is up. The alarm calls this, and so does the loop after each call."""
    left, _interval = signal.getitimer(signal.ITIMER_REAL)
    if not left and signal.getsignal(signal.SIGALRM) is seconds_left:
        raise AgentError("The time is up.")
    return left or 600  # Outside `solve` there is no clock.


# ==== Command line ================================================================================
# The work goes to stderr, and the answer to stdout. The exit status is 0 when the model has
# finished, 2 for a wrong set-up, and otherwise 1.


def option(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    with suppress(ValueError):  # What is not JSON is plain text.
        return name, json.loads(value)
    return name, value


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Do a task in a folder, with a model and bash.")
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--task", help="what to do")
    task.add_argument("--task-file", help="a UTF-8 file that says what to do; - for stdin")
    add = parser.add_argument
    add("--workspace", default=".", help="where to work (default: here)")
    add("--option", type=option, action="append", default=[], help="NAME=VALUE for each request")
    add("--time-limit", type=int, default=600, help="in seconds (default: 600)")
    add("--yes", action="store_true", help="do not ask before running commands")
    return parser.parse_args()


def read_task(flags: argparse.Namespace) -> str:
    if flags.task_file is None:
        return str(flags.task)
    with open(0 if flags.task_file == "-" else flags.task_file, encoding="utf-8-sig") as file:
        return file.read()


def main() -> None:
    flags = parse_flags()
    OPTIONS.update(flags.option)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It now acts as Ctrl-C does.
    try:
        task = read_task(flags)
        if not task.strip():
            raise ValueError("The task is empty.")
        if not 0 < flags.time_limit < 10**8:
            raise ValueError("--time-limit must be from 1 to 99,999,999 seconds.")
        endpoint()  # It raises if one of the settings is wrong.
        os.chdir(flags.workspace)
    except (AgentError, OSError, ValueError, httpx.InvalidURL) as error:
        show(f"error: {error}")
        sys.exit(2)
    try:
        if os.isatty(0) and not flags.yes:
            show(f"The model's commands will run unconfirmed in {os.getcwd()}. Go on? [y/N] ", "")
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise AgentError("Nothing was run.")
        # The limit is for the whole process, and Python needs a moment to start and to stop.
        print(solve(task, seconds=0.95 * flags.time_limit))
    except (AgentError, KeyboardInterrupt) as error:
        sys.exit(f"\nerror: {str(error) or 'Interrupted.'}")


if __name__ == "__main__":
    main()
