"""A scripted model that speaks OpenAI's streamed chat completions, and fails on demand.

It keeps no state about a conversation, so a repeated request gets the same reply. A prompt is the name of a script.
The final answer is the agent's own mark, then the name in every mark that the model was shown.
"""

import asyncio
import json
import re
import secrets
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from history import UNREAD

Json = dict[str, Any]

KEY = f"sk-{secrets.token_hex(16)}"
FAILURES = ["answer 503", "answer 429", "cut a reply"]
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"


def mark(name: str) -> str:
    """How the result of a task, or a message, is known again in a conversation."""
    return f"{name}:said"


@dataclass
class Script:
    calls: list[tuple[str, Json]]
    """Tools and their arguments, one for each step."""
    answer: asyncio.Event | None = None
    """If given, the last request stalls until this is set."""
    stalled: asyncio.Event = field(default_factory=asyncio.Event)
    open_requests: set[asyncio.StreamWriter] = field(default_factory=set)


class Provider:
    def __init__(self) -> None:
        self.scripts: dict[str, Script] = {}
        self.owed: deque[str] = deque()
        """How the next requests fail."""
        self.failed: Counter[str] = Counter()
        self.refusals: set[tuple[str, str]] = set()
        """Each agent that had a tool call refused for more than a full disk, and the words."""
        self.connections: dict[asyncio.Task, asyncio.StreamWriter] = {}

    async def listen(self, host: str) -> None:
        self.server = await asyncio.start_server(self.serve, host, 0)
        self.url = f"http://{host}:{self.server.sockets[0].getsockname()[1]}/v1"

    async def close(self) -> None:
        self.server.close()
        for writer in self.connections.values():
            writer.close()
        await asyncio.gather(*self.connections)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections[asyncio.current_task()] = writer
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while await self.exchange(reader, writer):
                pass
        writer.close()
        del self.connections[asyncio.current_task()]

    async def exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Says whether the connection can take another request."""
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        length = int(re.search(r"(?i)content-length: (\d+)", head)[1])
        messages = json.loads(await reader.readexactly(length))["messages"]
        if f"Bearer {KEY}" not in head:
            writer.write(refusal("401 Unauthorized"))
            return True
        if self.owed:
            failure = self.owed.popleft()
            self.failed[failure] += 1
            if failure == "cut a reply":
                writer.write(STREAM + b"\r\n" + event({"choices": [{"index": 0, "delta": {"content": "half a"}}]}))
                return False
            writer.write(refusal("429 Too Many Requests" if failure == "answer 429" else "503 Service Unavailable"))
            return True

        name = messages[1]["content"].split()[0] if len(messages) > 1 else ""
        if not (script := self.scripts.get(name)):
            writer.write(refusal("400 No Such Script"))
            return True
        # A model makes a call again if a full disk refused it.
        results = [message["content"] for message in messages if message["role"] == "tool"]
        step = sum(not result.startswith("DISK_FULL") for result in results)
        self.refusals |= {(name, result) for result in results if re.match(r"(?!DISK_FULL)[A-Z_]{4,}:", result)}
        if step < len(script.calls):
            writer.write(tool_call(*script.calls[step]))
            return True
        if script.answer and not await stall(script, reader, writer):
            return False
        shown = " ".join(message["content"] for message in messages if message["role"] in ("user", "tool"))
        heard = re.findall(r"([\w.]+):said", shown)
        heard += [UNREAD for _ in re.finditer(r"output cannot be read: the runner", shown)]
        writer.write(reply({"content": f"{mark(name)}\n{' '.join(sorted(heard))}"}, "stop"))
        return True


async def stall(script: Script, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
    """False if the caller hangs up before the script may answer."""
    script.open_requests.add(writer)
    script.stalled.set()
    hung_up, released = asyncio.create_task(reader.read(1)), asyncio.create_task(script.answer.wait())
    done, _ = await asyncio.wait([hung_up, released], return_when=asyncio.FIRST_COMPLETED)
    script.open_requests.remove(writer)
    hung_up.cancel()
    released.cancel()
    await asyncio.gather(hung_up, released, return_exceptions=True)
    return hung_up not in done


def event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def reply(delta: Json, finish: str) -> bytes:
    body = event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})
    body += event({"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}) + b"data: [DONE]\n\n"
    return STREAM + b"Content-Length: %d\r\n\r\n" % len(body) + body


def tool_call(tool: str, arguments: Json) -> bytes:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": f"call_{secrets.token_hex(4)}", "type": "function", "function": function}
    return reply({"tool_calls": [call]}, "tool_calls")


def dictate(stalled: asyncio.StreamWriter, tool: str, arguments: Json) -> None:
    """Answers a stalled request with a call that is not in its script."""
    stalled.write(tool_call(tool, arguments))
    stalled.write_eof()


def refusal(status: str) -> bytes:
    # Real providers quote the key at times, which gives it a way out of the subagent service.
    body = json.dumps({"error": {"message": f"not now, {KEY}"}})
    return f"HTTP/1.1 {status}\r\nRetry-After-Ms: 20\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
