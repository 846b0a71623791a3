"""Bugs that some libraries have on purpose, and the conventions that declare them."""

from dataclasses import dataclass

from attncheck.results.model import BackendInfo, Finding


@dataclass(frozen=True)
class Departure:
    key: str  # of the convention, and of `attncheck.backend`
    value: str | bool
    words: str  # a clause that says when it is meant

    @property
    def declaration(self) -> str:
        value = f'"{self.value}"' if isinstance(self.value, str) else self.value
        return f"@attncheck.backend({self.key}={value})"


_ROUND_ROBIN = Departure("head_groups", "round_robin", "its callers order the heads that way")
_PRESCALED = Departure("prescaled_q", True, "its callers scale q")


def departure_of(finding: Finding, info: BackendInfo | None) -> Departure | None:
    """Returns the convention under which a bug of a bare function's output would be none."""
    if info is None or "probe" not in info.conventions or finding.example.check != "forward":
        return None
    is_unscaled = finding.cause == "scale" and "the scale is missing" in finding.example.diagnosis
    found = _PRESCALED if is_unscaled else _ROUND_ROBIN if finding.cause == "round_robin_heads" else None
    return found if found and found.key not in info.conventions else None
