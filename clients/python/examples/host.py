"""A whole agent host: python host.py "Run the tests in the background and tell me how they went"

Set OPENAI_BASE_URL, OPENAI_MODEL and, if the provider wants one, OPENAI_API_KEY.
"""

import json
import os
import sys
import urllib.request
import uuid
from typing import Any

import sidework


def ask_model(messages: list[Any], tools: list[Any]) -> Any:
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL'].rstrip('/')}/chat/completions",
        json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": messages, "tools": tools}).encode(),
        {"content-type": "application/json", "authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', '')}"},
    )
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)["choices"][0]["message"]


def converse(client: sidework.Client, prompt: str) -> None:
    messages: list[Any] = []
    tools = [
        {
            "type": "function",
            "function": {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]},
        }
        for tool in client.list_tools()
    ]

    def turn(text: str) -> None:
        messages.append({"role": "user", "content": text})
        while True:
            reply = ask_model(messages, tools)
            messages.append(reply)
            if not reply.get("tool_calls"):
                print(reply["content"], flush=True)
                return
            for call in reply["tool_calls"]:
                result = client.call_tool(call["function"]["name"], call["function"]["arguments"])
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result.text})

    turn(prompt)
    # Sleep until a task ends, wake the model with it, and leave once nothing is running.
    while client.wait(peek=True).outcome != sidework.v1.WAIT_OUTCOME_NO_TASKS:
        client.drain_notifications(lambda notification: turn(notification.text))


with sidework.Client.connect(session_id=f"example-{uuid.uuid4()}") as client:
    # The idle timeout cleans up if this process is killed.
    client.open_session(env=sidework.local_env(), idle_timeout=3600)
    try:
        converse(client, " ".join(sys.argv[1:]))
    finally:
        client.close_session()
