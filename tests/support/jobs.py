"""Real commands in real processes, all of which are ended with the test."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

#: The first lines of a script. Without the garbage collector, importing torch and exiting take less time.
QUICK_IMPORTS = "import gc\ngc.disable()\nimport torch\ngc.freeze()\ngc.enable()\n"


class Job:
    """A command in a session of its own, by which its descendants can be found and ended."""

    def __init__(self, number, arguments, environment):
        self.log = Path(f"job-{number}.log")
        environment = {**os.environ, "REPORTS": os.getcwd(), "TMPDIR": os.getcwd(), **environment}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                env={name: str(value) for name, value in environment.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def alive(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
                if int(session) == self.process.pid and state != "Z":
                    found.append(int(path.parent.name))
        return found

    def finish(self, succeeds=True, seconds=150):
        """The output, once every process has ended."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None or self.alive():
            assert time.monotonic() < deadline, f"Still running: {self.alive()}\n{self.log.read_text()}"
            time.sleep(0.1)
        assert (self.process.returncode == 0) == succeeds, self.log.read_text()
        return self.log.read_text()

    def end(self):
        self.process.terminate()  # torchrun passes it on to its workers, which have sessions of their own
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        for pid in self.alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
