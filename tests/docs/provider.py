"""A scripted model on loopback that speaks OpenAI's streamed chat completions."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]


@dataclass
class Call:
    """A reply that calls one tool."""

    name: str
    arguments: Json


Script = Callable[[Json], str | Call | None]
"""From a request's body to text, a tool call, or None to stall until the caller hangs up."""


def stream(reply: str | Call, call_id: str) -> bytes:
    """The server-sent events of one whole reply."""
    delta: Json
    if isinstance(reply, Call):
        function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
        call = {"index": 0, "id": call_id, "type": "function", "function": function}
        delta, finish = {"tool_calls": [call]}, "tool_calls"
    else:
        delta, finish = {"content": reply}, "stop"
    chunks = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]},
        {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}},
    ]
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]).encode()


@contextmanager
def serve(script: Script) -> Iterator[str]:
    """Serves `script` on a free port, and gives the value for OPENAI_BASE_URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            # An interrupted agent hangs up at any point.
            with suppress(ConnectionError):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                reply = script(request)
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream")
                self.end_headers()
                if reply is None:
                    self.rfile.read(1)
                else:
                    self.wfile.write(stream(reply, f"call_{len(request['messages'])}"))

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
