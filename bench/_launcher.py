"""Runs a program, then prints its exit status and its peak memory on a line of their own.

A child's recorded peak starts from its parent's, so the parent has to be as small as this.
"""

import os
import sys

if __name__ == "__main__":
    _, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"\n{os.waitstatus_to_exitcode(status)} {usage.ru_maxrss * unit}")
