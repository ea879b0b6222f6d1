"""Regenerating the blocks of the docs that follow from the code and from the results in matrix/."""

from __future__ import annotations

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

from packaging.version import Version

from benchmarks.gpu import results as gpu_results
from dscompat._adapter.verify.cases import CASES
from dscompat.cli.train import help
from dscompat.recipes.core.dialect import Dialect
from dscompat.recipes.dialect_selection import DIALECTS
from dscompat.shims.faults import table as faults
from dscompat.shims.faults.error_patterns import ERROR_PATTERNS
from dscompat.shims.release import TESTED_VERSIONS
from matrix.sweep import read_results
from scripts.api_reference import render_reference

ROOT = Path(__file__).resolve().parents[1]
_UPSTREAM_FIXES_NOT_LISTED = 62  # that faults cover, and that matrix/upstream_fixes.tsv does not list
_BLOCK = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def _format_table(header: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [header.split(", "), ["---"] * len(header.split(", ")), *rows]
    return "".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |\n" for line in lines)


def _format_code(names: Iterable[str], separator: str = ", ") -> str:
    return separator.join(f"`{name}`" for name in names)


def _format_release_ranges(results: dict[str, Any], predicate: Callable[[Any], bool]) -> str:
    swept_results = [release for release in map(str, TESTED_VERSIONS) if release in results]
    runs = [
        list(run) for matches, run in groupby(swept_results, lambda release: predicate(results[release])) if matches
    ]
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def _describe_stacks(results: dict[str, Any]) -> str:
    """Return the table of each stack's cells that pass."""
    cells_by_stack: dict[tuple[str, str], list[str]] = {}
    for cell, result in results.items():
        cells_by_stack.setdefault((result["python"], result["torch"]), []).append(cell)
    rows = []
    for stack, cells in sorted(cells_by_stack.items(), key=lambda item: Version(item[0][1]), reverse=True):
        by_release = {cell.partition("+")[0]: results[cell] for cell in cells}
        is_swept = {str(release): str(release) in by_release for release in TESTED_VERSIONS}
        passed = sum(not result["failed"] for result in by_release.values())
        rows.append((*stack, _format_release_ranges(is_swept, bool), f"{passed} of {len(cells)}"))
    return _format_table("Python, torch, DeepSpeed, Pass the contract and gradient tests", rows)


def _render_support() -> str:
    results, rows = read_results(), []
    for case in CASES:
        errors = {cell: result["cases"][case.name] for cell, result in results.items()}
        wrong = _format_release_ranges(
            errors, lambda e, case=case: e[0] == "nan" or (e[0] != "crash" and e[0] > case.tolerance)
        )
        worst = (f"{max(cell_errors[mode] for cell_errors in errors.values()):.0e}" for mode in (1, 2))
        rows.append((case.name, wrong, _format_release_ranges(errors, lambda e: e[0] == "crash"), *worst))
    header = "Case, Wrong without repairs, Crashes without repairs, Largest error under `patch()`, Through `Engine`"
    return f"{_describe_stacks(results)}\n{_format_table(header, rows)}"


def _render_keys(dialect: Dialect) -> str:
    meanings = {key: f"`{native}`" for key, native in dialect.aliases.items()}
    meanings |= {key: rule.description for key, rule in dialect.rules.items()}
    for method, rules in dialect.method_rules.items():
        meanings |= {f"{key}` ({method})": rule.description for key, rule in rules.items()}
    keys_by_meaning: dict[str, list[str]] = {}
    for key in sorted(meanings):
        keys_by_meaning.setdefault(meanings[key], []).append(f"`{key}" if "`" in key else f"`{key}`")
    table = _format_table(
        "Keys, In dscompat", ((", ".join(keys), meaning) for meaning, keys in keys_by_meaning.items())
    )
    unused = _format_code(sorted(dialect.performance_keys))
    note = "These keys affect only speed or memory. They are not used, and one notice lists them"
    return f"{table}\n{note}: {unused}.\n"


def _render_settings() -> str:
    sections = []
    for group in help.list_setting_groups():
        rows = [(f"`{entry.name}`", entry.default, entry.description) for entry in group.entries]
        sections.append(f"## {group.title}\n\n{_format_table('Key, Default, Meaning', rows)}")
    return "\n".join(sections)


def _compare_gpu_families(on_cpu: dict[str, Any]) -> str:
    on_gpu = json.loads((ROOT / "matrix/families-gpu.json").read_text())["families"]
    errors = [result["error"] for result in on_gpu.values() if result["verdict"] == "right"]
    different = [
        f"{name} ({result['why']})"
        for name, result in on_gpu.items()
        if (result["verdict"], not result["why"]) != (on_cpu[name]["verdict"], not on_cpu[name]["why"])
    ]
    comparison = (
        f"All have the CPU's result, except {'; '.join(different)}." if different else "All have the CPU's result."
    )
    return f"On the simulated GPU {len(errors)} are right, with a largest error of {max(errors):.0e}. {comparison}"


def _render_families() -> str:
    swept_results = json.loads((ROOT / "matrix/families.json").read_text())
    results = swept_results["families"]
    groups: dict[tuple[str, str], list[str]] = {}
    for name, result in results.items():
        verdict, reason = result["verdict"], result["why"] or ""
        if verdict == "right":
            verdict = "Right, padded" if reason else "Right, packed"
        reason = (
            "" if verdict == "not built" else re.sub(r"^It \(\w+\) |of a \w+ ", "", reason).split(" It:")[0].rstrip(".")
        )
        groups.setdefault((verdict[0].upper() + verdict[1:], reason), []).append(name)
    rows = [(*key, str(len(names)), ", ".join(names)) for key, names in groups.items()]
    order = ["Right, packed", "Right, padded", "Refused", "Wrong", "Not built"]
    rows.sort(key=lambda row: (order.index(row[0]), -int(row[2])))
    errors = [result["error"] for result in results.values() if result["verdict"] == "right"]
    built = sum(result["verdict"] != "not built" for result in results.values())
    summary = (
        f"Of the {built} classes of transformers {swept_results['transformers']} that were built, "
        f"{len(errors)} are right "
        f"({len(errors) / built:.0%}). The largest error is {max(errors):.0e} of the update."
    )
    return f"{summary} {_compare_gpu_families(results)}\n\n{_format_table('Result, Why, Count, Classes', rows)}"


def _summarize_upstream_fixes() -> str:
    with (ROOT / "matrix/upstream_fixes.tsv").open(newline="") as file:
        counts = Counter(row["decision"] for row in csv.DictReader(file, delimiter="\t"))
    total = _UPSTREAM_FIXES_NOT_LISTED + counts.total()
    covered = _UPSTREAM_FIXES_NOT_LISTED + counts["repaired"] + counts["refused"]
    return (
        f"Of these {total} fixes, the faults below cover {covered} ({covered / total:.0%}), {counts['refused']} of "
        f"them by a refusal. The other {counts['out of scope']} are out of scope.\n"
    )


def _render_block(name: str) -> str:
    if name == "api":
        return render_reference()
    if name == "families":
        return _render_families()
    if name == "upstream":
        return _summarize_upstream_fixes()
    if name == "gpu":
        return gpu_results.format_for_docs()
    if name == "errors":
        return _format_table(
            "Message, Cause, Fix", ((_format_code(s.texts, " or "), s.cause, s.remedy) for s in ERROR_PATTERNS)
        )
    if name == "faults":
        rows = ((row.id, row.releases, row.effect, row.condition, row.symptom, row.repair) for row in faults.FAULTS)
        return _format_table("Fault, Releases, Effect, When, Symptom, What dscompat does", rows)
    if name in ("support", "settings"):
        return _render_support() if name == "support" else _render_settings()
    return _render_keys(next(dialect for dialect in DIALECTS if dialect.name == name))


def render_pages() -> dict[Path, str]:
    """Return the text of each page, with its generated blocks up to date."""
    return {
        path: _BLOCK.sub(lambda block: block[1] + _render_block(block[2]) + block[3], path.read_text())
        for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    }


if __name__ == "__main__":
    for page, text in render_pages().items():
        page.write_text(text)
