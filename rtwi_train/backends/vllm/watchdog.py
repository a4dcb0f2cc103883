"""`python watchdog.py PARENT COMMAND...` runs a command, and leaves none of its processes behind.

It ends them when the command exits, on SIGTERM, or when the process PARENT is gone, however that ended.
It must lead a process group of its own.
"""

import os
import signal
import subprocess
import sys
import time

GRACE_SECONDS = 10

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    child = subprocess.Popen(sys.argv[2:])
    try:
        while child.poll() is None and os.getppid() == int(sys.argv[1]):
            time.sleep(0.1)
    finally:
        try:
            child.terminate()
            print(f"It exited with status {child.wait(GRACE_SECONDS)}.", flush=True)
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)
