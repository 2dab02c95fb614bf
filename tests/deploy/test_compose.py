"""The compose file, through Docker's own client on podman's API."""

import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import TestCase, addModuleCleanup

from provider import Call, stream

from support import DEPLOY, SCRATCH, Api, attempt, await_health, healthy, processes, run, until

SERVICES = ["coordinator", "subagent", "runner"]
KEY = "sk-only-for-the-subagent-service"
# An address of the tests' own network namespace, which containers reach through their gateway.
PROVIDER = "192.0.2.1"


class Model(BaseHTTPRequestHandler):
    """Has a command run, and answers with its result and the number of user messages."""

    def do_POST(self) -> None:
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        if self.headers["Authorization"] != f"Bearer {KEY}":
            return self.send_error(401)
        reply = Call("Bash", {"command": "echo uid $(id -u) in $PWD"})
        if messages[-1]["role"] == "tool":
            results = sum(message["role"] == "tool" for message in messages)
            reply = f"result {results}: {messages[-1]['content']}"
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(stream(reply, f"call_{len(messages)}"))

    def log_message(self, format: str, *args: object) -> None:
        pass


def setUpModule() -> None:
    # It would only complain that there is no systemd to time the health checks; real errors reach the client.
    serve = ["podman", "system", "service", "--time=0", os.environ["DOCKER_HOST"]]
    engine = subprocess.Popen(serve, stderr=subprocess.DEVNULL)
    addModuleCleanup(engine.wait)
    addModuleCleanup(engine.terminate)
    until("podman's API", lambda: run("docker", "version"))

    run("ip", "address", "add", PROVIDER, "dev", "lo")
    model = ThreadingHTTPServer((PROVIDER, 8080), Model)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    addModuleCleanup(model.server_close)
    addModuleCleanup(model.shutdown)

    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "COMPOSE_", "OPENAI_"))]:
        del os.environ[name]
    os.environ.update(OPENAI_API_KEY=KEY, OPENAI_BASE_URL=f"http://{PROVIDER}:8080/v1", OPENAI_MODEL="scripted")
    # Neither a developer's own deployment nor its .env and override files take part.
    os.environ.update(COMPOSE_PROJECT_NAME="test", COMPOSE_FILE=f"{DEPLOY}/compose.yaml", COMPOSE_DISABLE_ENV_FILE="1")


def compose(*arguments: str, env: dict[str, str] | None = None) -> str:
    return run("docker", "compose", *arguments, env=env)


def container(service: str) -> str:
    return f"test-{service}-1"


def inside(service: str, command: str) -> str:
    return run("podman", "exec", container(service), "sh", "-ec", command)


def up(*arguments: str, env: dict[str, str] | None = None) -> None:
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(compose, "up", "--wait", *arguments, env=env)
        while not waiting.done():
            for service in SERVICES:
                healthy(container(service))
            wait([waiting], timeout=0.5)
        waiting.result()
    await_health(*map(container, SERVICES))


def down() -> None:
    compose("down", "--volumes")


def authority() -> str:
    return compose("exec", "coordinator", "cat", "/etc/sidework/public/ca.crt")


class Deployed(TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.addClassCleanup(down)
        up()
        cls.api = Api(SCRATCH / "ca.crt", compose("exec", "coordinator", "sidework", "token", "issue", "--role=host"))
        cls.api.ca.write_text(authority())


class Access(Deployed):
    def test_a_command_runs_in_the_workspace_as_a_plain_user(self) -> None:
        self.assertEqual(self.api.shell("id -u; id -G; touch made && pwd"), "10001\n10001\n/workspace")
        status = self.api.shell("grep -E '^(CapPrm|CapEff|NoNewPrivs)' /proc/self/status").split()
        self.assertEqual(status, ["CapPrm:", "0" * 16, "CapEff:", "0" * 16, "NoNewPrivs:", "1"])
        self.assertEqual(
            [inside(service, "find /workspace -name made") for service in SERVICES], ["", "", "/workspace/made"]
        )

    def test_a_subagent_asks_the_provider_and_runs_a_command(self) -> None:
        reply = self.api("TaskService/StartTask", run_in_background=False, agent={"prompt": "Look around."})
        self.assertIn("result 1: uid 10001 in /workspace", reply["output"]["text"])

    def test_a_subagent_works_in_a_worktree(self) -> None:
        self.api.shell("git init -q repo && git -C repo -c user.name=a -c user.email=a@b commit -q --allow-empty -m a")
        agent = {"prompt": "Look around.", "isolation": "worktree", "cwd": "/workspace/repo"}
        reply = self.api("TaskService/StartTask", run_in_background=False, agent=agent)
        self.assertIn("uid 10001 in /workspace/.sidework/worktrees/", reply["output"]["text"])

    def test_the_command_line_connects_over_tls(self) -> None:
        env = {"SIDEWORK_ADDR": "127.0.0.1:7433", "SIDEWORK_CA": str(self.api.ca), "SIDEWORK_TOKEN": self.api.token}
        self.assertEqual(run(SCRATCH / "sidework", "run", "echo hello", env=env), "hello")

    def test_the_public_port_needs_tls_and_a_token(self) -> None:
        with self.assertRaisesRegex(AssertionError, "Unauthenticated"):
            Api(self.api.ca, "guess").shell("true")
        check = ["-connect-timeout=2", "127.0.0.1:7433", "list"]
        token = ["-H", f"authorization: Bearer {self.api.token}"]
        run("grpcurl", "-cacert", self.api.ca, *token, *check)
        self.assertNotEqual(attempt("grpcurl", "-plaintext", *token, *check).returncode, 0)

    def test_only_the_public_port_is_published_and_only_on_loopback(self) -> None:
        published = [run("podman", "port", container(service)) for service in SERVICES]
        self.assertEqual(published, ["7433/tcp -> 127.0.0.1:7433", "", ""])

    def test_only_the_subagent_container_has_the_provider_key(self) -> None:
        holders = [service for service in ["certs", *SERVICES] if KEY in run("podman", "inspect", container(service))]
        self.assertEqual(holders, ["subagent"])

    def test_the_runner_shares_no_network_with_the_subagent_service(self) -> None:
        found = self.api.shell("for name in coordinator subagent; do getent hosts $name >/dev/null && echo $name; done")
        self.assertEqual(found, "coordinator")

    def test_each_service_has_only_its_own_keys(self) -> None:
        def keys(service: str) -> list[str]:
            search = r"find / \( -path /proc -o -path /sys \) -prune -o -name '*.key' -print 2>/dev/null | sort"
            return inside(service, search).split()

        own = "/etc/sidework/tls/tls.key"
        self.assertEqual([keys(service) for service in SERVICES], [["/etc/sidework/public/tls.key", own], [own], [own]])
        self.assertEqual(len({inside(service, f"sha256sum {own}") for service in SERVICES}), 3)

    def test_capabilities_are_dropped(self) -> None:
        bounds = [int(inside(service, "grep CapBnd /proc/1/status").split()[1], 16) for service in SERVICES]
        chown, kill, setgid, setuid = (1 << bit for bit in (0, 5, 6, 7))
        self.assertEqual(bounds, [0, 0, chown | kill | setgid | setuid])

    def test_commands_and_file_tools_cannot_reach_the_runners_files(self) -> None:
        task_id = self.api.start("echo output; sleep 600")
        files = f"/var/lib/runner/commands/{task_id}"
        for path in (
            "/etc/sidework/tls/tls.key",
            f"{files}.record",
            f"{files}.log",
            "/var/lib/runner/runner-id",
        ):
            with self.subTest(path):
                inside("runner", f"test -s {path}")
                self.assertIn("Permission denied", self.api.shell(f"cat {path}"))
                self.api.shell(f"ln -sf {path} link")
                for name in path, "/workspace/link":
                    self.assertRegex(self.api.tool("Read", file_path=name), "Permission denied|outside")
                    self.assertRegex(self.api.tool("Write", file_path=name, content=""), "denied|outside|Read-only")
                inside("runner", f"test -s {path}")

    def test_file_tools_act_as_the_commands_user(self) -> None:
        self.api.tool("Write", file_path="new/file", content="text")
        self.assertEqual(self.api.shell("stat -c %u:%g new new/file"), "10001:10001\n10001:10001")
        # Inside the workspace, only the user stands between a tool and this file.
        self.api.shell("mkdir -m 777 shared")
        inside("runner", "umask 077; echo hidden >/workspace/shared/roots")
        self.assertIn("Permission denied", self.api.tool("Read", file_path="shared/roots"))
        self.assertNotIn("hidden", self.api.tool("Grep", pattern="hid+en", path="shared", output_mode="content"))

    def test_a_command_cannot_signal_its_keeper_but_can_be_stopped(self) -> None:
        self.assertIn("not permitted", self.api.shell("kill -0 $PPID"))
        task_id = self.api.start("trap '' TERM; setsid sleep 601 & wait")
        until("its child", lambda: "sleep 601" in [each.command for each in processes(container("runner"))])
        self.api("TaskService/StopTask", task_id=task_id)
        self.assertEqual(self.api.ending(task_id)[0], "KILLED")
        self.assertNotIn("sleep 601", [each.command for each in processes(container("runner"))])


class Faults(Deployed):
    def test_a_command_outlives_each_services_process(self) -> None:
        task_id = self.api.start("until [ -e go ]; do sleep 0.1; done; echo survived")
        for service in SERVICES:

            def pids(service: str = service) -> list[int]:
                children = (each for each in processes(container(service)) if each.parent == 1)
                return [each.pid for each in children if f"serve {service}" in each.command]

            [before] = pids()
            inside(service, f"kill -9 {before}")
            until(f"a new {service}", lambda before=before, pids=pids: set(pids()) - {before})
            await_health(*map(container, SERVICES))
        self.api.shell("touch go")
        self.assertEqual(self.api.ending(task_id), ("COMPLETED", "started\nsurvived"))
        # The old runner's keeper is an orphan, which only process 1 can reap.
        for service in SERVICES:
            until("no zombie", lambda service=service: all(each.state != "Z" for each in processes(container(service))))

    def test_process_1_reaps_an_orphan(self) -> None:
        pid = int(inside("runner", "sleep 600 >/dev/null 2>&1 & echo $!"))
        self.assertIn((pid, 1), [(each.pid, each.parent) for each in processes(container("runner"))])
        inside("runner", f"kill {pid}")
        until("it to be reaped", lambda: inside("runner", f"test -e /proc/{pid} || echo gone"))

    def test_replacing_the_runner_loses_the_task_and_keeps_its_log(self) -> None:
        task_id = self.api.start("sleep 600")
        up("--force-recreate", "--no-deps", "runner")
        self.assertEqual(self.api.ending(task_id), ("LOST", "started"))
        self.assertEqual(self.api.shell("echo again"), "again")

    def test_the_runner_is_unhealthy_without_a_coordinator_and_its_commands_go_on(self) -> None:
        task_id = self.api.start("until [ -e back ]; do sleep 0.1; done")
        compose("stop", "coordinator")
        self.assertEqual(run("podman", "wait", container("coordinator")), "0")
        until("the runner to be unhealthy", lambda: not healthy(container("runner")))
        # Its liveness probe relies on this.
        self.assertTrue(healthy(container("subagent")))
        up("--force-recreate", "coordinator", "subagent")
        self.api.shell("touch back")
        self.assertEqual(self.api.ending(task_id)[0], "COMPLETED")

    def test_renewed_certificates_keep_the_authority(self) -> None:
        def fingerprints() -> set[str]:
            return {inside(service, "sha256sum /etc/sidework/tls/tls.crt") for service in SERVICES}

        before = fingerprints()
        compose("run", "--rm", "certs", "--renew", "--host", "sidework.example")
        compose("restart", *SERVICES)
        await_health(*map(container, SERVICES))
        self.assertFalse(before & fingerprints())
        self.assertEqual(self.api.shell("echo renewed"), "renewed")
        options = ["-cacert", self.api.ca, "-H", f"authorization: Bearer {self.api.token}"]
        run("grpcurl", *options, "-servername=sidework.example", "127.0.0.1:7433", "list")


class Backup(Deployed):
    def test_a_backup_restores_into_new_volumes(self) -> None:
        ended, running = self.api.start("echo kept"), self.api.start("touch ran; sleep 600")
        self.api.ending(ended)
        turn = self.api("TaskService/StartTask", run_in_background=False, agent={"prompt": "Look around."})["task"]
        run(DEPLOY / "state", "backup", SCRATCH / "backup")
        refused = attempt(DEPLOY / "state", "restore", SCRATCH / "backup")
        self.assertNotEqual(refused.returncode, 0)
        self.assertIn("not empty", refused.stderr)
        self.assertEqual(self.api.shell("echo unharmed"), "unharmed")

        down()
        run(DEPLOY / "state", "restore", SCRATCH / "backup")
        up()
        self.api.ca.write_text(authority())
        self.assertEqual(self.api.ending(ended), ("COMPLETED", "started\nkept"))
        self.assertEqual(self.api.ending(running), ("LOST", "started"))
        self.assertEqual(self.api.shell("find . -name ran"), "")
        sent = self.api("AgentService/SendMessage", agent_id=turn["agent"]["agentId"], message="Again.")
        self.assertIn("result 2", self.api.ending(sent["task"]["taskId"])[1])


class Toolchain(Deployed):
    def test_the_binary_makes_a_runner_of_an_image_without_a_c_library(self) -> None:
        up(env={"RUNNER_IMAGE": "busybox-runner"})
        # It has looked the coordinator up by name, or it would not have joined.
        self.assertEqual(self.api.shell("id -u; echo $HOME; ls /bin/busybox"), "10001\n/workspace\n/bin/busybox")
        self.api.tool("Write", file_path="file", content="text")
        self.assertEqual(self.api.shell("stat -c %u file"), "10001")
