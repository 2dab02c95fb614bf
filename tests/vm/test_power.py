"""What a call acknowledged survives the loss of the page cache, and a reboot runs nothing again."""

import json
import subprocess
import unittest
from collections import Counter

from machine import SCRATCH, Machine

RUNNING, LOST = "TASK_STATUS_RUNNING", "TASK_STATUS_LOST"

# How much reaches the disk without sidework's syncs decides which records the next runner finds.
NO_WRITEBACK = "sysctl -w vm.dirty_writeback_centisecs=0"
EAGER_WRITEBACK = "sysctl -w vm.dirty_writeback_centisecs=10 vm.dirty_expire_centisecs=10"


def ending(task):
    # A foreground task whose caller died in the cut moves to the background later, even if it has ended.
    return {key: value for key, value in task.items() if not key.startswith("background")}


class PowerCuts(unittest.TestCase):
    def setUp(self):
        self.disk = SCRATCH / f"{self._testMethodName}.img"
        subprocess.run(["mke2fs", "-q", "-t", "ext4", "-b", "4096", self.disk, "256M"], check=True, capture_output=True)
        self.told = {}
        self.runs = Counter()

    def serve(self, machine, writeback, environment=""):
        # The journal's timer would otherwise make up for a missing sync of a folder.
        machine.run(f"{writeback} && mount -t ext4 -o commit=600 /dev/nvme0n2 /disk")
        machine.run(f"HOME=/disk {environment} serve root /sys/fs/cgroup")

    def work(self, machine, prefix, until):
        """Returns, with the workload still going, once each status has been told as often as `until` says."""

        def enough():
            replies = "".join(line for line in machine.lines if line.startswith("told "))
            return all(replies.count(f"TASK_STATUS_{status}") >= count for status, count in until.items())

        machine.send(f"HOME=/disk workload {prefix}")
        machine.read_until(enough)

    def remember(self, machine):
        for line in machine.lines:
            kind, _, rest = line.partition(" ")
            if kind == "ran":
                self.runs[rest] += 1
            elif kind == "told":
                self.assertIn('"task":', rest)
                task = json.loads(rest)["task"]
                self.told[task["taskId"]] = task

    def stored(self, machine):
        """Every task, once none is active."""
        code, output = machine.attempt("HOME=/disk sidework wait --timeout 60s")
        self.assertNotEqual(code, 124, f"a command still reads as running after the reboot: {output}")
        listing = machine.run("HOME=/disk sidework tasks --all --json --limit 1000")
        return {task["taskId"]: task for task in json.loads(listing).get("tasks", [])}

    def check(self, machine):
        stored = self.stored(machine)
        self.assertEqual(self.told.keys() - stored.keys(), set(), "acknowledged tasks are gone")
        for task_id, told in self.told.items():
            task = stored[task_id]
            if told["status"] != RUNNING:
                self.assertEqual(ending(task), ending(told), "an ending has changed")
            else:
                # The cut may have come between a stop and its reply.
                stopped = "-stop-" in task["description"] and task["status"] == "TASK_STATUS_KILLED"
                self.assertTrue(stopped or (task["status"] == LOST and task["stopReason"]), task)
        names = {task["description"] for task in stored.values()}
        self.assertEqual(self.runs.keys() - names, set(), "commands ran that have no task")

        # A host that repeats a start after the reboot gets the lost task, not a second run.
        lost = next(task for task in stored.values() if task["status"] == LOST and "-sleep-" in task["description"])
        name, command = lost["description"], lost["process"]["command"]
        again = machine.run(f"HOME=/disk sidework start --description {name} --request-id {name} '{command}'")
        self.assertEqual(again, lost["taskId"])

        self.assertEqual(machine.run("HOME=/disk sidework run 'echo new work'"), "new work")
        self.assertEqual([line for line in machine.lines if line.startswith("ran ")], [], "commands ran again")
        # These endings have now been told too, and must outlast the next cut.
        self.told = stored

    def test_what_was_told_outlasts_each_cut(self):
        for cut, writeback in enumerate([NO_WRITEBACK, EAGER_WRITEBACK]):
            with Machine(self.disk) as machine:
                self.serve(machine, writeback)
                if cut:
                    self.check(machine)
                self.work(machine, f"cut{cut}", until={"RUNNING": 4, "COMPLETED": 2, "FAILED": 2, "KILLED": 2})
            self.remember(machine)
        with Machine(self.disk) as machine:
            self.serve(machine, NO_WRITEBACK)
            self.check(machine)
        self.assertEqual(set(self.runs.values()), {1}, self.runs)

    def test_a_server_that_does_not_sync_is_caught(self):
        with Machine(self.disk) as machine:
            self.serve(machine, NO_WRITEBACK, "LD_PRELOAD=/no-sync.so")
            # So that the cut takes the tasks, and not the whole state folder.
            machine.run("sync")
            self.work(machine, "unsynced", until={"RUNNING": 1})
        self.remember(machine)
        with Machine(self.disk) as machine:
            self.serve(machine, NO_WRITEBACK)
            with self.assertRaisesRegex(AssertionError, "acknowledged tasks are gone"):
                self.check(machine)
