"""What a second client sees while one address misbehaves. Run: python3 benches/bystander [--binary FILE] [SCENARIO...]

A scenario passes if all of the bystander's requests succeed, its p99 stays within 3x of the quiet figure, and the
scenario's own checks hold. Linux only.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
import costs  # noqa: F401 (adds its scenarios)
from harness.processes import allow_many_files
from harness.tools import release_build
from run import Run
from scenarios import SCENARIOS

parser = argparse.ArgumentParser(prog="benches/bystander", description=__doc__)
parser.add_argument("names", nargs="*", metavar="SCENARIO", help=f"default: all of {', '.join(SCENARIOS)}")
parser.add_argument("--binary", type=Path, help="default: $WEIRGATE, or a fresh release build")
parser.add_argument("--seconds", type=float, default=3, help="of each disturbance, at least; half as long is quiet")
options = parser.parse_args()
if unknown := set(options.names) - set(SCENARIOS):
    parser.error(f"no such scenario: {', '.join(unknown)}")
binary = (options.binary or release_build()).resolve()
allow_many_files()

print("| scenario | failed | quiet p99 | p99 | ratio | checks | result |\n|---|---|---|---|---|---|---|")
all_pass = True
for name in options.names or SCENARIOS:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        run = Run(binary, Path(folder), options.seconds, cleanup)
        SCENARIOS[name](run)
    print(f"| {name} | {run.row()} |", flush=True)
    all_pass &= run.passes()
sys.exit(0 if all_pass else 1)
