"""Reads back the keys that a kernel used, and compares them with those asked for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck import ref
from attncheck.cases.checks import CHECKS
from attncheck.checks import Trial
from attncheck.checks.probes import sample_keys
from attncheck.diagnose import mistakes
from attncheck.diagnose.evidence import Evidence, largest_at
from attncheck.diagnose.explanation import best_of_each
from attncheck.diagnose.fitting import Fit
from attncheck.diagnose.locate import spans
from attncheck.diagnose.pictures import mask_picture
from attncheck.inputs import Outputs
from attncheck.results.model import Picture

_MAX_SCORES = 2**26  # several masks are held whole
_MAX_CALLS = 32


@dataclass
class KeysSeen:
    trial: Trial
    keys: list[int]  # the keys that were read back
    seen: Tensor  # bool (B, H, Sq, keys); like `asked`, False in rows that should have no keys
    asked: Tensor

    def _worst_head(self) -> tuple[int, int]:
        sequence, head = largest_at((self.seen != self.asked).sum((2, 3)))
        return sequence, head

    def text(self) -> str:
        sequence, head = self._worst_head()
        seen, asked = self.seen[sequence, head], self.asked[sequence, head]
        rows = (seen != asked).any(-1).nonzero()[:, 0].tolist()
        ends = dict.fromkeys((rows[0], rows[-1]))
        examples = ", ".join(f"query {row} {self._difference(seen[row], asked[row])}" for row in ends)
        return examples + (f" (of the {len(self.keys):,} keys read back)" if self._is_sampled else "")

    @property
    def _is_sampled(self) -> bool:
        return len(self.keys) < self.trial.problem.shape[3]

    def _difference(self, seen: Tensor, asked: Tensor) -> str:
        """Returns both sets of keys if each is one range, and else only the keys in which they differ."""
        if not self._is_sampled and all(
            int((keys[1:] != keys[:-1]).sum()) + int(keys[0]) <= 2 for keys in (seen, asked)
        ):
            return f"saw keys {spans(seen, self.keys)} instead of {spans(asked, self.keys)}"
        differences = {"missed": asked & ~seen, "saw the hidden": seen & ~asked}
        return " and ".join(
            f"{verb} key{'s' * (int(keys.sum()) > 1)} {spans(keys, self.keys)}"
            for verb, keys in differences.items()
            if keys.any()
        )

    def picture(self) -> Picture:
        at = self._worst_head()
        return mask_picture(self.seen[at], self.asked[at], f"keys seen, sequence {at[0]}, head {at[1]}")

    def fitting_mistakes(self) -> list[Fit]:
        """Returns the mistakes that give exactly this mask."""
        trial, has_keys = self.trial, self.trial.expected.has_keys[..., None]
        evidence = Evidence(Outputs(trial.problem.q), trial.expected, trial.rule, trial.precision)
        fits = []
        for hypothesis in (hypothesis for family in mistakes.OF_THE_MASK for hypothesis in family(evidence)):
            visible = ref.visibility(hypothesis.problem)
            # NaN in a row that the mistake leaves without keys reads as seeing all of them.
            excused = ~visible.any(-1, keepdim=True) & self.seen.all(-1, keepdim=True)
            predicted = visible[..., self.keys] & has_keys
            if ((predicted == self.seen) | excused).all() and ((predicted != self.asked) & ~excused).any():
                fits.append(Fit(hypothesis.cause, f"matches {hypothesis.text}", 0.0))
        return best_of_each(fits)


def read_keys(trial: Trial) -> KeysSeen | None:
    """Returns the keys that the kernel saw, or None if they are the right ones or cannot be read."""
    if not CHECKS["mask"].applies(trial.case) or trial.case.scores > _MAX_SCORES:
        return None
    problem = trial.problem
    keys, given = sample_keys(trial, _MAX_CALLS)
    given = given.masked_fill(~trial.expected.has_keys[..., None], 0)
    finite = given.isfinite()
    if (finite.any(-1) & ~finite.all(-1)).any():  # scattered NaN would read as keys that were seen
        return None
    seen, asked = given != 0, ref.visibility(problem)[..., keys]
    return None if torch.equal(seen, asked) else KeysSeen(trial, keys, seen, asked)
