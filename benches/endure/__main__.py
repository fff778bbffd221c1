"""Checks that take too long for the test suite. Run: python3 benches/endure [CHECK...]"""

import argparse
import resource
import subprocess
import tempfile
from pathlib import Path

from gate import Run
from sizes import flood, reloads, sizes
from soak import soak
from state import kills, start

ROOT = Path(__file__).resolve().parents[2]
CHECKS = {check.__name__: check for check in (sizes, flood, reloads, kills, start, soak)}

parser = argparse.ArgumentParser(prog="benches/endure", description=__doc__)
parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(CHECKS)}")
parser.add_argument("--minutes", type=float, default=10, help="of the soak")
parser.add_argument("--binary", type=Path, help="default: build one")
options = parser.parse_args()
if unknown := set(options.checks) - set(CHECKS):
    parser.error(f"no such check: {', '.join(unknown)}")
if not options.binary:
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
for name in options.checks or CHECKS:
    with tempfile.TemporaryDirectory() as folder:
        CHECKS[name](Run((options.binary or ROOT / "target/release/weirgate").resolve(), Path(folder), options.minutes))
