"""The shortest request that shows whether an endpoint takes tools, and its model calls them."""

from agent import Tool


def ping(word: str) -> None:
    """Send a word to the test service."""


PING_TOOLS = [Tool.of(ping)]
PING = {"role": "user", "content": "Call the tool ping with the word hello."}
