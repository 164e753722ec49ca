"""`python -m shipfold`."""

from shipfold.ops.cli import main

main()
