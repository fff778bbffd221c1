"""Checks that take too long for the test suite. Run: python3 benches/endure [CHECK...]"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
from gate import Run
from harness.processes import allow_many_files
from harness.tools import release_build
from idle import idle
from sizes import flood, reloads, sizes
from soak import soak
from state import kills, start
from upgrade import failed_upgrades, pauses, upgrades

CHECKS = {check.__name__: check for check in (sizes, idle, flood, reloads, kills, start, upgrades, pauses, failed_upgrades, soak)}

parser = argparse.ArgumentParser(prog="benches/endure", description=__doc__)
parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(CHECKS)}")
parser.add_argument("--minutes", type=float, default=10, help="of the soak")
options = parser.parse_args()
if unknown := set(options.checks) - set(CHECKS):
    parser.error(f"no such check: {', '.join(unknown)}")
binary = release_build()
allow_many_files()
for name in options.checks or CHECKS:
    with tempfile.TemporaryDirectory() as folder:
        CHECKS[name](Run(binary, Path(folder), options.minutes))
