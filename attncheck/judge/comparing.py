"""What several outputs of one call say about each other."""

from collections.abc import Sequence

import torch

from attncheck.judge.finding import Finding


def conclusion(findings: Sequence[Finding]) -> str:
    """Which output is wrong, or that they differ by convention or only by rounding."""
    right, wrong = ([f for f in findings if f.ok == ok] for ok in (True, False))
    if not wrong:
        gap = _largest_difference(right)
        if not gap:
            return f"{_names(right)} are identical, and conform."
        return f"{_names(right)} differ only by rounding (by at most {gap:.3g}): {_all(right)} conform."
    if right and all(finding.convention for finding in wrong):
        ways = "; ".join(f"{finding.name} follows another: {finding.convention}" for finding in wrong)
        return (
            f"They differ by convention, not by rounding. {_names(right)} {_verb(right, 'conform')} as asked; {ways}."
        )
    if right:
        return f"{_names(wrong)} {'is' if len(wrong) == 1 else 'are'} wrong; {_names(right)} {_verb(right, 'conform')}."
    conventions = {finding.convention for finding in wrong}
    if len(conventions) == 1 and "" not in conventions:
        return f"{_names(wrong)} agree with each other but not with the options given: {conventions.pop()}."
    if any(conventions):
        ways = "; ".join(f"{f.name}: {f.convention or 'no convention explains it'}" for f in wrong)
        return f"None conforms with the options given. {ways}."
    return f"{_names(wrong)} are {_all(wrong)} wrong."


def _names(findings: Sequence[Finding]) -> str:
    *others, last = (finding.name for finding in findings)
    return f"{', '.join(others)} and {last}" if others else last


def _all(findings: Sequence[Finding]) -> str:
    return "both" if len(findings) == 2 else "all"


def _verb(findings: Sequence[Finding], verb: str) -> str:
    return verb + "s" * (len(findings) == 1)


def _largest_difference(findings: Sequence[Finding]) -> float:
    judged = [f.got.out.double().masked_fill(~f.expected.judged("out"), 0) for f in findings if f.got and f.expected]
    low, high = torch.stack(judged).aminmax(dim=0)
    return float((high - low).max())
