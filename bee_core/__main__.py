"""`python -m bee_core` is `bee`."""

from .cli.main import main

raise SystemExit(main())
