# SPDX-License-Identifier: MIT-0
"""Lesson 0: ReAct, the bare loop. Set OPENAI_BASE_URL and OPENAI_MODEL, and give it one task."""

import json
import os
import subprocess
import sys
import time
from typing import Any

import httpx

URL, MODEL = os.getenv("OPENAI_BASE_URL", "").rstrip("/"), os.getenv("OPENAI_MODEL")
KEY = os.environ.pop("OPENAI_API_KEY", "").strip() or "none"
IS_LOCAL = URL.startswith(("http://localhost", "http://127."))  # then no proxy could reach it
HTTP = httpx.Client(headers={"Authorization": f"Bearer {KEY}"}, timeout=600, trust_env=not IS_LOCAL)
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
BASH = {"name": "bash", "description": "Run a shell command.", "parameters": SCHEMA}


def think(messages: list[Any]) -> Any:
    body = {"model": MODEL, "messages": messages, "tools": [{"type": "function", "function": BASH}]}
    try:
        response = HTTP.post(f"{URL}/chat/completions", json=body)
    except httpx.HTTPError as error:
        sys.exit(f"No reply from {URL}: {error}")
    if not response.is_success or '"choices"' not in response.text:
        sys.exit(f"HTTP {response.status_code}: {response.text}")
    return response.json()


def act(arguments: str) -> str:
    try:
        done = subprocess.run(["bash", "-c", json.loads(arguments)["command"]], capture_output=True)
    except (ValueError, LookupError, TypeError) as error:
        return f"Bad call: {error!r}"  # the model reads its own mistake, and tries again
    return (done.stdout + done.stderr).decode(errors="replace") or "(no output)"


def add(message: Any) -> None:
    messages.append(message)  # this list is all that the agent remembers
    print(json.dumps(message, ensure_ascii=False), flush=True)


if len(sys.argv) != 2 or sys.argv[1].startswith("-") or not (URL and MODEL):
    sys.exit(f'{__doc__}\nUsage: python {sys.argv[0]} "TASK"')
if os.isatty(0) and input("Run the model's commands unconfirmed? [y/N] ").lower()[:1] != "y":
    sys.exit("Nothing was run.")
messages: list[Any] = []
turns, tokens, started = 0, 0, time.monotonic()
add({"role": "user", "content": sys.argv[1]})
while messages[-1]["role"] != "assistant":  # a reply that calls no tool is the answer
    response = think(messages)
    turns, tokens = turns + 1, tokens + (response.get("usage") or {}).get("total_tokens", 0)
    reply = response["choices"][0]["message"]
    add(reply | {"content": reply.get("content") or ""})  # whole: servers want its reasoning back
    for call in reply.get("tool_calls") or []:
        result = act(call["function"]["arguments"])
        add({"role": "tool", "tool_call_id": call["id"], "content": result})
print(f"Turns: {turns}. Tokens: {tokens}. Time: {time.monotonic() - started:.1f} s.")
