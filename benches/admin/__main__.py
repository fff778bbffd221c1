"""The admin port beside Redis 8.8, and its effect on proxied requests.

    python3 benches/admin headline     six commands, pipelined, on sets of 100 and of a million members
    python3 benches/admin all          all 35 commands (--size, --pipeline and --only choose which runs)
    python3 benches/admin memory       bytes a member of a million-member set
    python3 benches/admin stalls       the longest wait of a proxied request during heavy admin work

Needs Linux and two cores.
"""

import argparse
import sys
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
from commands import ALGEBRA, HEADLINE, READS, REMOVALS, compare, memory
from servers import MILLION
from stalls import stalls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["headline", "all", "memory", "stalls"])
    parser.add_argument("--size", type=int, nargs="+", default=[100, MILLION], choices=[100, MILLION])
    parser.add_argument("--pipeline", type=int, nargs="+", default=[64, 1])
    parser.add_argument("--only", nargs="+", help="command names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of each loop in `stalls`")
    options = parser.parse_args()
    if options.what == "headline":
        compare(HEADLINE, options.size, [64], options.rounds)
    elif options.what == "all":
        commands = HEADLINE + READS + ALGEBRA + REMOVALS
        chosen = [command for command in commands if not options.only or command.split()[0] in options.only]
        compare(chosen, options.size, options.pipeline, options.rounds)
    elif options.what == "memory":
        memory()
    else:
        stalls(options.seconds)


main()
