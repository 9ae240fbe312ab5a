"""The same as `nlnet train`; --help lists the options."""

import sys

from nlnet.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
