"""A model that answers at once: it reads a file as often as it was told to, and then says a word backwards."""

import re
from contextlib import AbstractContextManager
from http.server import ThreadingHTTPServer
from pathlib import Path

import provider

NOTES = "notes.txt"


def prompt(word: str, steps: int = 1) -> str:
    return f"In {steps} steps, reverse {word}"


def answer(word: str) -> str:
    return word[::-1]


def _reply(request: provider.Json) -> str | provider.Call:
    step = 1
    for message in reversed(request["messages"]):
        if message["role"] == "user" and (told := re.search(r"In (\d+) steps, reverse (\w+)", message["content"])):
            read = provider.Call("Read", {"file_path": NOTES, "offset": step, "limit": 20})
            return read if step < int(told[1]) else answer(told[2])
        step += message["role"] == "tool"
    return "I was given no word."


def serve() -> AbstractContextManager[str]:
    """Gives the value for OPENAI_BASE_URL. The agents' workspace must be the current folder."""
    Path(NOTES).write_text("".join(f"Note {number} says nothing that matters.\n" for number in range(200)))
    # With the default of 5, agents that call together would wait a second for the kernel to try again.
    ThreadingHTTPServer.request_queue_size = 128
    return provider.serve(_reply)
