"""Write the tables to a temporary folder, and run R scripts on them."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from tests.references import FOLDER
from tests.references.tables import TABLES

known = sorted({path.stem for path in FOLDER.glob("*.R")} - {"common"})
parser = argparse.ArgumentParser(prog="python -m tests.references", description=__doc__)
parser.add_argument("rscript", type=Path, help="the Rscript program")
parser.add_argument("coxme", type=Path, help="another, of the older R that coxme is built for")
parser.add_argument("scripts", nargs="*", help=f"any of {' '.join(known)}; the default is all")
arguments = parser.parse_args()
if unknown := set(arguments.scripts) - set(known):
    parser.error(f"unknown scripts: {' '.join(sorted(unknown))}")

with tempfile.TemporaryDirectory() as tables:
    for name, table in TABLES.items():
        table().to_csv(Path(tables) / f"{name}.csv", index=False)
    for script in arguments.scripts or known:
        print(f"{script}.R", flush=True)
        rscript = arguments.coxme if script == "coxme" else arguments.rscript
        command = [rscript.absolute(), "--vanilla", f"{script}.R", tables]
        subprocess.run(command, check=True, cwd=FOLDER)
