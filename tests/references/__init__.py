"""Numbers from other software. Each JSON file is written by the R script of the same name.

`make references` runs the scripts on the tables of `tables.py`. The files in `recorded/` came from
software or data that it cannot install, and each case there names its own source.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parent


def cases(name):
    """The cases of one file, by name."""
    return json.loads((FOLDER / f"{name}.json").read_text())["cases"]
