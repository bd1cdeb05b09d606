import sys

from atomic.cli import program

raise SystemExit(program.execute(sys.argv[1:]))
