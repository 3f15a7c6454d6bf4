import sys

from spectp.cli import main

sys.exit(main())
