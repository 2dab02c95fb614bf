"""gRPC through the Python package, blocking and with asyncio."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from typing import Any

from host import Answer, Host
from sidework import AsyncClient, Client, v1


class PythonHost(Host):
    """The two clients have the same methods. `_done` gives the result of a call to either."""

    client: Any

    def __init__(self, session: str) -> None:
        self.client = self._done(self._connect(session))
        self._done(self.client.open_session())

    def _connect(self, session: str) -> Any:
        return Client.connect(session_id=session, program=None)

    def _done(self, call: Any) -> Any:
        return call

    def _call(self, method: Any, request: Any) -> Any:
        return self._done(self.client.call(method, request))

    def _begin(self, spec: Any) -> str:
        return str(self._done(self.client.start(spec, run_in_background=True)).task.task_id)

    def close(self) -> None:
        self._done(self.client.close())

    def run(self, command: str) -> str:
        return str(self._done(self.client.start(command)).output.text)

    def start(self, command: str) -> str:
        return self._begin(command)

    def follow(self, task_id: str) -> int:
        crc = 0
        for message in self.client.follow(task_id):
            crc = zlib.crc32(message.data, crc)
        return crc

    def converse(self, command: str, lines: list[str]) -> str:
        task_id = self._begin(v1.ProcessSpec(command=command, terminal=v1.TerminalSize()))
        for line in lines:
            self._call(self.client.tasks.WriteInput, v1.WriteInputRequest(task_id=task_id, data=line.encode()))
        return self.wait(task_id)

    def wait(self, task_id: str) -> str:
        return str(self._done(self.client.wait(task_id)).ended[0].output.text)

    def wait_for(self, task_id: str, pattern: str) -> str:
        return str(self._done(self.client.wait(task_id, pattern=pattern)).matched_line)

    def stop(self, task_id: str) -> None:
        self._done(self.client.stop(task_id))

    def newest(self, limit: int) -> str:
        listed = self._call(self.client.tasks.ListTasks, v1.ListTasksRequest(active_only=False, limit=limit))
        return " ".join(task.task_id for task in listed.tasks)

    def notifications(self) -> str:
        texts: list[str] = []
        self.client.drain_notifications(lambda notification: texts.append(notification.text))
        return "".join(texts)

    def ask(self, question: str, labels: list[str]) -> str:
        options = [v1.QuestionOption(label=label) for label in labels]
        return self._begin(v1.QuestionSpec(items=[v1.QuestionItem(question=question, options=options)]))

    def answer(self, task_id: str, label: str) -> None:
        request = v1.AnswerQuestionRequest(task_id=task_id, answers=[v1.Answer(labels=[label])])
        self._call(self.client.questions.AnswerQuestion, request)

    def report(self, pieces: list[str]) -> str:
        started = self._done(self.client.start(v1.ExternalSpec(kind="job")))
        claim = {"task_id": started.task.task_id, "epoch": started.epoch}
        for piece in pieces:
            self._call(self.client.workers.AppendOutput, v1.AppendOutputRequest(data=piece.encode(), **claim))
        self._call(self.client.workers.SettleTask, v1.SettleTaskRequest(outcome=v1.WORK_OUTCOME_SUCCEEDED, **claim))
        return str(started.task.task_id)

    def agent(self, prompt: str) -> Answer:
        done = self._done(self.client.start(v1.AgentSpec(prompt=prompt)))
        return Answer(done.task.agent.agent_id, done.output.text)

    def message(self, agent_id: str, text: str) -> str:
        sent = self._call(self.client.agents.SendMessage, v1.SendMessageRequest(agent_id=agent_id, message=text))
        return self.wait(sent.task.task_id)

    def workflow(self, script_path: str) -> str:
        return self.wait(self._begin(v1.WorkflowSpec(script_path=script_path)))

    def tool(self, name: str, arguments: dict[str, Any]) -> str:
        return str(self._done(self.client.call_tool(name, arguments)).text)


class AsyncioHost(PythonHost):
    def __init__(self, session: str) -> None:
        self._loop = asyncio.new_event_loop()
        super().__init__(session)

    def _connect(self, session: str) -> Any:
        return AsyncClient.connect(session_id=session, program=None)

    def _done(self, call: Any) -> Any:
        return self._loop.run_until_complete(call)

    def close(self) -> None:
        super().close()
        self._loop.close()

    def follow(self, task_id: str) -> int:
        async def read(messages: AsyncIterator[v1.FollowOutputResponse]) -> int:
            crc = 0
            async for message in messages:
                crc = zlib.crc32(message.data, crc)
            return crc

        return int(self._done(read(self.client.follow(task_id))))

    def notifications(self) -> str:
        texts: list[str] = []

        async def keep(notification: v1.Notification) -> None:
            texts.append(notification.text)

        self._done(self.client.drain_notifications(keep))
        return "".join(texts)
