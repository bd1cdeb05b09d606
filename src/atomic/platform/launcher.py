"""Runs a program, then prints its exit status and its peak memory on a line of their own.

A child's recorded peak starts from its parent's, so the parent has to be as small as this.
"""

import sys

if sys.platform == "win32":

    def _run(command: list[str]) -> tuple[int, int]:
        import ctypes
        import struct
        import subprocess

        kernel32, counters = ctypes.WinDLL("kernel32"), ctypes.create_string_buffer(72)
        process, query_and_read = subprocess.Popen(command), 0x410
        handle = ctypes.c_void_p(kernel32.OpenProcess(query_and_read, False, process.pid))
        status = process.wait()
        kernel32.K32GetProcessMemoryInfo(handle, counters, len(counters))
        return status, struct.unpack_from("<8xQ", counters)[0]  # PeakWorkingSetSize
else:

    def _run(command: list[str]) -> tuple[int, int]:
        import os

        _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
        unit = 1 if sys.platform == "darwin" else 1024
        return os.waitstatus_to_exitcode(status), usage.ru_maxrss * unit


if __name__ == "__main__":
    print("\n{} {}".format(*_run(sys.argv[1:])))
