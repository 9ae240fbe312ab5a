"""The same as `nlnet eval`; --help lists the options."""

import sys

from nlnet.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "eval")
    sys.exit(main())
