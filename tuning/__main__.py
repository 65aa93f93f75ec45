"""`python -m tuning` is the `keras-demon` command."""

from tuning.cli import main

main()
