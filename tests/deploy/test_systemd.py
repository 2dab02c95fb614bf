"""The unit, under a real systemd in a container."""

from unittest import TestCase

from support import DEPLOY, attempt, remove, run, until

UNIT = "/etc/systemd/system/sidework.service"


class Systemd(TestCase):
    def setUp(self) -> None:
        options = ["--detach", "--network=none", "--systemd=always", "--cap-add=SYS_ADMIN"]
        self.machine = run(
            "podman",
            "run",
            *options,
            f"--volume={DEPLOY}/systemd/sidework.service:{UNIT}:ro",
            "systemd",
            "/lib/systemd/systemd",
        )
        self.addCleanup(remove, self.machine)
        until("systemd", lambda: self.root("systemctl is-active multi-user.target"))
        self.root("useradd --system --create-home --home-dir /srv/sidework sidework")
        self.root("systemctl enable --now sidework")

    def root(self, command: str) -> str:
        return run("podman", "exec", self.machine, "sh", "-ec", command)

    def sidework(self, *arguments: str) -> str:
        options = ["--user=sidework", "--workdir=/srv/sidework", "--env=SIDEWORK_STATE_DIR=/var/lib/sidework"]
        return run("podman", "exec", *options, self.machine, "sidework", *arguments)

    def show(self, name: str) -> str:
        return self.root(f"systemctl show --value --property={name} sidework")

    def test_the_unit_verifies(self) -> None:
        self.assertEqual(self.root(f"systemd-analyze verify {UNIT} 2>&1"), "")

    def test_a_restart_and_a_crash_leave_tasks_running(self) -> None:
        task_id = self.sidework("start", "until [ -e go ]; do sleep 0.1; done; echo survived")
        for command in "systemctl restart sidework", "systemctl kill --kill-whom=main --signal=KILL sidework":
            before = self.show("MainPID")
            self.root(command)
            until("a new server", lambda before=before: self.show("MainPID") not in (before, "0"))
            until("it to serve", lambda: self.show("SubState") == "running")
        self.root("touch /srv/sidework/go")
        self.sidework("wait", task_id)
        self.assertEqual(self.sidework("output", task_id), "survived")

    def test_a_stop_ends_the_tasks(self) -> None:
        task_id = self.sidework("start", "echo $$; exec sleep 600")
        pid = until("its pid", lambda: self.sidework("output", task_id))
        self.root(f"test -e /proc/{pid}; systemctl stop sidework; test ! -e /proc/{pid}")
        self.assertEqual(self.show("Result"), "success")
        self.root("systemctl start sidework")
        self.assertIn("TASK_STATUS_KILLED", self.sidework("tasks", "--json", task_id))

    def test_a_bad_setting_fails_the_start(self) -> None:
        self.root("mkdir /etc/sidework; echo SIDEWORK_RUNNER_TYPO=1 >/etc/sidework/env")
        self.assertNotEqual(attempt("podman", "exec", self.machine, "systemctl", "restart", "sidework").returncode, 0)
        until("the reason in the journal", lambda: self.root("journalctl --unit=sidework | grep -i typo"))
