"""The kit's one command. The build puts this file at the top of the kit."""

import sys

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        print("markertrace: the kit needs Python 3.11 or later.", file=sys.stderr)
        sys.exit(2)
    from gpu_kit.runner import main

    sys.exit(main())
