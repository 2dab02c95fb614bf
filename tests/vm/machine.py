"""An emulated machine with one CPU and no network, which takes shell lines over a serial port."""

import os
import select
import subprocess
import time
from pathlib import Path

SCRATCH = Path(os.environ["SCRATCH"])
PATIENCE = 120


class Machine:
    """Boots on entry, and loses its power on exit. `disk` is an image, which the guest sees as /dev/nvme0n2."""

    def __init__(self, disk=None):
        self.console = SCRATCH / "console.log"
        self.unread = b""
        self.lines = []
        # qemu must not outlive a test run that is killed.
        self.command = [
            *("setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64", "-accel", "tcg", "-smp", "1", "-m", "768"),
            *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-kernel", os.environ["KERNEL"]),
            *("-append", "root=/dev/nvme0n1 rootwait ro init=/bin/init console=ttyS0 quiet panic=-1"),
            *("-serial", f"file:{self.console}", "-serial", "stdio", "-device", "nvme,serial=disks"),
        ]
        for number, image in enumerate(filter(None, [SCRATCH / "root.img", disk]), 1):
            self.command += ["-drive", f"file={image},format=raw,if=none,id=disk{number}"]
            self.command += ["-device", f"nvme-ns,drive=disk{number},nsid={number}"]

    def __enter__(self):
        self.qemu = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        try:
            self.answer()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.qemu.kill()
        # Whole lines that were still in the pipe had left the guest, so they count.
        self.take(self.qemu.communicate(timeout=PATIENCE)[0])

    def take(self, data):
        *whole, self.unread = (self.unread + data).split(b"\n")
        self.lines += [line.decode(errors="replace") for line in whole]

    def read_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            left = deadline - time.monotonic()
            ready = left > 0 and select.select([self.qemu.stdout], [], [], left)[0]
            data = ready and self.qemu.stdout.read(1 << 16)
            if not data:
                what = "stopped" if ready else f"did not get there in {PATIENCE} s"
                raise AssertionError("\n".join([f"the guest {what}", *self.lines[-20:], self.console_tail()]))
            self.take(data)

    def console_tail(self):
        return self.console.read_text(errors="replace")[-4000:]

    def answer(self):
        start = len(self.lines)
        self.read_until(lambda: any("#exit " in line for line in self.lines[start:]))
        output, _, rest = "\n".join(self.lines[start:]).partition("#exit ")
        return int(rest.split()[0]), output.strip()

    def send(self, line):
        self.qemu.stdin.write(line.encode() + b"\n")

    def attempt(self, line):
        """The exit code and the output."""
        self.send(line)
        return self.answer()

    def run(self, line):
        code, output = self.attempt(line)
        assert code == 0, f"`{line}` gave {code}: {output}\n{self.console_tail()}"
        return output
