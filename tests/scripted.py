"""A Chat Completions server on loopback that plays a script and refuses an invalid history."""

import itertools
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-scripted-0123456789"


@dataclass
class Say:
    """A streamed reply. A call is (name, arguments); string arguments go out untouched."""

    text: str = ""
    calls: list = field(default_factory=list)
    reasoning: str | None = None
    reasoning_field: str = "reasoning"
    finish: str | None = ""  # None: the stream ends without one
    delay: float = 0
    hang: bytes | None = None  # sent again and again in place of the end
    linger: bytes = b""  # with `hang`, sent once before it


@dataclass
class Raw:
    """A whole HTTP response."""

    status: int = 200
    body: object = ""
    headers: dict = field(default_factory=dict)


def call(name, /, **arguments):
    return Say(calls=[(name, arguments)])


def bash(command, **arguments):
    return call("bash", command=command, **arguments)


def edit(old, new, path="calc.py", **more):
    return call("edit", file_path=path, old_string=old, new_string=new, **more)


def write(path, content="x"):
    return call("write", file_path=path, content=content)


def event(delta=None, finish=None):
    return sse({"choices": [{"delta": delta or {}, "finish_reason": finish}]})


def sse(payload):
    return b"data: " + json.dumps(payload, ensure_ascii=False).encode() + b"\n\n"


def stream_of(say, ids, prompt_tokens=100, fingerprint=None):
    if say.reasoning is not None:
        yield event({say.reasoning_field: say.reasoning})
    yield event({"content": say.text})
    for index, (name, arguments) in enumerate(say.calls):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        head = {"index": index, "id": f"id{next(ids)}", "function": {"name": name}}
        yield event({"tool_calls": [head]})
        for piece in (text[:5], text[5:]):
            yield event({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    if say.finish is not None and say.hang is None:
        yield event(finish=say.finish or ("tool_calls" if say.calls else "stop"))
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 10}
        usage["prompt_cache_hit_tokens"] = 7
        yield sse({"choices": [], "usage": usage, "system_fingerprint": fingerprint})
        yield b"data: [DONE]\n\n"


def assert_valid(messages):
    waiting = []
    for message in messages:
        assert isinstance(message["content"], str)
        assert message.get("tool_calls") != []
        if message["role"] == "tool":
            assert waiting and waiting.pop(0) == message["tool_call_id"]
            continue
        assert not waiting
        for entry in message.get("tool_calls", []):
            assert isinstance(json.loads(entry["function"]["arguments"]), dict)
            assert entry["id"] not in waiting
            waiting.append(entry["id"])
    assert not waiting


class Server(ThreadingHTTPServer):
    """A step is a Say, a Raw, a plain string, or a function from the request to one of these."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.steps = iter(())
        self.routes = {}  # other paths: a function from the handler to a Raw
        self.max_body = 4 * 2**20
        self.count_tokens = lambda request: len(json.dumps(request["messages"])) // 4
        self.fingerprint = None
        self.requests, self.times, self.refused_sizes, self.faults = [], [], [], []
        self.ids, self.closed = itertools.count(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def play(self, *steps, then=()):
        self.steps = itertools.chain(steps, then)

    def be_ollama(self, tokens):
        loaded = [{"name": "other:latest", "context_length": 9}]
        loaded += [{"name": "scripted:latest", "context_length": tokens}]
        self.routes["/api/ps"] = lambda request: Raw(body={"models": loaded})
        self.fingerprint = "fp_ollama"

    def told(self, index):
        """What request `index` holds after the model's last turn."""
        messages = reversed(self.requests[index]["messages"])
        newest = itertools.takewhile(lambda message: message["role"] != "assistant", messages)
        return "\n".join(reversed([message["content"] for message in newest]))

    def next_step(self, body):
        if len(body) > self.max_body:
            self.refused_sizes.append(len(body))
            return Raw(413, "<html>Too large</html>")
        request = json.loads(body)
        try:
            assert_valid(request["messages"])
        except (AssertionError, ValueError):
            self.faults.append(request)
            return Raw(400, {"error": "invalid history"})
        self.requests.append(request)
        self.times.append(time.monotonic())
        step = next(self.steps, "Done.")
        step = step(request) if callable(step) else step
        return Say(step) if isinstance(step, str) else step

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        if path in self.server.routes:
            step = self.server.routes[path](self)
        elif path == "/v1/chat/completions":
            self.server.authorization = self.headers["Authorization"]
            step = self.server.next_step(self.body)
        else:
            step = Raw(404, "404 page not found")
        (self.send_raw if isinstance(step, Raw) else self.send_stream)(step)

    do_GET = do_POST

    def send_raw(self, raw):
        body = json.dumps(raw.body) if isinstance(raw.body, dict | list) else raw.body
        body = body if isinstance(body, bytes) else body.encode()
        self.send_response(raw.status)
        for name, value in {"Content-Length": len(body), **raw.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def send_stream(self, say):
        self.server.closed.wait(say.delay)
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        tokens = self.server.count_tokens(self.server.requests[-1])
        events = stream_of(say, self.server.ids, tokens, self.server.fingerprint)
        self.send_chunk(b"".join(events) + say.linger)
        while say.hang is not None and not self.server.closed.wait(0.05):
            if say.hang:
                self.send_chunk(say.hang)
        self.send_chunk(b"")

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
