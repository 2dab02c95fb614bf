"""The image by itself."""

from unittest import TestCase

from support import DEPLOY, attempt, await_health, healthy, remove, run


class Image(TestCase):
    def start(self, *arguments: str) -> str:
        container = run("podman", "run", "--detach", "--network=none", *arguments)
        self.addCleanup(remove, container)
        return container

    def test_the_dockerfiles_pass_hadolint(self) -> None:
        run("hadolint", DEPLOY / "Dockerfile", DEPLOY / "runner.Dockerfile")

    def test_commands_are_not_root_whoever_the_server_is(self) -> None:
        for options in [], ["--user=0:0"]:
            with self.subTest(options):
                container = self.start(*options, "sidework")
                await_health(container)
                self.assertEqual(run("podman", "exec", container, "sidework", "run", "id -u; id -G"), "10001\n10001")

    def test_sigterm_stops_the_tasks_and_ends_the_container(self) -> None:
        container = self.start("sidework")
        await_health(container)
        task_id = run("podman", "exec", container, "sidework", "start", "sleep 600")
        run("podman", "stop", "--time=60", container)
        self.assertEqual(run("podman", "wait", container), "0")
        run("podman", "start", container)
        await_health(container)
        self.assertIn("killed", attempt("podman", "exec", container, "sidework", "wait", task_id).stdout)

    def test_the_static_binary_finds_a_name_whatever_modules_the_system_asks_for(self) -> None:
        container = self.start("--user=0:0", "sidework")
        await_health(container)
        line = "echo 'hosts: absent' >/etc/nsswitch.conf; "
        line += "SIDEWORK_TOKEN=$(sidework token) SIDEWORK_ADDR=localhost:7433 sidework run 'echo found'"
        self.assertEqual(run("podman", "exec", container, "sh", "-c", line), "found")

    def test_a_container_without_a_server_is_unhealthy(self) -> None:
        container = self.start("--entrypoint=sleep", "sidework", "600")
        self.assertFalse(healthy(container))

    def test_a_bad_setting_ends_the_container(self) -> None:
        done = attempt("podman", "run", "--rm", "--network=none", "--env=SIDEWORK_RUNNER_TYPO=1", "sidework")
        self.assertNotEqual(done.returncode, 0)
        self.assertIn("typo", done.stderr.lower())
