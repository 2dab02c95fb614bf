"""The installed Python package against the real binary."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from conftest import until
from sidework import AsyncClient, Client, _retry, errors, local_env, v1
from sidework.v1 import admin_service_pb2_grpc, task_service_pb2_grpc, tool_service_pb2_grpc

GATED = "echo once >>runs; echo before; until [ -e go ]; do sleep 0.02; done; echo after"
RUNS, GO = Path("runs"), Path("go")


@pytest.fixture
def client():
    with Client.connect(session_id="test") as client:
        client.open_session()
        yield client


def background(work):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


def all_tasks(client):
    return client.call(client.tasks.ListTasks, v1.ListTasksRequest(active_only=False, include_foreground=True)).tasks


def waiting(client):
    return client.call(client.sessions.ListNotifications, v1.ListNotificationsRequest()).notifications


def assert_aborted(client):
    [task] = all_tasks(client)
    assert (task.status, task.stop_reason) == (v1.TASK_STATUS_KILLED, "aborted by the host")
    assert not waiting(client)


def in_asyncio(work):
    async def main():
        async with await AsyncClient.connect(session_id="test") as client:
            return await work(client)

    return asyncio.run(main())


def test_a_command_gets_the_callers_folder_and_environment(tmp_path, monkeypatch):
    client = Client.connect(session_id="test")
    (tmp_path / "sub").mkdir()
    monkeypatch.setenv("LATER", "than the server")
    done = client.start('echo "$PWD $LATER"; exit 3', timeout=20, description="look")
    assert (done.output.text, done.task.process.exit_code) == (f"{tmp_path} than the server\n", 3)
    assert done.task.session_id == "test"
    client.open_session("sub")
    assert client.start(v1.ProcessSpec(argv=["pwd"])).output.text == f"{tmp_path}/sub\n"
    client.close()


def test_secrets_are_not_sent(monkeypatch):
    withheld = dict.fromkeys(["OPENAI_API_KEY", "npm_config__authToken", "PGPASSWORD", "MYSQL_PWD", "SIDEWORK_X"], "x")
    withheld |= {"DATABASE_URL": "postgres://app:hunter2@db/app", "NOT_TEXT": "\udcff"}
    kept = dict.fromkeys(["PWD", "SSH_AUTH_SOCK", "TOKENIZERS_PARALLELISM", "KEYBOARD", "GIT_CONFIG_KEY_0"], "x")
    kept |= {"READ_URL": "postgres://app@db:5432/app", "SOME_PROXY": "http://me:word@proxy"}
    for name, value in (withheld | kept).items():
        monkeypatch.setenv(name, value)
    assert {name: value for name, value in local_env().items() if name in withheld | kept} == kept


def test_clients_that_start_at_once_share_one_server(server):
    def start(_):
        with Client.connect() as client:
            return client.start("true", request_id="same").task.task_id

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(start, range(4)))) == 1
    until(lambda: sum("--supervised" not in argv for argv in server.processes().values()) == 1)


def test_a_server_that_cannot_start_says_why(monkeypatch):
    with pytest.raises(errors.UnavailableError, match="no server answers"):
        Client.connect(program=None)
    with pytest.raises(errors.UnavailableError, match="cannot start"):
        Client.connect(program="./missing")
    Path("bad.toml").write_text("nonsense = 1")
    monkeypatch.setenv("SIDEWORK_CONFIG", "bad.toml")
    with pytest.raises(errors.UnavailableError, match="nonsense"):
        Client.connect()


def test_a_server_started_on_demand_is_not_the_clients_descendant(client, server):
    def lineage(pid):
        while pid:
            yield pid
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])

    assert server.processes()
    for pid, argv in server.processes().items():
        assert os.getpid() not in lineage(pid) and os.getsid(pid) != os.getsid(0) and "-c" not in argv
    assert client.start("kill -INT $$; echo ignored").task.process.signal == signal.SIGINT


def test_an_address_needs_its_token(server, monkeypatch):
    serving, address = server.listen()
    monkeypatch.setenv("SIDEWORK_ADDR", address)
    with Client.connect(token="wrong") as client, pytest.raises(errors.UnauthenticatedError):
        client.start("true")
    monkeypatch.setenv("SIDEWORK_TOKEN", (server.state / "token").read_text())
    monkeypatch.setenv("MINE", "mine")
    with Client.connect() as client:
        assert client.start('echo "$PWD $MINE"').output.text == "/ \n"
    assert in_asyncio(lambda client: client.start("echo hi")).output.text == "hi\n"
    serving.terminate()
    serving.wait()
    with Client.connect(patience=0.2) as client, pytest.raises(errors.UnavailableError):
        client.start("true")


@pytest.mark.parametrize("error", [errors.StoreUnavailableError, errors.UnavailableError])
def test_slow_failures_of_the_store_are_one_outage_but_long_calls_are_not(error, monkeypatch):
    monkeypatch.setattr(_retry, "time", SimpleNamespace(monotonic=count(step=40).__next__))
    outage = _retry.Outage(patience=30)
    outage.pause_after(error("away"))
    if error is errors.StoreUnavailableError:
        with pytest.raises(error):
            outage.pause_after(error("away"))
    else:
        assert outage.pause_after(error("away")) < 1


@pytest.fixture
def tls(server, monkeypatch):
    """Starts a server with a certificate from certs/ca.crt, and gives its address. `other` is another authority."""

    def listen(host="127.0.0.1"):
        for folder in ("certs", "other"):
            subprocess.run(["sidework", "certs", folder], check=True)
        public = Path("certs/public").absolute()
        _, address = server.listen(
            host, SIDEWORK_SERVER_TLS_CERT=f"{public}/tls.crt", SIDEWORK_SERVER_TLS_KEY=f"{public}/tls.key"
        )
        monkeypatch.setenv("SIDEWORK_TOKEN", (server.state / "token").read_text())
        return address

    return listen


def echo(**options):
    with Client.connect(**options) as client:
        return client.start("echo hi").output.text


def test_tls_trusts_the_given_authority_or_else_the_systems(tls, monkeypatch):
    address = tls()
    for form in (address, f"https://{address}", f"https://{address.replace('127.0.0.1', 'localhost')}/"):
        assert echo(address=form, ca=Path("certs/ca.crt")) == "hi\n"
    monkeypatch.setenv("SSL_CERT_FILE", "certs/ca.crt")
    assert echo(address=f"https://{address}") == "hi\n"
    monkeypatch.setenv("SSL_CERT_FILE", "other/ca.crt")
    monkeypatch.setenv("SIDEWORK_ADDR", address)
    monkeypatch.setenv("SIDEWORK_CA", "certs/ca.crt")
    assert in_asyncio(lambda client: client.start("echo hi")).output.text == "hi\n"


def test_tls_refuses_what_it_cannot_trust(tls, monkeypatch):
    address = tls()
    with pytest.raises(errors.UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
        echo(address=f"https://{address}", patience=0.2)
    monkeypatch.setenv("SSL_CERT_FILE", "certs/ca.crt")
    with pytest.raises(errors.UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
        echo(address=address, ca="other/ca.crt", patience=0.2)
    for bad in ("missing", "certs/ca.key"):
        with pytest.raises(errors.InvalidArgumentError, match=bad):
            echo(address=address, ca=bad)


def test_tls_refuses_a_certificate_for_another_host(tls):
    with pytest.raises(errors.UnavailableError, match=r"(?i)hostname|peer name"):
        echo(address=tls("127.0.0.2"), ca="certs/ca.crt", patience=0.2)


def test_a_token_works_until_it_is_revoked(server):
    _, address = server.listen()
    with Client.connect() as owner:
        issued = owner.call(owner.admin.IssueToken, v1.IssueTokenRequest(role=v1.ROLE_HOST))
        assert echo(address=address, token=issued.secret) == "hi\n"
        with Client.connect(address=address, token=issued.secret) as host, pytest.raises(errors.NotPermittedError):
            host.call(host.admin.ListTokens, v1.ListTokensRequest())
        owner.call(owner.admin.RevokeToken, v1.RevokeTokenRequest(token_id=issued.token.token_id))
    with pytest.raises(errors.UnauthenticatedError):
        echo(address=address, token=issued.secret)


def test_a_session_goes_to_a_runner_with_its_labels(monkeypatch):
    monkeypatch.setenv("SIDEWORK_RUNNER_LABELS", "os=linux")
    with Client.connect(session_id="here") as client:
        session = client.open_session(runner_labels={"os": "linux"}).session
        [runner] = client.call(client.admin.ListRunners, v1.ListRunnersRequest()).runners
        assert (session.runner_id, session.runner_labels) == (runner.runner_id, {"os": "linux"})
    with pytest.raises(errors.NoRunnerError):
        in_asyncio(lambda client: client.open_session(runner_labels={"os": "plan9"}))


def test_errors_are_typed(client):
    with pytest.raises(errors.TaskNotFoundError, match=r"^TASK_NOT_FOUND: [^:]*bash-00000000") as caught:
        client.stop("bash-00000000")
    assert (caught.value.reason, caught.value.code) == ("TASK_NOT_FOUND", grpc.StatusCode.NOT_FOUND)
    with pytest.raises(errors.TaskNotFoundError):
        next(client.follow("bash-00000000"))
    client.start("true", request_id="one")
    with pytest.raises(errors.RequestConflictError), client.run("false", request_id="one") as events:
        next(events)
    with pytest.raises(errors.WorkspaceMissingError):
        in_asyncio(lambda client: client.open_session("missing"))
    assert client.call_tool("Bash", {}).is_error


CALLS = {
    "start": lambda client: client.start(GATED),
    "call_tool": lambda client: client.call_tool("Bash", {"command": GATED}),
}


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_outlives_the_coordinator(client, server, call, asynchronous):
    result = background(lambda: in_asyncio(CALLS[call]) if asynchronous else CALLS[call](client))
    until(RUNS.exists)
    server.kill_coordinator()
    GO.touch()
    response = result.result(30)
    assert "before\nafter" in (response.output.text if call == "start" else response.text)
    assert RUNS.read_text() == "once\n"


@pytest.mark.parametrize("how", ["run", "follow", "asyncio"])
def test_a_stream_outlives_the_coordinator(client, server, how):
    seen = []

    def see(event):
        seen.append(event)
        if event.data == b"before\n":
            server.kill_coordinator()
            GO.touch()

    async def run(client):
        async with client.run(GATED) as events:
            async for event in events:
                see(event)

    if how == "asyncio":
        in_asyncio(run)
    elif how == "run":
        with client.run(GATED) as events:
            list(map(see, events))
    else:
        list(map(see, client.follow(client.start(GATED, run_in_background=True).task.task_id)))
    assert b"".join(event.data for event in seen) == b"before\nafter\n"
    statuses = [event.task.status for event in seen if event.HasField("task")]
    assert statuses == [v1.TASK_STATUS_RUNNING] * (how != "follow") + [v1.TASK_STATUS_COMPLETED]
    assert RUNS.read_text() == "once\n"


def test_waits(client, server):
    task_id = client.start(GATED, run_in_background=True).task.task_id
    assert client.wait(task_id, pattern="^bef").matched_line == "before"
    assert client.wait(task_id, timeout=0.05).outcome == v1.WAIT_OUTCOME_TIMED_OUT
    result = background(lambda: client.wait(task_id))
    server.kill_coordinator()
    GO.touch()
    assert [ended.output.text for ended in result.result(30).ended] == ["before\nafter\n"]
    assert not waiting(client)


@pytest.mark.parametrize(
    "code",
    ["c.start(GATED)", "c.call_tool('Bash', {'command': GATED})", "with c.run(GATED) as events: list(events)"],
)
def test_ctrl_c_stops_the_task(client, code):
    # A shell that runs this suite in the background leaves SIGINT ignored.
    setup = "import signal, sidework; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script = f"{setup}\nGATED = {GATED!r}\nc = sidework.Client.connect(session_id='test')\n{code}"
    host = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)
    until(RUNS.exists)
    host.send_signal(signal.SIGINT)
    assert host.communicate(timeout=20)[1].endswith("KeyboardInterrupt\n")
    assert_aborted(client)


def test_leaving_a_run_stops_the_task(client):
    with client.run(GATED) as events:
        next(events)
    assert_aborted(client)


@pytest.mark.parametrize("call", [*CALLS, "run"])
def test_cancelling_stops_the_task(client, call):
    async def run(client):
        async with client.run(GATED) as events:
            return [event async for event in events]

    async def cancel(client):
        task = asyncio.create_task(CALLS.get(call, run)(client))
        await asyncio.to_thread(until, RUNS.exists)
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()

    in_asyncio(cancel)
    assert_aborted(client)


def test_cancelling_while_the_server_is_down_does_not_wait_to_send_the_command(server):
    async def cancel(client):
        await asyncio.to_thread(server.shut_down)
        task = asyncio.create_task(client.start(GATED))
        # The pause between two tries is the one moment at which it is known that nothing was sent.
        client._sleep = lambda _: (task.cancel(), asyncio.sleep(10))[1]
        await asyncio.wait([task], timeout=10)
        assert task.cancelled()

    in_asyncio(cancel)


class Refused(Exception):
    pass


def test_a_notification_comes_again_until_it_is_handled(client):
    task_id = client.start("echo done", run_in_background=True).task.task_id
    seen = []

    def refuse(notification):
        seen.append(notification.id)
        raise Refused

    async def refuse_later(notification):
        refuse(notification)

    with pytest.raises(Refused):
        client.handle_notifications(refuse)
    with pytest.raises(Refused):
        in_asyncio(lambda client: client.handle_notifications(refuse_later))
    client.drain_notifications(lambda notification: seen.append(notification.id))
    assert seen == [f"task:{task_id}:completed"] * 3
    assert not waiting(client)


def test_draining_passes_over_an_ending_that_the_handler_has_taken(client):
    ids, seen = [], []
    for _ in range(3):
        ids.append(client.start("true", run_in_background=True).task.task_id)
        client.wait(ids[-1], peek=True)
    client.drain_notifications(lambda notification: (seen.append(notification.task.task_id), client.wait(ids[1])))
    assert seen == [ids[0], ids[2]]


def test_notifications_outlive_the_coordinator(client, server):
    ids = [client.start(command, run_in_background=True).task.task_id for command in ["true", GATED]]
    seen = []
    watcher = background(
        lambda: client.handle_notifications(lambda notification: seen.append(notification.task.task_id))
    )
    until(lambda: seen and not waiting(client))
    server.kill_coordinator()
    GO.touch()
    until(lambda: len(seen) > 1 and not waiting(client))
    client.close()
    assert isinstance(watcher.exception(10), RuntimeError)
    assert seen == ids


def test_long_calls_are_repeated_and_input_and_tokens_are_not():
    """The real server takes 600 s to answer like this, so a stand-in does."""
    seen = []
    running, done = (v1.Task(task_id="b", status=status) for status in (v1.TASK_STATUS_RUNNING, v1.TASK_STATUS_FAILED))

    def first(request):
        seen.append(request)
        return len(seen) % 2 == 1

    class Slow(
        task_service_pb2_grpc.TaskServiceServicer,
        tool_service_pb2_grpc.ToolServiceServicer,
        admin_service_pb2_grpc.AdminServiceServicer,
    ):
        def StartTask(self, request, _):
            return v1.StartTaskResponse(task=running if first(request) else done)

        def CallTool(self, request, _):
            return v1.CallToolResponse(pending=first(request))

        def WaitFor(self, request, _):
            if first(request):
                ended = [v1.EndedTask(task=v1.Task(task_id="a"))]
                return v1.WaitForResponse(outcome=v1.WAIT_OUTCOME_TIMED_OUT, ended=ended, running=[running])
            return v1.WaitForResponse(outcome=v1.WAIT_OUTCOME_ENDED, ended=[v1.EndedTask(task=done)])

        def WriteInput(self, request, context):
            seen.append(request)
            context.abort(grpc.StatusCode.UNAVAILABLE, "cut")

        IssueToken = WriteInput

    stand_in = grpc.server(ThreadPoolExecutor(1))
    task_service_pb2_grpc.add_TaskServiceServicer_to_server(Slow(), stand_in)
    tool_service_pb2_grpc.add_ToolServiceServicer_to_server(Slow(), stand_in)
    admin_service_pb2_grpc.add_AdminServiceServicer_to_server(Slow(), stand_in)
    port = stand_in.add_insecure_port("127.0.0.1:0")
    stand_in.start()
    with Client.connect(address=f"127.0.0.1:{port}") as client:
        assert client.start("x").task == done
        assert not client.call_tool("Bash", {}).pending
        assert [ended.task.task_id for ended in client.wait("a", "b", all=True).ended] == ["a", "b"]
        with pytest.raises(errors.UnavailableError):
            client.call(client.tasks.WriteInput, v1.WriteInputRequest())
        with pytest.raises(errors.UnavailableError):
            client.call(client.admin.IssueToken, v1.IssueTokenRequest())
    stand_in.stop(None).wait()
    start, start_again, tool, tool_again, wait, wait_again, _, _ = seen
    assert start.request_id and start == start_again and tool.request_id and tool == tool_again
    assert wait_again.task_ids == ["b"] and wait_again.request_id not in ("", wait.request_id)
