from aioutbox._cli import main

raise SystemExit(main())
