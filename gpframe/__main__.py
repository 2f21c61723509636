import sys

from gpframe.cli.main import main

sys.exit(main())
