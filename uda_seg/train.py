"""The same as `beit-adapt uda`, as a script for `python`, `deepspeed` and `torchrun`."""

import sys

from beit_adapt.cli import main

if __name__ == "__main__":
    main(["uda", *sys.argv[1:]])
