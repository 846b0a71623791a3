"""Keeps the warnings that are derived from a report's results, so that deriving them again does not repeat them."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from attncheck.results.model import Report

# Reports store these codes, so they never change.
BEYOND_FUSED = "beyond_fused"
FEW_JUDGED = "few_judged"
KNOWN_STALE = "known_stale"
KNOWN_FIXED = "known_fixed"


def replace_warnings(report: Report, codes: Collection[str], new: Mapping[str, str]) -> Report:
    """Returns the report with `new`, which maps texts to codes, in place of its warnings that have one of `codes`."""
    kept = {text: code for text in report.warnings if (code := report.warning_codes.get(text, "")) not in codes}
    warnings = {**kept, **new}
    coded = {text: code for text, code in warnings.items() if code}
    return replace(report, warnings=list(warnings), warning_codes=coded)
