"""The same as `nlnet export`; --help lists the options."""

import sys

from nlnet.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "export")
    sys.exit(main())
