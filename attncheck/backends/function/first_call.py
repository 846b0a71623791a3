"""Finds a call that the function accepts, and with it the layouts of its inputs and its output."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from attncheck.attention import layouts
from attncheck.attention.option import NEVER_OFF
from attncheck.attention.options import OPTIONS
from attncheck.backends.function import support
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import Conventions, storage_key
from attncheck.backends.function.declaration import Declaration
from attncheck.backends.function.prober import FITS, Failed, Prober, closest, distance, tensors_in, truth
from attncheck.backends.function.roles import PLAIN_OPTIONS, ROLES
from attncheck.backends.function.source import needs_idle_value
from attncheck.cases import Case, Selector
from attncheck.inputs import Problem

_DIMS = (64, 128, 32, 16, 256)
# Whole tiles and a different size on each axis, then shapes for functions that refuse those.
_SHAPES = (
    {"batch": 2, "heads": 3, "q_len": 128, "kv_len": 128},
    {"batch": 2, "heads": 4, "q_len": 256, "kv_len": 256, "page_size": 256},
    {"batch": 2, "heads": 4, "q_len": 1, "kv_len": 128, "page_size": 32},
    {"batch": 2, "heads": 4, "q_len": 8, "kv_len": 8},
    {"batch": 1, "heads": 1, "q_len": 128, "kv_len": 128},
)
_MAX_IDLE_CHOICES = 12
_FLASH_NAMES = {"softmax_scale", "alibi_slopes", "return_attn_probs", "cu_seqlens_q", "cache_seqlens", "qkv"}
_UNPACKING = re.compile(r"^\s*\(?\s*\w+, *(\w+), *(\w+), *\w+\s*\)? *= *\w+\.(?:shape|size\(\))\s*$", re.MULTILINE)
_HEADS = re.compile(r"h|h_?[qk]\w*|[nq]_?h|\w*heads?(_\w+)?", re.IGNORECASE)

_Form = tuple[str, str]  # the layouts of q, and of k and v


@dataclass
class Found:
    case: Case
    conventions: Conventions
    distance: float


def likely_layout(binding: Binding) -> str:
    """From how the source unpacks a shape, or else from whose names it uses. It only decides what is tried first."""
    for second, third in _UNPACKING.findall(binding.target.source):
        if bool(_HEADS.fullmatch(second)) != bool(_HEADS.fullmatch(third)):
            return "bhsd" if _HEADS.fullmatch(second) else "bshd"
    return "bshd" if any(slot.name in _FLASH_NAMES for slot in binding.slots) else "bhsd"


def forms(binding: Binding, storage: str) -> list[list[_Form]]:
    """By rank, most likely first. A function that answers in one rank is never tried in the next: a mistake in an
    axis number could vanish there."""
    likely = likely_layout(binding)
    four = [likely, "bshd" if likely == "bhsd" else "bhsd"]
    options = support.stored_options(binding, storage)
    if "paged" in options:
        queries = [["(bs)hd"], four] if "packed_q" in options else [four, ["(bs)hd"]]
        return [[(q, kv) for q in rank for kv in ("bshd", "bhsd")] for rank in queries]
    if "packed_k" in options:
        ranks = [["(bs)hd", "h(bs)d"], *[four] * (storage == "packed")]
        return [[(layout, layout) for layout in rank] for rank in ranks]
    ranks = [[*four, "sbhd"], ["(bh)sd", "(bs)hd"], ["bskgd", "bkgsd"], ["(bhs)d"]]
    if "heads" in binding:
        ranks.insert(1, ["bs(hd)", "sb(hd)"])
    same = [[(layout, layout) for layout in rank] for rank in ranks]
    decode = [("(bs)hd", kv) for kv in four]
    return [decode] if "packed_q" in options else [*same[:-1], decode, same[-1]]


class CallSearch:
    """For one storage. `errors` keeps what the function raised."""

    def __init__(self, prober: Prober, conventions: Conventions, storage: str, declaration: Declaration) -> None:
        self.prober, self.conventions, self.storage, self.declaration = prober, conventions, storage, declaration
        self.binding = prober.binding
        self.errors: list[tuple[Case, str, BaseException]] = []

    def run(self, like: Case | None = None) -> Found | None:
        """`like` is a case that the function accepted in another storage."""
        for ranked in self._ranks():
            accepted: dict[tuple[_Form, int], Found] = {}
            for case, (index, idle), form in itertools.product(self._cases(like), enumerate(self._idles()), ranked):
                if (form, index) in accepted or any(_kind(case) != _kind(f.case) for f in accepted.values()):
                    continue
                if found := self._try(case, form, idle):
                    if found.distance < FITS:
                        return found
                    accepted[form, index] = found
            if accepted:
                return self._closest(list(accepted.values()))
        return None

    def _key(self, name: str) -> str:
        return storage_key(name, self.storage)

    def _ranks(self) -> list[list[_Form]]:
        q, kv = (self.conventions.known.get(self._key(name)) for name in ("layout", "kv_layout"))
        ranks = forms(self.binding, self.storage)
        if q:
            pools = ["bshd", "bhsd"] if "paged" in self.storage else [q]
            return [[(q, each) for each in ([kv] if kv else pools)]]
        return [list(dict.fromkeys((each, kv or own) for each, own in rank)) for rank in ranks]

    def _idles(self) -> list[dict[str, str]]:
        """Ways to switch off the options that cannot be left out, most likely first."""
        roles = [s.role for s in self.binding.slots if s.role and needs_idle_value(s) and len(ROLES[s.role].idle) > 1]
        roles = [role for role in roles if f"idle_{role}" not in self.conventions.known]
        picks = sorted(itertools.product(*(range(len(ROLES[role].idle)) for role in roles)), key=sum)
        return [
            {f"idle_{role}": ROLES[role].idle[index] for role, index in zip(roles, pick, strict=True)}
            for pick in picks[:_MAX_IDLE_CHOICES]
        ]

    def _cases(self, like: Case | None) -> Iterator[Case]:
        on_cpu = self.prober.device.type == "cpu"
        dtypes: Sequence[str] = self.declaration.dtypes or (
            *(("fp32", "fp16", "bf16") if on_cpu else ("fp16", "bf16", "fp32")),
            *["e4m3"] * support.has_descales(self.binding),
        )
        dims = sorted(self.declaration.dims, key=lambda dim: abs(dim - _DIMS[0])) or _DIMS
        if like:
            dtypes, dims = dict.fromkeys([like.dtype, *dtypes]), dict.fromkeys([like.dim, *dims])  # type: ignore[assignment]
        causal = ["none", "bottom_right"] if "causal" in self.binding else ["none"]
        descale = "tensor" if support.has_descales(self.binding) else "none"
        cases = [
            Case(dtype, dim=dim, causal=mode, storage=self.storage, lengths="full", descale=descale, **shape)  # type: ignore[arg-type]
            for shape in _SHAPES
            for dim in list(dims)[: None if shape is _SHAPES[0] else 2]
            for dtype in dtypes
            for mode in causal
        ]
        # Outside its declared limits a kernel may go out of bounds; but a selector may also exclude every probe.
        assumed = Selector(self.declaration.assume)
        yield from [case for case in cases if assumed.matches(case)] or cases

    def _try(self, case: Case, form: _Form, idle: dict[str, str]) -> Found | None:
        conventions = self.conventions | idle | {self._key("layout"): form[0], self._key("kv_layout"): form[1]}
        case = self._fitted(case, conventions)
        problem = self.prober.problem(case)
        try:
            _, (result, buffer, _) = self.prober.run(conventions, case, problem, raw=True)
        except Failed as failure:
            self.errors.append((case, form[0], failure.error))
            return None
        outputs = {"": buffer} if buffer is not None else tensors_in(result)
        readings = list(self._readings(outputs, conventions, problem))
        if not readings:
            shapes = " and ".join(str(tuple(x.shape)) for x in outputs.values()) or f"a {type(result).__name__}"
            self.errors.append((case, form[0], ValueError(f"it returned {shapes}, which is no output for this input")))
            return None
        truths = {"no": truth(problem, causal="none"), "yes": truth(problem, causal="bottom_right")}
        # An ignored flag must not hide the layout. Both errors are in one unit, so that they can be compared.
        unit = truths["no"].norm() / truths["yes"].norm()
        least, changes = math.inf, {}
        for reading, out in readings:
            apart = {"no": distance(out, truths["no"]), "yes": distance(out, truths["yes"]) / float(unit)}
            is_causal = closest(apart)
            if (found := distance(out, truths[is_causal])) < least:
                free = "causal" not in self.binding and "always_causal" not in conventions.known
                least, changes = found, reading | ({"always_causal": is_causal} if free else {})
        conventions |= changes
        always = conventions["always_causal"] == "yes"
        return Found(case.replace(causal="bottom_right") if always else case, conventions, least)

    def _fitted(self, case: Case, conventions: Conventions) -> Case:
        """The nearest case that the layouts have room for, with the options that cannot be switched off."""
        if "g" in conventions.layout("q", self.storage):
            case = case.replace(heads=2 * case.heads + 4, kv_heads=case.heads + 2)
        for change in ({}, {"batch": 1}, {"q_len": 1}, {"batch": 1, "heads": 1, "kv_heads": 1}):
            if not support.misfit(self.binding, conventions, case.replace(**change)):
                case = case.replace(**change)
                break
        always: dict[str, object] = {name: OPTIONS[name].example for name in PLAIN_OPTIONS}
        if self.storage == "dense":
            always |= {"mask": "padding", "padding_mask": "padding"}
        for role, value in always.items():
            if role in self.binding and conventions[f"idle_{role}"] == NEVER_OFF:
                case = case.replace(**{role.removeprefix("padding_"): value})
        return case

    def _readings(
        self, outputs: dict[str, Tensor], conventions: Conventions, problem: Problem
    ) -> Iterator[tuple[dict[str, str], Tensor]]:
        """Each way to read a returned tensor as the output (B, Sq, H, Dv)."""
        declared, own = conventions.known.get(self._key("out_layout")), conventions.layout("q", self.storage)
        candidates = [declared or own] if declared or "out" in self.binding else [own, *layouts.OUTPUTS]
        for (item, x), layout in itertools.product(outputs.items(), dict.fromkeys(candidates)):
            if (out := layouts.read(x, layout, sizes_of(problem, self.storage))) is not None:
                yield {self._key("out_layout"): layout, "out_item": item}, out.reshape(*problem.q.shape[:3], -1)

    def _closest(self, accepted: list[Found]) -> Found:
        """Nothing fits. Only the right layout takes keys that are longer than the queries and not more heads."""
        takes_longer_keys = [found for found in accepted if len(accepted) > 1 and self._takes_longer_keys(found)]
        best, *others = takes_longer_keys or accepted
        for found in others:
            if found.distance < 0.5 * best.distance:
                best = found
        return Found(best.case, best.conventions | {"fit": "closest"}, best.distance)

    def _takes_longer_keys(self, found: Found) -> bool:
        case = found.case.replace(kv_len=found.case.kv_len * 3 // 2)
        try:
            self.prober.output(found.conventions, case, self.prober.problem(case))
        except Failed:
            return False
        return True


def sizes_of(problem: Problem, storage: str) -> dict[str, int]:
    """Of the output's axes, for a probe: its sequences all have their full length."""
    batch, heads, q_len, _ = problem.shape
    tokens = {"b": 1, "s": batch * q_len} if "packed" in storage else {"b": batch, "s": q_len}
    return tokens | {"h": heads, "k": problem.k.shape[2], "g": problem.group, "d": problem.v.shape[-1]}


def _kind(case: Case) -> tuple[str, int]:
    return case.dtype, case.dim
