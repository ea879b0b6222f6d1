"""python -m tests.search 0.16.3 0.20.4 --seeds 100: run random cases on each release, and shrink the failures."""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from tests import ranks
from tests.search.cases import generate_case, shrink_case
from tests.search.loop import compare_with_pytorch


def find_failure(case, cell):
    """Run `case` and return the ranks' tracebacks, or None if it passes."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            ranks.run(ranks.get_default_world_size(), compare_with_pytorch, case, Path(directory), cell=cell)
        except pytest.fail.Exception as error:
            return str(error)
    return None


def get_error_signature(traceback_text):
    """Return the first error line with its numbers masked. Shrinking must preserve this signature."""
    match = re.search(r"^[\w.]*(Error|Exception)\b.*", traceback_text or "", re.MULTILINE)
    return re.sub(r"\d[\d.]*|nan|inf", "N", match[0])[:40] if match else traceback_text


def search_release(cell, seeds, max_shrink_count):
    signature_counts = Counter()
    for seed in seeds:
        if traceback_text := find_failure(case := generate_case(seed), cell):
            signature_counts[signature := get_error_signature(traceback_text)] += 1
            if signature_counts[signature] <= max_shrink_count:
                case = shrink_case(
                    case,
                    lambda candidate, signature=signature: (
                        get_error_signature(find_failure(candidate, cell)) == signature
                    ),
                )
                print(f"FAILED {cell} seed {seed}: {case}\n{find_failure(case, cell)}", flush=True)
            else:
                print(f"FAILED {cell} seed {seed}: {signature}", flush=True)
    failure_count = signature_counts.total()
    summary = f"{failure_count} failed {dict(signature_counts)}"
    print(f"DeepSpeed {cell}, seeds {seeds[0]} to {seeds[-1]}: {summary}", flush=True)
    return failure_count


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.search")
    parser.add_argument("cells", nargs="+", help="releases, such as 0.16.3")
    parser.add_argument(
        "--first", type=int, default=0, help="the first seed; each release continues with the next seeds"
    )
    parser.add_argument("--seeds", type=int, default=100, help="cases per release")
    parser.add_argument("--shrink", type=int, default=2, help="failures to shrink per error signature")
    arguments = parser.parse_args()
    ranks.TIMEOUT = 60
    os.environ.setdefault("DSCOMPAT_CHECK", "strict")  # a false positive of the gradient check fails the case
    failure_count = 0
    for index, cell in enumerate(arguments.cells):
        first_seed = arguments.first + index * arguments.seeds
        try:
            failure_count += search_release(cell, range(first_seed, first_seed + arguments.seeds), arguments.shrink)
        finally:
            ranks.close_all()
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
