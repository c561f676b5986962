from safedecode._cli import main

raise SystemExit(main())
