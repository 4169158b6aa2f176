"""Ends a local Ray's processes once the program that started them has gone. After a SIGKILL, Ray's agents linger."""

import sys
from contextlib import suppress

import psutil

if __name__ == "__main__":
    processes = []
    for pid in sys.argv[1:]:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # psutil then never confuses it with a reused pid
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
