"""The tools through `sidework mcp`, as a model would call them."""

import json
import re
from typing import Any

from host import Answer, Host
from lines import Child


def _field(name: str, text: str) -> str:
    if found := re.search(rf"^{name}: (\S+)", text, re.MULTILINE):
        return found[1]
    raise RuntimeError(f"no {name} in: {text}")


class McpHost(Host):
    def __init__(self, session: str) -> None:
        self._bridge = Child("sidework", "mcp", "--session", session)
        hello = {
            "protocolVersion": "2025-06-18",
            "capabilities": {"elicitation": {}},
            "clientInfo": {"name": "bench", "version": "0"},
        }
        self._calls = 0
        self._request("initialize", hello)
        self._send(method="notifications/initialized")

    def _send(self, **message: object) -> None:
        self._bridge.send({"jsonrpc": "2.0", **message})

    def _request(self, method: str, params: dict[str, Any]) -> Any:
        self._calls += 1
        self._send(id=self._calls, method=method, params=params)
        while "method" in (message := self._bridge.receive()):
            if message["method"] == "elicitation/create":
                last = message["params"]["requestedSchema"]["properties"]["q1"]["enum"][-1]
                self._send(id=message["id"], result={"action": "accept", "content": {"q1": last}})
        if "error" in message or message["result"].get("isError"):
            raise RuntimeError(f"{method} failed: {message}")
        return message["result"]

    def _blocks(self, name: str, arguments: dict[str, Any]) -> list[str]:
        """The tool's result, and then the notifications that ride on it."""
        result = self._request("tools/call", {"name": name, "arguments": arguments})
        return [block["text"] for block in result["content"]]

    def _begin(self, name: str, **arguments: object) -> str:
        return _field("task_id", self.tool(name, arguments))

    def close(self) -> None:
        self._bridge.close()

    def tool(self, name: str, arguments: dict[str, Any]) -> str:
        return self._blocks(name, arguments)[0]

    def run(self, command: str) -> str:
        return self.tool("Bash", {"command": command})

    def start(self, command: str) -> str:
        return self._begin("Bash", command=command, run_in_background=True)

    def converse(self, command: str, lines: list[str]) -> str:
        task_id = self._begin("Bash", command=command, run_in_background=True, terminal=True)
        for line in lines:
            self.tool("TaskInput", {"task_id": task_id, "text": line})
        return self.wait(task_id)

    def wait(self, task_id: str) -> str:
        return self.tool("WaitFor", {"task_id": task_id, "timeout": 50})

    def wait_for(self, task_id: str, pattern: str) -> str:
        return self.tool("WaitFor", {"task_id": task_id, "pattern": pattern, "timeout": 50})

    def stop(self, task_id: str) -> None:
        self.tool("TaskStop", {"task_id": task_id})

    def newest(self, limit: int) -> str:
        return self.tool("TaskList", {"active_only": False, "limit": limit})

    def notifications(self) -> str:
        texts: list[str] = []
        while riders := self._blocks("TaskList", {})[1:]:
            texts += riders
        return "".join(texts)

    def ask(self, question: str, labels: list[str]) -> str:
        item = {"question": question, "options": [{"label": label} for label in labels]}
        return self._begin("AskUserQuestion", questions=[item], background=True)

    def answer(self, task_id: str, label: str) -> None:
        """`_request` answers each form as it comes."""

    def agent(self, prompt: str) -> Answer:
        text = self.tool("Agent", {"description": "bench", "prompt": prompt})
        return Answer(_field("agent_id", text), text)

    def message(self, agent_id: str, text: str) -> str:
        return self.wait(self._begin("send_message", agent_id=agent_id, message=text))

    def workflow(self, script_path: str) -> str:
        return self.wait(json.loads(self.tool("workflow", {"scriptPath": script_path}))["taskId"])
