from atomic.cli import _main

raise SystemExit(_main())
