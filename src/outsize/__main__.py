"""``python -m outsize``."""

from outsize.api.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
