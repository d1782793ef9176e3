"""`python -m einsmith.compat.autort.utils.fp32test`."""

from einsmith.compat.autort.utils import fp32test

if __name__ == "__main__":
    fp32test()
