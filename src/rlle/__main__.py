from rlle.cli.main import main

raise SystemExit(main())
