"""Probes how a function reads its options: the causal alignment, windows, masks, dropout and descales."""

import math

import torch

from attncheck.attention.options import OPTIONS
from attncheck.backends.function import support
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import MATRIX_SHAPES, Conventions
from attncheck.backends.function.prober import FITS, Failed, Prober, attempt, closest, distance, truth
from attncheck.backends.function.roles import MATRIX_ROLES, PLAIN_OPTIONS
from attncheck.backends.refusal import Origin, describe, origin_of
from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.inputs import Problem

_WINDOW = 3  # so narrow that one key more moves the answer by half its size
_REACHES = {"diagonal": 0, "symmetric": _WINDOW, "open": -1}


def usual_window(binding: Binding) -> list[str]:
    """The ways in which the window parameter may count, most likely first.

    Its name and default settle that, but for one number called `window` or `window_size`, which libraries use for both
    counts.
    """
    role = binding.first(*support.WINDOW_ROLES)
    if role in ("", "window_left"):
        return ["left"]
    slot = binding[role]
    counts = ["keys"] if role == "sliding_window" else ["keys", "left"]
    pairs = ["pair", "pair_of_none"]
    if isinstance(slot.default, tuple | list):
        return pairs[1:] if None in slot.default else pairs[:1]
    if isinstance(slot.default, int):
        return counts
    return counts + pairs if role == "sliding_window" else pairs + counts


class OptionProbe:
    """Each step adds to `conventions`, and leaves alone what was declared. `case` is one that the function accepts."""

    def __init__(self, prober: Prober, conventions: Conventions, case: Case) -> None:
        self.prober, self.binding, self.conventions, self.case = prober, prober.binding, conventions, case
        self.remarks: list[str] = []
        self.can_be_causal = "causal" in self.binding or conventions["always_causal"] == "yes"

    def probe(self) -> Conventions:
        if self.can_be_causal:
            self._alignment(self.case.replace(causal="bottom_right"))
        if self.binding.first(*support.WINDOW_ROLES):
            self._window()
        if not self.can_be_causal:
            self._alignment_without_causal()
        for role in MATRIX_ROLES:
            if role in self.binding and self.case.storage == "dense":
                self._matrix(role)
        if "dropout" in self.binding and self.binding["dropout"].default is None and not self.case.paged:
            self._dropout()
        if support.has_descales(self.binding):
            self._descales()
        return self.conventions

    def _alignment(self, causal: Case) -> None:
        if "causal" in self.conventions.known:
            return
        longer = 2 * causal.kv_len
        shapes = [{"kv_len": longer}, {"q_len": longer}, {"q_len": 1}]
        refused = True
        for case in (causal.replace(**shape) for shape in shapes):
            if "cu_seqlens" in self.binding or support.misfit(self.binding, self.conventions, case):
                continue
            problem = self.prober.problem(case)
            try:
                got = self.prober.output(self.conventions, case, problem)
            except Failed as failure:
                refused &= origin_of(failure.error) in (Origin.CHECK, Origin.NATIVE, Origin.MISMATCH)
                continue
            rows = slice(-case.kv_len, None)  # these see a key under either alignment
            sides = ("top_left", "bottom_right")
            distances = {side: distance(got[:, rows], truth(problem, causal=side)[:, rows]) for side in sides}
            self.conventions |= {"causal": closest(distances)}
            return
        self.conventions |= {"causal": "square" if refused else "top_left"}

    def _alignment_without_causal(self) -> None:
        """Finds the alignment from another option that has a diagonal, such as a window or ALiBi."""
        if "causal" in self.conventions.known:
            return
        case = self.case.replace(kv_len=2 * self.case.kv_len)
        if self.binding.first(*support.WINDOW_ROLES) and self.conventions["window"] != "none":
            case = case.replace(window=(_WINDOW, _REACHES.get(self.conventions["window_reach"], 0)))
        elif name := self.binding.first(*(name for name in PLAIN_OPTIONS if AXES[name].has_diagonal)):
            case = case.replace(**{name: OPTIONS[name].example})
        else:
            return
        problem = self.prober.problem(case)
        top_left = truth(problem, diagonals=(0,) * case.batch)
        found = attempt(lambda: distance(self.prober.output(self.conventions, case, problem), top_left))
        self.conventions |= {"causal": "top_left" if found < FITS else "bottom_right"}

    def _window(self) -> None:
        role = self.binding.first(*support.WINDOW_ROLES)
        declared = self.conventions.known.get("window")
        counts = [declared] if declared else usual_window(self.binding)
        if role == "window_left":
            counts = ["left"]
        one_number = not counts[0].startswith("pair") and "window_right" not in self.binding
        self.conventions |= {"window": counts[0]}
        if len(counts) == 1 and (self.can_be_causal or not one_number):
            return
        side = self.conventions["causal"].replace("square", "top_left") if self.can_be_causal else "none"
        case = self.case.replace(window=(_WINDOW, 0), causal=side)
        distances: dict[str, float] = {}
        errors = []
        for count in counts:
            pair = count.startswith("pair")
            if distances and pair != next(iter(distances)).startswith("pair"):
                break  # it answered to one form, and a fault there must not give way to the other
            # An open side tells -1 from None.
            asked = case.replace(window=(_WINDOW, -1)) if pair else case
            problem = self.prober.problem(asked)
            try:
                got = self.prober.output(self.conventions | {"window": count}, asked, problem)
            except Failed as failure:
                errors.append(failure.error)
                continue
            reaches = {"causal": asked.window[1]} if pair or self.can_be_causal else _REACHES
            for reach, right in reaches.items():
                distances[f"{count} {reach}"] = distance(got, truth(problem, window=(_WINDOW, right)))
            if min(distances.values()) < FITS:
                break
        if distances:
            fitting = [name for name, found in distances.items() if found < FITS]
            count, reach = (fitting[0] if fitting else closest(distances)).split()
            self.conventions |= {"window": count, "window_reach": reach}
        elif len(counts) > 1:
            self._give_up("window", role, errors[0])

    def _matrix(self, role: str) -> None:
        """Finds the shape by what the function accepts, and the kind by what it computes."""
        declared, name = self.conventions.known.get(role), self.binding[role].name.lower()
        kinds = ["additive"] if role == "bias" else ["bool", "additive", "ones"]
        if name == "key_padding_mask":  # torch hides the keys that are True, and flash-attn's tests keep them
            kinds.insert(1, "hidden")
        kinds = [declared.replace("both", "bool")] if declared else kinds
        shapes = ("bk", "broadcast") if role == "padding_mask" else MATRIX_SHAPES[1:]
        # Passed as the only matrix, whatever other parameters there are.
        alone = self.conventions | {other: "none" for other in MATRIX_ROLES if other != role}
        case = self.case.replace(mask="random")
        errors: list[BaseException] = []

        def answers(shape: str, problem: Problem, kinds: list[str]) -> dict[str, torch.Tensor]:
            found = {}
            for kind in kinds:
                try:
                    found[kind] = self.prober.output(alone | {role: kind, f"{role}_shape": shape}, case, problem)
                except Failed as failure:
                    errors.append(failure.error)
            return found

        accepted: list[tuple[str, str]] = []
        for shape in shapes:
            problem = self._masked(case, "bk" if role == "padding_mask" else shape)
            if found := answers(shape, problem, kinds):
                kind, fits = _kind(found, problem)
                accepted.insert(0 if fits else len(accepted), (shape, kind))
                if fits or shape == "bhqk":  # a function that answers to the full mask gets no smaller one
                    break
        if not accepted:
            return self._give_up(role, role, errors[0])
        shape, kind = accepted[0]
        if shape == "bhqk" and all(answers("broadcast", self._masked(case, s), [kind]) for s in ("bk", "qk")):
            shape = "broadcast"
        self.conventions |= {role: declared or kind, f"{role}_shape": shape}
        return None

    def _masked(self, case: Case, shape: str) -> Problem:
        """With a random mask that varies along the axes of `shape`."""
        problem = self.prober.problem(case)
        assert problem.mask is not None
        # Few visible keys, so that the wrong ones give a very different answer; the first stays visible.
        mask = ~problem.mask
        mask[..., 0] = True
        return problem.replace(mask=mask[tuple(slice(None if axis in shape else 1) for axis in "bhqk")])

    def _dropout(self) -> None:
        """A parameter that is None by default may want an `nn.Dropout`."""
        case = self.case.replace(dropout=0.5)
        try:
            self.prober.output(self.conventions, case, self.prober.problem(case))
        except Failed as failure:
            if isinstance(failure.error, TypeError | AttributeError):
                self._give_up("dropout", "dropout", failure.error)

    def _descales(self) -> None:
        def takes(descale: str) -> bool:
            case = self.case.replace(dtype="e4m3", descale=descale)
            return attempt(lambda: self.prober.distance(self.conventions, case, self.prober.problem(case))) < math.inf

        shapes = [shape for shape in ("tensor", "head") if takes(shape)]
        self.conventions |= {"descale_shape": shapes[0] if len(shapes) == 1 else "any"}

    def _give_up(self, key: str, role: str, error: BaseException) -> None:
        self.conventions |= {key: "none"}
        self.remarks.append(f"{self.binding[role].name} took none of its usual forms: {describe(error)}")


def _kind(answers: dict[str, torch.Tensor], problem: Problem) -> tuple[str, bool]:
    """How the mask is read, given the answer to each kind that the function accepted; and whether that fits."""
    assert problem.mask is not None
    true = truth(problem)
    distances = {kind: distance(got, true) for kind, got in answers.items()}
    fitting = [kind for kind, found in distances.items() if found < FITS]
    if "additive" in fitting and "bool" in answers:
        # It has no path of its own for booleans only if it adds them as numbers. A wrong path must fail.
        added = truth(problem, mask=None, bias=problem.mask.to(problem.q.dtype))
        if "hidden" not in fitting:
            return "additive" if distance(answers["bool"], added) < FITS else "both", True
    if "bool" in answers and not {"bool", "hidden", "additive"} & set(fitting):
        return "bool", False
    return (fitting[0], True) if fitting else (closest(distances), False)
