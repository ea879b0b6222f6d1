"""Helpers for the `slow` marker. docs/development.md describes the test tiers."""

import pytest


def mark_slow(cases):
    """Return `cases` as parameters that run only with --slow. A tuple holds one value for each argument name."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]
