"""What a local Ollama can tell about itself through its own API."""

import os
import re
from typing import Any

import httpx

from agent import AgentError

PULL_HINT = "`ollama pull qwen3:8b`"


def local_address() -> str:
    """Where Ollama would be, by the rules of its own OLLAMA_HOST variable."""
    value = os.getenv("OLLAMA_HOST", "").strip(" \t\r\n\"'").rstrip("/")
    if "://" in value:  # then the port is the scheme's own, unless one is given
        return value.replace("://:", "://127.0.0.1:")
    host, slash, path = value.partition("/")
    if host.count(":") > 1 and not host.startswith("["):  # a bare IPv6 address
        host = f"[{host}]"
    port = "" if re.search(r":\d+$", host) else ":11434"
    return f"http://{host}{port}{slash}{path}".replace("://:", "://127.0.0.1:")


def ask(address: str, path: str, request: dict[str, str] | None = None) -> dict[str, Any]:
    """The server's answer, or nothing if no such server is there."""
    method, url = "POST" if request else "GET", f"{address}/{path}"
    try:
        response = httpx.request(method, url, json=request, timeout=10, trust_env=False)
        return dict(response.raise_for_status().json())
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, TypeError):
        return {}


def is_running(address: str) -> bool:
    return "models" in ask(address, "api/tags")


def model_with_tools(address: str) -> str:
    """The first installed model that can call tools; Ollama lists the newest first."""
    for model in ask(address, "api/tags").get("models") or []:
        if "tools" in ask(address, "api/show", {"model": model["name"]}).get("capabilities", []):
            return str(model["name"])
    raise AgentError(f"Ollama is running, but no installed model can call tools. Try {PULL_HINT}.")
