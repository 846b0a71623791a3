"""Compares several outputs of one call."""

from collections.abc import Sequence

import torch

from attncheck.judge.judgement import Judgement


def conclusion(judgements: Sequence[Judgement]) -> str:
    """Returns a sentence that says which output is wrong, or that they differ by convention or only by rounding."""
    right, wrong = ([f for f in judgements if f.ok == ok] for ok in (True, False))
    if not wrong:
        gap = _largest_difference(right)
        if not gap:
            return f"{_names(right)} are identical, and conform."
        return f"{_names(right)} differ only by rounding (by at most {gap:.3g}): {_all(right)} conform."
    if right and all(judgement.convention for judgement in wrong):
        ways = "; ".join(f"{judgement.name} follows another: {judgement.convention}" for judgement in wrong)
        return (
            f"They differ by convention, not by rounding. {_names(right)} {_verb(right, 'conform')} as asked; {ways}."
        )
    if right:
        return f"{_names(wrong)} {'is' if len(wrong) == 1 else 'are'} wrong; {_names(right)} {_verb(right, 'conform')}."
    conventions = {judgement.convention for judgement in wrong}
    if len(conventions) == 1 and "" not in conventions:
        return f"{_names(wrong)} agree with each other but not with the options given: {conventions.pop()}."
    if any(conventions):
        ways = "; ".join(f"{f.name}: {f.convention or 'no convention explains it'}" for f in wrong)
        return f"None conforms with the options given. {ways}."
    return f"{_names(wrong)} are {_all(wrong)} wrong."


def _names(judgements: Sequence[Judgement]) -> str:
    *others, last = (judgement.name for judgement in judgements)
    return f"{', '.join(others)} and {last}" if others else last


def _all(judgements: Sequence[Judgement]) -> str:
    return "both" if len(judgements) == 2 else "all"


def _verb(judgements: Sequence[Judgement], verb: str) -> str:
    return f"{verb}s" if len(judgements) == 1 else verb


def _largest_difference(judgements: Sequence[Judgement]) -> float:
    judged = [f.got.out.double().masked_fill(~f.expected.judged("out"), 0) for f in judgements if f.got and f.expected]
    low, high = torch.stack(judged).aminmax(dim=0)
    return float((high - low).max())
