"""`python -m einsmith.compat.autort.utils.mmtest`."""

from einsmith.compat.autort.utils import mmtest

if __name__ == "__main__":
    mmtest()
