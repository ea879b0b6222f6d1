from __future__ import annotations

import argparse
import sys
from pathlib import Path

from matrix import overlays, sweep
from matrix.upstream.compare import compare_outcomes


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m matrix")
    commands = parser.add_subparsers(dest="command", required=True)
    sweep_parser = commands.add_parser("sweep", help="run the contract and gradient suites, and update results.json")
    sweep_parser.add_argument("cells", nargs="*", help="such as 0.16.3 or 0.16.3+oldest; default: all")
    boundaries_parser = commands.add_parser("boundaries", help="run those suites on a few releases, and record nothing")
    boundaries_parser.add_argument("--all", action="store_true", help="run them on both sides of every main boundary")
    commands.add_parser("install", help="install the releases and stacks that the default tests use")
    test_parser = commands.add_parser("test", help="run pytest on one cell, such as 0.16.3+transformers-4.57")
    test_parser.add_argument("cell")
    test_parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER)
    upstream_parser = commands.add_parser("upstream", help="list DeepSpeed's own tests that pass only without patch()")
    upstream_parser.add_argument("cell", help="such as 0.16.3")
    upstream_parser.add_argument("checkout", type=Path, help="DeepSpeed's repository at that release's tag")
    upstream_parser.add_argument("-k", dest="keywords", default="", help="select tests, as pytest's -k does")
    upstream_parser.add_argument(
        "--cases", type=int, default=8, help="the maximum number of cases of one test function"
    )
    arguments = parser.parse_args()
    if arguments.command == "upstream":
        return int(not compare_outcomes(arguments.cell, arguments.checkout, arguments.keywords, arguments.cases))
    if arguments.command == "install":
        for cell in overlays.DEFAULT_CELLS:
            overlays.build_environment(cell)
        return 0
    if arguments.command == "test":
        return sweep.run_pytest(arguments.cell, arguments.pytest_arguments)
    if arguments.command == "boundaries":
        boundaries = sweep.ALL_BOUNDARIES if arguments.all else sweep.DEFAULT_BOUNDARIES
        return max(sweep.run_pytest(cell, *sweep.split_suites(suites)) for cell, suites in boundaries.items())
    unknown_releases = [] if arguments.cells else sweep.find_unknown_releases()
    passed = sweep.run_sweep(arguments.cells or [*sweep.ALL_CELLS, *unknown_releases])
    if unknown_releases:
        print(f"The table in shims/release.py lacks DeepSpeed {', '.join(unknown_releases)}.", file=sys.stderr)
    return int(not passed or bool(unknown_releases))


sys.exit(main())
