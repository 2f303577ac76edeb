import sys

from markertrace.selftests.command import main

if __name__ == "__main__":
    sys.exit(main())
