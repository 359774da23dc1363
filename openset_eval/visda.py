"""The same as `beit-adapt visda`, as a script."""

import sys

from beit_adapt.cli import main

if __name__ == "__main__":
    main(["visda", *sys.argv[1:]])
