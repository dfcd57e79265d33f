import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working directory first, where a user's random.py would pass for the standard one.
    if not sys.flags.safe_path and sys.path[:1] == [os.getcwd()]:
        del sys.path[0]
    from ._cli import main

    raise SystemExit(main())
