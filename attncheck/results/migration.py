"""Adds reason codes to a format 1 report that was stored without them.

The patterns are the wording of such reports. They must not follow later changes to the messages.
"""

import re

from msgspec.structs import replace

from attncheck.results.model import BackendInfo, Report
from attncheck.results.warning_codes import BEYOND_FUSED, FEW_JUDGED, KNOWN_FIXED, KNOWN_STALE

_WARNINGS = {
    BEYOND_FUSED: " meets the fused class on ",
    FEW_JUDGED: " was judged on only ",
    KNOWN_STALE: "^known fault at ",
    KNOWN_FIXED: "^known fault of ",
}
_MISSING_LIBRARY = re.compile(r"(\w+) is not installed")


def with_reason_codes(report: Report) -> Report:
    codes = {text: code for text in report.warnings for code, pattern in _WARNINGS.items() if re.search(pattern, text)}
    return replace(report, warning_codes=codes, backends=list(map(_with_missing_library, report.backends)))


def _with_missing_library(info: BackendInfo) -> BackendInfo:
    found = _MISSING_LIBRARY.match(info.unavailable)
    return replace(info, missing_library=found[1]) if found else info
