"""`python -m blurr_mp`, which is also how `torchrun -m` starts the command line."""

from blurr_mp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
