"""Runs any command. Under ``tracker run``, which takes only a script, its processes are recorded."""

import signal
import subprocess
import sys

from tracker._shared.signals import STOP_SIGNALS

if __name__ == "__main__":
    child = subprocess.Popen(sys.argv[1:], close_fds=False)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: child.send_signal(received))
    code = child.wait()
    sys.exit(code if code >= 0 else 128 - code)
