"""`python -m beit_adapt`, which is also what `deepspeed --module` and `torchrun -m` start."""

from beit_adapt.cli import main

if __name__ == "__main__":
    main()
