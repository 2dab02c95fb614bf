"""The command line: a new process for each call."""

import json
import subprocess
import zlib

from host import Answer, Host
from python_host import PythonHost


class CliHost(Host):
    def __init__(self, session: str) -> None:
        self._program = ["sidework", "--session", session]
        # The command line answers questions, but cannot ask one.
        self._asker = PythonHost(session)

    def _call(self, *words: str, typed: str = "") -> str:
        done = subprocess.run([*self._program, *words], input=typed.encode(), capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(f"sidework {words[0]} exited with code {done.returncode}: {done.stderr.decode()}")
        return done.stdout.decode()

    def close(self) -> None:
        self._asker.close()

    def run(self, command: str) -> str:
        return self._call("run", command)

    def start(self, command: str) -> str:
        return self._call("start", command).strip()

    def follow(self, task_id: str) -> int:
        crc = 0
        with subprocess.Popen([*self._program, "output", "--follow", task_id], stdout=subprocess.PIPE) as follower:
            assert follower.stdout
            while data := follower.stdout.read(1 << 18):
                crc = zlib.crc32(data, crc)
        return crc

    def converse(self, command: str, lines: list[str]) -> str:
        return self._call("run", "--terminal", "--stdin", command, typed="".join(lines))

    def wait(self, task_id: str) -> str:
        return self._call("wait", "--json", task_id)

    def wait_for(self, task_id: str, pattern: str) -> str:
        return self._call("wait", "--pattern", pattern, task_id)

    def stop(self, task_id: str) -> None:
        self._call("stop", task_id)

    def newest(self, limit: int) -> str:
        return self._call("tasks", "--all", "--limit", str(limit))

    def ask(self, question: str, labels: list[str]) -> str:
        return self._asker.ask(question, labels)

    def answer(self, task_id: str, label: str) -> None:
        self._call("answer", task_id, label)

    def agent(self, prompt: str) -> Answer:
        done = json.loads(self._call("agents", "start", "--json", prompt))
        return Answer(done["task"]["agent"]["agentId"], done["output"]["text"])

    def message(self, agent_id: str, text: str) -> str:
        return self.wait(self._call("agents", "send", agent_id, text).strip())

    def workflow(self, script_path: str) -> str:
        return self._call("workflow", "run", script_path)
