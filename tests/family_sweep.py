"""Check all families of the installed transformers, or the named ones, and record the results for docs/families.md.

python -m tests.family_sweep [--missing] [FAMILY ...]

With DSCOMPAT_TEST_DEVICE=gpu it runs on a real or simulated GPU, and records that device's results.
"""

import argparse
import json
import tempfile
import time
import warnings
from pathlib import Path

import pytest
import transformers

from matrix.cache import ROOT
from tests import devices, families, ranks
from tests.trainers import family_check

_FAMILIES_PER_POOL = 40
RESULTS = {"cpu": ROOT / "matrix/families.json", "gpu": ROOT / "matrix/families-gpu.json"}


def _check_family(name, modality, directory):
    try:
        model = families.save_model(directory / "model", name, modality)
        family_check.assert_runs_in_plain_pytorch(model)
    except Exception as error:
        return {"verdict": "not built", "why": f"{type(error).__name__}: {error}".splitlines()[0][:160]}
    try:
        verdict, reason, error = family_check.check_family(model, directory)
    except (Exception, pytest.fail.Exception) as failure:
        ranks.close_all()
        return {"verdict": "wrong", "why": f"{type(failure).__name__}: {failure}"[-1500:]}
    return {"verdict": verdict, "why": reason, "error": error and float(f"{error:.0e}")}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--missing", action="store_true", help="check only the families that have no result")
    parser.add_argument("--output", type=Path, default=RESULTS[devices.get_selected()])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ranks.TIMEOUT = 90
    results = json.loads(args.output.read_text())["families"] if args.output.exists() else {}
    try:
        for name, modality in families.list_families():
            class_name = families.get_class_name(name, modality)
            if (args.names and name not in args.names) or (args.missing and class_name in results):
                continue
            start_time = time.monotonic()
            with tempfile.TemporaryDirectory() as directory:
                results[class_name] = {"type": name, **_check_family(name, modality, Path(directory))}
            if len(results) % _FAMILIES_PER_POOL == 0:  # the ranks keep earlier engines alive
                ranks.close_all()
            print(class_name, results[class_name], f"{time.monotonic() - start_time:.0f} s", flush=True)
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(results[key])}" for key in sorted(results))
            args.output.write_text(f'{{"transformers": "{transformers.__version__}", "families": {{\n{lines}\n}}}}\n')
    finally:
        ranks.close_all()


if __name__ == "__main__":
    main()
