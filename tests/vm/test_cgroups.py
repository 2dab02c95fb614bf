"""Memory and process limits on cgroup v2."""

import json
import shlex
import unittest

from machine import Machine

ROOT = "/sys/fs/cgroup"
SLICE = f"{ROOT}/system.slice"
EAT = "dd if=/dev/zero of=/dev/null bs=64M count=1"
# Unlike bash, this shell gives up at the first fork that fails.
FORK = "exec sh -c 'for i in 1 2 3 4 5 6; do sleep 600 & done'"
MEMORY = f"it reached its memory limit of {32 << 20} bytes"
PROCESSES = "it reached its limit of 3 processes"


class Cgroups(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.machine = cls.enterClassContext(Machine())

    def setUp(self):
        self.name = self._testMethodName[-40:]
        self.unit = f"{SLICE}/{self.name}.service"
        self.home = f"/tmp/{self.name}"

    def make_unit(self, delegated):
        """Does what systemd does for a unit with `User=`, and with or without `Delegate=yes`."""
        self.machine.run(f"mkdir -p {self.unit}")
        for parent in ROOT, SLICE:
            self.machine.run(f"echo +memory +pids >{parent}/cgroup.subtree_control")
        if delegated:
            self.machine.run(f"chown sidework {self.unit}/{{,cgroup.procs,cgroup.subtree_control,cgroup.threads}}")

    def serve(self, user, inside, named=None):
        self.enter = f"cd {self.home} && export HOME={self.home} &&"
        self.user = user
        setting = f"SIDEWORK_RUNNER_CGROUP={named}" if named else ""
        self.machine.run(f"mkdir -p {self.home} {inside} && chown {user} {self.home}")
        self.machine.run(f"{self.enter} {setting} serve {user} {inside}")
        self.addCleanup(self.sidework, "shutdown")

    def sidework(self, *arguments):
        as_user = f"setpriv --reuid {self.user}"
        return self.machine.attempt(f"{self.enter} {as_user} sidework {shlex.join(arguments)}")

    def task(self, *arguments):
        _, output = self.sidework("--json", *arguments)
        self.assertIn('"task":', output)
        return json.loads(output)["task"]

    def assert_ending(self, task, status, reason=None):
        self.assertEqual((task["status"], task.get("stopReason")), (f"TASK_STATUS_{status}", reason), task)

    def await_no_task_cgroups(self):
        listing = f"find {ROOT} -name 'sidework-*' | grep ."
        self.machine.attempt(f"for _ in {{1..100}}; do {listing} >/dev/null || break; sleep 0.1; done")
        self.assertEqual(self.machine.attempt(listing)[1], "")

    def check_limits(self, parent):
        both = "--memory", "32MiB", "--processes", "3"
        bystander = self.task("start", *both, "exec sleep 600")
        cgroup = f"{parent}/sidework-{bystander['taskId']}"
        self.assertEqual(self.machine.run(f"cat {cgroup}/cgroup.procs"), str(bystander["process"]["pid"]))
        self.assertEqual(self.machine.run(f"cat {cgroup}/memory.swap.max"), "0")

        self.assert_ending(self.task("run", "--memory", "128MiB", EAT), "COMPLETED")
        self.assert_ending(self.task("run", *both, "exit 1"), "FAILED")
        # On v2 both limits share one cgroup, and the ending must still name the right one.
        for limits in both[:2], both:
            self.assert_ending(self.task("run", *limits, EAT), "FAILED", MEMORY)
        for limits in both[2:], both:
            task = self.task("run", *limits, FORK)
            self.assert_ending(task, "FAILED", PROCESSES)
            self.assertEqual(task["process"]["leftoverProcesses"], 2)
            self.task("stop", task["taskId"])

        self.assert_ending(self.task("tasks", bystander["taskId"]), "RUNNING")
        self.assertEqual(self.task("stop", bystander["taskId"])["status"], "TASK_STATUS_KILLED")
        self.await_no_task_cgroups()

    def check_refusal(self):
        for limit in ("--memory", "32MiB"), ("--processes", "3"):
            code, output = self.sidework("--json", "run", *limit, "touch ran")
            self.assertEqual(code, 125, output)
            self.assertIn("LIMIT_UNENFORCEABLE", output)
        self.assert_ending(self.task("run", "test ! -e ran"), "COMPLETED")
        self.await_no_task_cgroups()

    def test_limits_hold_in_the_root_cgroup(self):
        # As after a boot, so that the runner has to turn the controllers on.
        turn_off = "echo -memory -pids >$cgroup/cgroup.subtree_control || exit"
        self.machine.run(f"for cgroup in $(find {ROOT} -depth -type d); do {turn_off}; done")
        self.serve("root", ROOT)
        self.check_limits(ROOT)

    def test_limits_hold_for_a_user_in_a_delegated_cgroup(self):
        self.make_unit(delegated=True)
        self.serve("sidework", f"{self.unit}/server", named=self.unit)
        self.check_limits(self.unit)

    def test_a_kill_by_an_outer_limit_is_not_blamed_on_the_commands_own(self):
        self.make_unit(delegated=True)
        self.machine.run(f"echo 128M >{self.unit}/memory.max")
        self.serve("sidework", f"{self.unit}/server", named=self.unit)
        task = self.task("run", "--memory", "1GiB", "exec " + EAT.replace("64M", "192M"))
        self.assertIn("oom_kill 1", self.machine.run(f"cat {self.unit}/memory.events"))
        self.assert_ending(task, "FAILED")

    def test_a_unit_without_delegation_refuses(self):
        self.make_unit(delegated=False)
        self.serve("sidework", self.unit)
        self.check_refusal()

    def test_a_named_cgroup_that_is_not_delegated_refuses(self):
        self.make_unit(delegated=False)
        self.serve("sidework", f"{self.unit}/server", named=self.unit)
        self.check_refusal()

    def test_a_delegated_cgroup_that_holds_the_server_refuses(self):
        self.make_unit(delegated=True)
        self.serve("sidework", self.unit, named=self.unit)
        self.check_refusal()

    def test_a_server_outside_the_delegated_cgroup_refuses(self):
        self.make_unit(delegated=True)
        self.serve("sidework", f"{SLICE}/elsewhere.service", named=self.unit)
        self.check_refusal()
