"""`python -m einsmith.compat.autort.utils.memtest`."""

from einsmith.compat.autort.utils import memtest

if __name__ == "__main__":
    memtest()
