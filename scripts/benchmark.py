"""Times nlnet beside its peers in one run, checks that they agree, and prints ratios and memory.

docs/speed.md has the results.
"""

import argparse
import os
import sys

from nlnet.runtime import backend, onednn

SUITES = ("deviation", "resnet", "nlconv", "nlpool", "tsc_net", "layers", "inference")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--backend", choices=("jax", "tensorflow"), default="jax")
    parser.add_argument("--batch_size", type=int, help="default: 256 on a GPU and 8 on a CPU")
    parser.add_argument("--shrink", type=int, default=1, help="divide the images' sides by this")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--patience", type=float, default=600, help="seconds for torch.compile")
    options = parser.parse_args()

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too
    fewest_images = 1 if "inference" in options.suites else options.batch_size or 2
    onednn.choose(fewest_images, smallest_map=7 // options.shrink)
    backend.select(options.backend)
    from benchmarks import contest, suites

    catalogue = suites.Suites(options.backend, options.batch_size, options.shrink, options.peers)
    print(catalogue.describe(), flush=True)
    works = (work for name in options.suites for work in getattr(catalogue, name)())
    if not contest.hold(works, options.rounds, options.patience):
        sys.exit("Some contenders do not compute the same thing.")


if __name__ == "__main__":
    main()
