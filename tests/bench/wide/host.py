"""What the features ask of an interface."""

from typing import Any, NamedTuple


class NotOffered(Exception):
    """The interface has no way to do this."""


class Answer(NamedTuple):
    agent_id: str
    text: str


class Host:
    """One interface, in a session of its own whose workspace is the current folder.

    A text that it returns contains the result, and may have the interface's own words around that.
    """

    def close(self) -> None:
        pass

    def run(self, command: str) -> str:
        raise NotOffered

    def start(self, command: str) -> str:
        """Gives the id of a background task."""
        raise NotOffered

    def follow(self, task_id: str) -> int:
        """Gives the CRC-32 of the whole output."""
        raise NotOffered

    def converse(self, command: str, lines: list[str]) -> str:
        """Types the lines into the command's terminal, and gives its output."""
        raise NotOffered

    def wait(self, task_id: str) -> str:
        raise NotOffered

    def wait_for(self, task_id: str, pattern: str) -> str:
        raise NotOffered

    def stop(self, task_id: str) -> None:
        raise NotOffered

    def newest(self, limit: int) -> str:
        """Lists the tasks, ended ones included."""
        raise NotOffered

    def notifications(self) -> str:
        """Receives and acknowledges all that are waiting."""
        raise NotOffered

    def ask(self, question: str, labels: list[str]) -> str:
        """Gives the id of a background question."""
        raise NotOffered

    def answer(self, task_id: str, label: str) -> None:
        """`label` is always the question's last."""
        raise NotOffered

    def report(self, pieces: list[str]) -> str:
        """Registers an external task, appends each piece and settles it. Gives its id."""
        raise NotOffered

    def agent(self, prompt: str) -> Answer:
        raise NotOffered

    def message(self, agent_id: str, text: str) -> str:
        """Gives the answer of the turn that reads it."""
        raise NotOffered

    def workflow(self, script_path: str) -> str:
        raise NotOffered

    def tool(self, name: str, arguments: dict[str, Any]) -> str:
        raise NotOffered
