"""Sets up each environment, runs its tests, and prints the counts. Name environments to run only those."""

import sys

from .environments import ENVIRONMENTS
from .running import main

if __name__ == "__main__":
    sys.exit(main("python -m tests.versions", __doc__, ENVIRONMENTS))
