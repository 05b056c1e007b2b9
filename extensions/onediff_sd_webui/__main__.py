"""`python -m onediff_sd_webui`, or this file by its path where the package is not installed."""

import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from onediff_sd_webui.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
