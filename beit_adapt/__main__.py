"""`python -m beit_adapt`, which is also what `deepspeed --module` and `torchrun -m` start."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # -m searches the working directory first, where a user's own finetune.py would be run in place of our package.
    if Path(sys.path[0]) == Path.cwd() != Path(__file__).parents[1]:
        del sys.path[0]

    from beit_adapt.cli import main

    main()
