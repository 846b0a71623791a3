"""Probes how a function reads its options: the causal alignment, windows, masks, dropout and descales."""

import math
import re
from collections.abc import Callable
from functools import partial

import torch

from attncheck.attention.options import OPTIONS
from attncheck.backends.function import support
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import MATRIX_SHAPES, Conventions
from attncheck.backends.function.near_names import names_a_cache
from attncheck.backends.function.prober import FITS, Failed, Prober, closest, distance, truth
from attncheck.backends.function.roles import MATRIX_ROLES, PLAIN_OPTIONS, WINDOW_ROLES
from attncheck.backends.refusal import Origin, depth_of, describe, origin_of
from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.inputs import Problem

_WINDOW = 3  # so narrow that one key more moves the answer by half its size
_FUNCTIONS = [name for name in PLAIN_OPTIONS if OPTIONS[name].kind == "function"]
_KEEP_MASK = re.compile(r"(attn_)?(drop(out)?|keep)_mask")
_MIXED_DTYPES = re.compile("expected scalar type|to have the same dtype")
_REACHES = {"diagonal": 0, "symmetric": _WINDOW, "open": -1}


def usual_window(binding: Binding) -> list[str]:
    """Returns the ways in which the window parameter may count, most likely first.

    `sliding_window` always counts the diagonal. Libraries use the other names of one number for both counts.
    """
    role = binding.first(*WINDOW_ROLES)
    if role in ("", "window_left"):
        return ["left"]
    slot = binding[role]
    counts = ["keys", "left", "width"] if role == "window" else ["keys", "left"]
    counts = ["keys"] if role == "sliding_window" and slot.name != "sliding_window_size" else counts
    pairs = ["pair", "pair_of_none"]
    if isinstance(slot.default, tuple | list):
        return pairs[1:] if None in slot.default else pairs[:1]
    if slot.is_number:
        return counts
    return counts + pairs if role == "sliding_window" or slot.guessed else pairs + counts


class OptionProbe:
    """Each step adds to `conventions`, and leaves alone what was declared. `case` is one that the function accepts."""

    def __init__(self, prober: Prober, conventions: Conventions, case: Case) -> None:
        self.prober, self.binding, self.conventions, self.case = prober, prober.binding, conventions, case
        self.remarks: list[str] = []
        self.can_be_causal = "causal" in self.binding or conventions["always_causal"] == "yes"

    def probe(self) -> Conventions:
        binding, has_window = self.binding, bool(self.binding.first(*WINDOW_ROLES))
        steps: list[tuple[str, bool, Callable[[], None]]] = [
            ("the causal mask", self.can_be_causal, self._alignment),
            ("the window", has_window, self._window),
            ("the window", has_window, self._window_of_zero),
            ("the window", has_window and "module" in binding, self._window_in_the_mask),
            ("the diagonal", not self.can_be_causal, self._alignment_without_causal),
            ("ALiBi", "alibi" in binding, self._alibi),
            ("sinks", "sinks" in binding and not self.case.sinks, self._sinks),
            ("sinks", "sinks" in binding and not self.case.sinks, self._sinks_in_half_precision),
            *(
                (f"the {role}", role in binding and self.case.storage == "dense", partial(self._matrix, role))
                for role in MATRIX_ROLES
            ),
            ("the padding mask", "padding_mask" in binding and self.can_be_causal, self._padded_end),
            ("the padding mask", self.case.storage == "dense" and self.case.square, self._padded_queries),
            *((name, name in binding, partial(self._function, name)) for name in _FUNCTIONS),
            ("dropout", "dropout" in binding and binding["dropout"].default is None, self._dropout),
            ("dropout", "dropout" in binding and any(map(_KEEP_MASK.fullmatch, binding.untested)), self._keep_mask),
            ("shared K and V", self.case.shared_kv, self._latent_sizes),
            ("fp8", "k_descale" in binding and "v_descale" in binding, self._descales),
        ]
        for self.prober.topic, applies, step in steps:
            if applies:
                step()
        return self.conventions

    def _alignment(self) -> None:
        if "causal" in self.conventions.known:
            return
        if "q_offset" in self.binding:
            self.conventions |= {"causal": "bottom_right"}
            return
        causal = self.case.replace(causal="bottom_right")
        longer = 2 * causal.kv_len
        shapes = [{"kv_len": longer}, {"q_len": longer}, {"q_len": 1}]
        refused = True
        for case in (causal.replace(**shape) for shape in shapes):
            if support.misfit(self.binding, self.conventions, case):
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
            side = closest(distances)
            if distances[side] > FITS > distance(got, truth(problem, causal="none")) and "causal" in self.binding:
                # The flag is ignored, so only its name tells. `is_causal` is PyTorch's, whose diagonal is top-left.
                side = "top_left" if self.binding["causal"].name == "is_causal" else "bottom_right"
            self.conventions |= {"causal": "bottom_right" if side == "top_left" and self._decodes() else side}
            return
        self.conventions |= {"causal": "square" if refused else "top_left"}

    def _decodes(self) -> bool:
        """Returns whether one causal query sees all of a cache. A top-left mask for more is then only for prefill."""
        case = self.case.replace(causal="bottom_right", q_len=1)
        is_named = "k" in self.binding and names_a_cache(self.binding["k"].name)
        has_cache = self.case.paged or "kv_lens" in self.binding or is_named
        fits = has_cache and not support.misfit(self.binding, self.conventions, case)
        return fits and self.prober.distance(self.conventions, case) < FITS

    def _alignment_without_causal(self) -> None:
        """Finds the alignment from another option that has a diagonal, such as a window or ALiBi."""
        if "causal" in self.conventions.known:
            return
        case = self.case.replace(kv_len=2 * self.case.kv_len)
        if support.misfit(self.binding, self.conventions, case):
            return
        if self.binding.first(*WINDOW_ROLES) and self.conventions["window"] != "none":
            case = case.replace(window=(_WINDOW, _REACHES.get(self.conventions["window_reach"], 0)))
        elif name := self.binding.first(*(name for name in PLAIN_OPTIONS if AXES[name].has_diagonal)):
            case = case.replace(**{name: OPTIONS[name].example})
        else:
            return
        problem = self.prober.problem(case)
        top_left = truth(problem, diagonals=(0,) * case.batch)
        found = self._distance_from(top_left, case)
        self.conventions |= {"causal": "top_left" if found < FITS else "bottom_right"}

    def _distance_from(self, answer: torch.Tensor, case: Case) -> float:
        try:
            return distance(self.prober.output(self.conventions, case, self.prober.problem(case)), answer)
        except Failed:
            return math.inf

    @property
    def _side(self) -> str:
        return self.conventions["causal"].replace("square", "top_left") if self.can_be_causal else "none"

    def _window(self) -> None:
        role = self.binding.first(*WINDOW_ROLES)
        declared = self.conventions.known.get("window")
        counts = [declared] if declared else usual_window(self.binding)
        if role == "window_left":
            counts = ["left"]
        one_number = not counts[0].startswith("pair") and "window_right" not in self.binding
        self.conventions |= {"window": counts[0]}
        if len(counts) == 1 and (self.can_be_causal or not one_number):
            return
        case = self.case.replace(window=(_WINDOW, 0), causal=self._side)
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

    def _window_of_zero(self) -> None:
        if self.conventions["window"] == "left":
            case = self.case.replace(window=(0, 0), causal=self._side)
            if self._distance_from(truth(self.prober.problem(case), window=(-1, -1)), case) < FITS:
                self.conventions |= {"window_zero": "off"}

    def _window_in_the_mask(self) -> None:
        """Leaves out a window that has no effect. transformers passes it to every function, and masks it besides."""
        case = self.case.replace(window=(_WINDOW, 0), causal=self._side)
        if self._distance_from(truth(self.prober.problem(case), window=(-1, -1)), case) < FITS:
            self.conventions |= {"window": "none"}
            name = self.binding[self.binding.first(*WINDOW_ROLES)].name
            self.remarks.append(
                f"{name} has no effect. That is right only if its caller puts the window into the mask."
            )

    def _sinks(self) -> None:
        """Gives up on a parameter that wants a tensor with more axes, such as sink tokens."""
        case = self.case.replace(sinks=True)
        try:
            self.prober.output(self.conventions, case, self.prober.problem(case))
        except Failed as failure:
            if isinstance(failure.error, IndexError) and "Dimension out of range" in str(failure.error):
                self.conventions = self.conventions.without_role("sinks")
                self.remarks.append(
                    f"{self.binding['sinks'].name} is not one logit for each head: {describe(failure.error)}"
                )

    def _sinks_in_half_precision(self) -> None:
        """Finds whether float32 sinks widen its weights, so that torch refuses their product with V."""
        case = self.case.replace(sinks=True, dtype="bf16" if self.case.dtype == "fp32" else self.case.dtype)
        try:
            self.prober.output(self.conventions, case, self.prober.problem(case))
        except Failed as failure:
            if isinstance(failure.error, RuntimeError) and _MIXED_DTYPES.search(str(failure.error)):
                self.conventions |= {"sink_dtype": "input"}

    def _alibi(self) -> None:
        cases = {shape: self.case.replace(alibi=shape, causal=self._side) for shape in ("head", "batch")}
        taken = [shape for shape, case in cases.items() if self.prober.distance(self.conventions, case) < math.inf]
        if len(taken) == 1:
            self.conventions |= {"alibi_shape": taken[0]}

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
            return self._give_up(role, role, max(errors, key=depth_of))
        shape, kind = accepted[0]
        if shape == "bhqk" and all(answers("broadcast", self._masked(case, s), [kind]) for s in ("bk", "qk")):
            shape = "broadcast"
        self.conventions |= {role: declared or kind, f"{role}_shape": shape}
        return None

    def _padded_end(self) -> None:
        """Finds whether a padding mask shortens the sequence, and so moves a bottom-right diagonal."""
        case = self.case.replace(mask="padding", causal="bottom_right")
        is_carrier = support.carrier(self.binding, self.conventions, "mask") == "padding_mask"
        if not is_carrier or self.conventions["causal"] != "bottom_right" or case.storage != "dense":
            return
        problem, kept = self._padded(case)
        try:
            got = self.prober.output(self.conventions, case, problem)
        except Failed:
            return
        if distance(got, truth(problem, diagonals=(kept - case.q_len,) * case.batch)) < FITS:
            self.conventions |= {"padded_end": "mask"}

    def _padded_queries(self) -> None:
        """Finds whether a mask with only the keys' axis also marks the queries, as it does in self-attention."""
        role = support.carrier(self.binding, self.conventions, "mask")
        if not role or self.conventions[f"{role}_shape"] != "bk":
            return
        case = self.case.replace(mask="padding")
        problem, kept = self._padded(case)
        try:
            got = self.prober.output(self.conventions, case, problem)
        except Failed:
            return
        true = truth(problem)
        if distance(got[:, :kept], true[:, :kept]) < FITS < distance(got[:, kept:], true[:, kept:]):
            self.conventions |= {"padded_queries": "hidden"}
            self.remarks.append(
                f"{self.binding[role].name} also hides the queries at the padded positions, so masks are not tested."
            )

    def _padded(self, case: Case) -> tuple[Problem, int]:
        """Returns a problem whose mask hides the last quarter of the keys, and the number that it keeps."""
        problem, kept = self.prober.problem(case), case.kv_len - case.kv_len // 4
        mask = torch.arange(case.kv_len, device=problem.q.device) < kept
        return problem.replace(mask=mask.repeat(case.batch, 1, 1, 1)), kept

    def _masked(self, case: Case, shape: str) -> Problem:
        """Returns a problem with a random mask that varies along the axes of `shape`."""
        problem = self.prober.problem(case)
        assert problem.mask is not None
        # Few visible keys, so that the wrong ones give a very different answer; the first stays visible.
        mask = ~problem.mask
        mask[..., 0] = True
        return problem.replace(mask=mask[tuple(slice(None if axis in shape else 1) for axis in "bhqk")])

    def _function(self, role: str) -> None:
        """Gives up on a parameter that wants another kind of function, such as one written in Triton."""
        case = self.case.replace(**{role: OPTIONS[role].example})
        try:
            self.prober.output(self.conventions, case, self.prober.problem(case))
        except Failed:
            self.conventions = self.conventions.without_role(role)

    def _latent_sizes(self) -> None:
        if self.case.v_dim == self.case.dim:
            self.conventions |= {"latent_sizes": "whole"}
            return
        case = self.case.replace(dim=96, v_dim=64)
        # Small scores would hide a product that runs on into the next row.
        if self.prober.distance(self.conventions, case, self.prober.problem(case, quiet=False)) < FITS:
            self.conventions |= {"latent_sizes": "any"}

    def _dropout(self) -> None:
        """Gives up on a parameter that is None by default and that wants an `nn.Dropout`."""
        if self.case.paged:
            return
        case = self.case.replace(dropout=0.5)
        try:
            self.prober.output(self.conventions, case, self.prober.problem(case))
        except Failed as failure:
            if isinstance(failure.error, TypeError | AttributeError):
                self._give_up("dropout", "dropout", failure.error)

    def _keep_mask(self) -> None:
        """Leaves dropout out if the function drops nothing until its caller says which weights to keep."""
        case = self.case.replace(dropout=0.5)
        try:
            got = self.prober.output(self.conventions, case, self.prober.problem(case))
        except Failed:
            return
        undropped = truth(self.prober.problem(self.case))
        if min(distance(got, undropped), distance(got, undropped / (1 - case.dropout))) < FITS:
            self.conventions |= {"dropout": "none"}

    def _descales(self) -> None:
        """Finds which inputs it takes in fp8, and the shape of their descales."""
        accepted: dict[tuple[str, str], float] = {}
        cases = {shape: self.case.replace(dtype="e4m3", descale=shape) for shape in ("tensor", "head")}
        for inputs in ["all"] * ("q_descale" in self.binding) + ["cache"] + ["folded"] * ("scale" in self.binding):
            for shape in ("tensor", "head") if inputs == "all" else ("tensor",):
                found = self.prober.distance(self.conventions | {"fp8": inputs}, cases[shape])
                accepted |= {(inputs, shape): found} if found < math.inf else {}
            if min(accepted.values(), default=math.inf) < FITS:
                break
        if not accepted:
            self.conventions |= {} if "q_descale" in self.binding else {"fp8": "none"}
            return
        (inputs, _), least = min(accepted.items(), key=lambda item: item[1] >= FITS)
        shapes = [shape for each, shape in accepted if each == inputs]
        self.conventions |= {"fp8": inputs, "descale_shape": shapes[0] if len(shapes) == 1 else "any"}
        switches = [name for name in self.binding.untested if re.search("quant|fp8|dtype|mode", name)]
        if least >= FITS and (switches or self.binding["k_descale"].guessed):
            self.conventions |= {"fp8": "none"}
            hint = f" They may need --arg {switches[0]}=VALUE." if switches else ""
            self.remarks.append(f"Not tested in fp8: its scales did not have the effect of descales.{hint}")

    def _give_up(self, key: str, role: str, error: BaseException) -> None:
        self.conventions |= {key: "none"}
        self.remarks.append(f"{self.binding[role].name} took none of its usual forms: {describe(error)}")


def _kind(answers: dict[str, torch.Tensor], problem: Problem) -> tuple[str, bool]:
    """Returns how the mask is read, given the answer to each kind that the function accepted; and whether that fits."""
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
