"""Finds a call that the function accepts and answers rightly, and with it the layouts of its inputs and its output.

A call is a choice of layouts, other conventions, dtype and sizes. The search starts from the most likely call and
changes one choice at a time. It goes on from each change that leads to another error or to a closer answer.
"""

import contextlib
import itertools
import math
import re
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from attncheck.attention import layouts
from attncheck.attention.option import NEVER_OFF
from attncheck.attention.options import OPTIONS
from attncheck.backends.function import addressing, forms, serving, support
from attncheck.backends.function.conventions import WORDS, Conventions, storage_key
from attncheck.backends.function.declaration import Declaration
from attncheck.backends.function.demands import demanded_sizes
from attncheck.backends.function.prober import FITS, Failed, Prober, closest, distance, tensors_in, truth
from attncheck.backends.function.roles import PLAIN_OPTIONS
from attncheck.backends.refusal import describe
from attncheck.backends.spec import Fatal
from attncheck.cases import Case, Selector
from attncheck.cases.axes import DEFAULTS
from attncheck.errors import UsageError
from attncheck.inputs import Problem

SECONDS = 60.0  # for the search in one storage
_DIMS = (64, 128, 32, 16, 256, 96)
# Whole tiles and a different size on each axis, then shapes for functions that refuse those.
_SHAPES = (
    {"batch": 2, "heads": 3, "q_len": 128, "kv_len": 128},
    {"batch": 2, "heads": 4, "q_len": 256, "kv_len": 256, "page_size": 256},
    {"batch": 2, "heads": 4, "q_len": 1, "kv_len": 128, "page_size": 32},
    {"batch": 2, "heads": 4, "q_len": 8, "kv_len": 8},
    {"batch": 2, "heads": 32, "kv_heads": 2, "q_len": 16, "kv_len": 128, "page_size": 64},
    {"batch": 1, "heads": 1, "q_len": 128, "kv_len": 128},
)
_GARBAGE = 4.0  # a distance that no mean of the values has
_MAX_FATAL = 3  # each costs a new worker
_MAX_ORIGINS = 12  # calls from which the search goes on, in one rank
# Words in an error that point at a choice.
_CLUES = {
    "dtype": r"dtype|float|half|fp\d|bf16",
    "dim": r"dim|head.size|\bL?[dk]\b",
    "form": r"shape|stride|dim|unpack|size|rank|layout",
    "shape": "group size",
    "causal": "causal",
    "as_cuda": "cuda|gpu",
    "arrays": r"numpy|array|jax",
    "index_dtype": r"int64|long|index",
    "starts": "start",
    "list_unit": "ind(ex|ices)",
    "list_layout": "ind(ex|ices)|topk",
}

_Choice = Mapping[str, Any]


@dataclass
class Found:
    case: Case
    conventions: Conventions
    distance: float
    keeps_dtype: bool = True
    demands: Mapping[str, int] = field(default_factory=dict)  # the sizes that its exceptions asked for


class _GivenUp(Exception):
    """The time is up, or too many calls have lost a worker."""


class CallSearch:
    """Searches in one storage. `errors` keeps what the function raised, and `answers` the calls that fit badly."""

    def __init__(self, prober: Prober, conventions: Conventions, storage: str, declaration: Declaration) -> None:
        self.prober, self.conventions, self.storage, self.declaration = prober, conventions, storage, declaration
        self.binding = prober.binding
        self.errors: list[tuple[Case, str, BaseException]] = []
        self.answers: list[Found] = []
        self._choices = forms.choices(self.binding, storage)
        self._outcomes: dict[str, Found | BaseException] = {}
        self._seconds_left, self._deadline = SECONDS, math.inf

    @property
    def timed_out(self) -> bool:
        return self._seconds_left <= 0

    def run(self, like: Found | None = None) -> Found | None:
        """Returns a call whose answer fits. `like` is one that did in another storage."""
        with self._timed():
            spaces = [self._space(rank, like) for rank in self._ranks(like)]
            # A kernel that reads pages by their strides answers to a q of any rank.
            first = self._try(_likeliest(spaces[0])) if "paged" in self.storage else None
            if isinstance(first, Found) and first.distance > _GARBAGE:
                spaces.reverse()
            for space in spaces:
                if (found := self._explore(space, _likeliest(space))) or (self.answers and "paged" not in self.storage):
                    return found
        return None

    def run_combinations(self) -> Found | None:
        """Tries dtypes and sizes in every combination, since one `assert` may ask for several things at once."""
        with self._timed():
            for space in (self._space(rank[:3], None) for rank in self._ranks(None)):
                for shape in _SHAPES:
                    varied = {name: space[name] for name in ("dim", "dtype", "causal", "form")}
                    varied["dim"] = space["dim"][: None if shape is _SHAPES[0] else 2]
                    for values in itertools.product(*varied.values()):
                        start = _likeliest(space) | dict(zip(varied, values, strict=True)) | {"shape": shape}
                        if isinstance(self._try(start), Found):
                            return self._explore(space, start)
        return None

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        self.prober.topic = f"how it takes {self.storage.replace('_', ' and ')} tensors"
        self._deadline = time.monotonic() + self._seconds_left
        with contextlib.suppress(_GivenUp):
            try:
                yield
            finally:
                self._seconds_left = self._deadline - time.monotonic()

    def _key(self, name: str) -> str:
        return storage_key(name, self.storage)

    def _ranks(self, like: Found | None) -> list[list[forms.Form]]:
        q, kv = (self.conventions.known.get(self._key(name)) for name in ("layout", "kv_layout"))
        ranks = forms.forms(self.binding, self.storage)
        if like and like.case.paged and "paged" in self.storage:
            kv = kv or like.conventions.layout("kv", like.case.storage)
        if q:
            pools = [pool for _, pool in ranks[0]] if "paged" in self.storage else [q]
            pools += [q.replace("k", "h").replace("g", "")]
            return [list(dict.fromkeys((q, kv or each) for each in pools))]
        return [list(dict.fromkeys((each, kv or own) for each, own in rank)) for rank in ranks]

    def _space(self, rank: list[forms.Form], like: Found | None) -> dict[str, Sequence[Any]]:
        """Returns the values of each choice, the most likely first."""
        on_cpu = self.prober.device.type == "cpu"
        dtypes = self.declaration.dtypes or (
            *(("fp32", "fp16", "bf16") if on_cpu else ("fp16", "bf16", "fp32")),
            *(["e4m3"] if support.has_descales(self.binding, self._in_fp8(self.conventions)) else []),
        )
        dims = sorted(self.declaration.dims, key=lambda dim: abs(dim - _DIMS[0])) or _DIMS
        return {
            "form": rank,
            **{key: values for key, values in self._choices.items() if key not in self.conventions.known},
            "causal": ["none", "bottom_right"] if self.binding.first("causal", "index_lists") else ["none"],
            "dtype": list(dict.fromkeys([like.case.dtype, *dtypes] if like else dtypes)),
            "dim": list(dict.fromkeys([like.case.dim, *dims] if like else dims)),
            "shape": _SHAPES,
            "demands": [dict(like.demands) if like else {}],
        }

    def _in_fp8(self, conventions: Conventions) -> Conventions:
        """Returns the conventions of a first call in fp8. Without a descale for q, only the cache has that format."""
        return conventions if "q_descale" in self.binding else Conventions({"fp8": "cache"}) | conventions.known

    def _explore(self, space: Mapping[str, Sequence[Any]], start: _Choice) -> Found | None:
        waiting, seen = [start], set[object]()
        origins: list[_Choice] = []
        while waiting:
            origin = waiting.pop(0)
            outcome = self._try(origin)
            if isinstance(outcome, Found) and outcome.distance < FITS:
                return self._improved(space, origin, outcome)
            seen.add(_signature(outcome))
            origins += [] if origin in origins else [origin]
            if len(origins) > _MAX_ORIGINS:
                break
            for choice, is_pointed_at in self._neighbours(space, origin, outcome):
                other = self._try(choice)
                if other is None or _signature(other) in seen or not _is_progress(outcome, other):
                    continue
                seen.add(_signature(other))
                if isinstance(other, Found) or is_pointed_at:
                    waiting[:0] = [choice, origin]
                    break
                waiting.append(choice)
        return None

    def _neighbours(
        self, space: Mapping[str, Sequence[Any]], origin: _Choice, outcome: Found | BaseException | None
    ) -> Iterator[tuple[_Choice, bool]]:
        """Yields the calls that differ in one choice, and whether the error points at that choice."""
        text = "" if not isinstance(outcome, BaseException) else f"{describe(outcome)} {_line(outcome)}"
        for case, _, error in [each for each in self.errors if each[2] is outcome]:
            for demands in demanded_sizes(error, case):
                yield {**origin, "demands": origin["demands"] | demands}, True
        clues = _CLUES | {f"idle_{slot.role}": re.escape(slot.name) for slot in self.binding.slots}
        pointed_at = [name for name in space if name in clues and re.search(clues[name], text, re.IGNORECASE)]
        # Libraries differ more often in what a list's entries count than in their layouts.
        likely = ["list_unit"] if isinstance(outcome, Found) and "list_unit" in space else []
        for name in dict.fromkeys([*pointed_at, *likely, *space]):
            values = space[name]
            if isinstance(outcome, Found):  # it is the meaning that is wrong. With one head, layouts would coincide
                values = {"dim": (), "arrays": (), "as_cuda": (), "shape": _SHAPES[2:4]}.get(name, values)
            for value in values:
                if value != origin[name]:
                    yield {**origin, name: value}, name in pointed_at

    def _improved(self, space: Mapping[str, Sequence[Any]], choice: _Choice, found: Found) -> Found:
        """Returns a call that tells more, if one fits: with several queries, and in a dtype that the output keeps."""
        if found.case.q_len == 1 and not addressing.only_decodes(self.binding, found.conventions, self.storage):
            others = [{**choice, "shape": choice["shape"] | {"q_len": 8}}]
            if "paged" in self.storage and self._key("layout") not in self.conventions.known:
                others.append({**choice, "form": ("(bs)hd", choice["form"][1])})  # one query may need no axis
            for each in others:
                if isinstance(other := self._try(each), Found) and other.distance < FITS:
                    choice, found = each, other
                    break
        for dtype in () if found.keeps_dtype else space["dtype"]:
            other = self._try({**choice, "dtype": dtype})
            if isinstance(other, Found) and other.distance < FITS and other.keeps_dtype:
                return other
        return found

    def _try(self, choice: _Choice) -> Found | BaseException | None:
        """Returns what a call gives. It is not made twice, nor at all if the declarations exclude it."""
        words = {key: value for key, value in choice.items() if key in WORDS and key != "causal"}
        words |= {"idle_v_descale": words["idle_k_descale"]} if "idle_k_descale" in words else {}
        if choice["form"][1] != "bhds":
            words.pop("k_words", None)
        layout, kv_layout = choice["form"]
        conventions = self.conventions | words | {self._key("layout"): layout, self._key("kv_layout"): kv_layout}
        conventions = self._in_fp8(conventions) if choice["dtype"] == "e4m3" else conventions
        try:
            case, conventions = self._case(choice, conventions)
        except UsageError:
            return None
        identity = f"{case.id} {conventions.known}"
        if identity not in self._outcomes:
            fatal = [error for *_, error in self.errors if isinstance(error, Fatal)]
            if time.monotonic() > self._deadline or len(fatal) >= _MAX_FATAL or any(each.hung for each in fatal):
                raise _GivenUp
            try:
                self._outcomes[identity] = found = self._answer(case, conventions)
                found.demands = choice["demands"]
                self.answers.append(found)
            except Failed as failure:
                self._outcomes[identity] = failure.error
                if choice.get("arrays") in (None, self._choices["arrays"][0]):
                    self.errors.append((case, layout, failure.error))
        return self._outcomes[identity]

    def _case(self, choice: _Choice, conventions: Conventions) -> tuple[Case, Conventions]:
        """Returns the nearest case that the layouts have room for, with the options that cannot be switched off."""
        axes = {**choice["shape"], **{name: choice[name] for name in ("dtype", "dim", "causal")}}
        if "g" in choice["form"][0]:
            axes |= {"heads": 2 * axes["heads"] + 4, "kv_heads": axes["heads"] + 2}
        if addressing.needs_prefix(self.binding):
            axes["kv_len"] += 2 * axes["q_len"] if axes["q_len"] > 1 else 0
        if addressing.has_one_set_of_offsets(self.binding, self.storage):
            conventions |= {"offsets_of": "keys"} if axes["q_len"] == 1 else {}
            axes["kv_len"] = axes["q_len"] if axes["q_len"] > 1 else axes["kv_len"]
        always: dict[str, object] = {name: OPTIONS[name].example for name in PLAIN_OPTIONS}
        if self.storage == "dense":
            always |= {"mask": "padding", "padding_mask": "padding"}
        for role, value in always.items():
            if role in self.binding and conventions[f"idle_{role}"] == NEVER_OFF:
                axes[role.removeprefix("padding_")] = value
        axes |= serving.first_axes(self.binding, conventions, axes)
        demands = dict(choice["demands"])
        if group := demands.pop("group", 0):
            axes["kv_heads"] = demands.get("kv_heads", axes.get("kv_heads", 2))
        if (group or "kv_heads" in demands) and "heads" not in demands:
            axes["heads"] = (group or 2) * (axes | demands)["kv_heads"]
        if "v_dim" in axes and "dim" in demands:  # V is a part of K
            axes["v_dim"] = min(axes["v_dim"], demands["dim"])
        descale = "tensor" if support.has_descales(self.binding, conventions) else "none"
        case = Case(storage=self.storage, lengths="full", descale=descale, **axes | demands)

        changes: list[dict[str, int]] = [{}, {"batch": 1}, {"q_len": 1}, {"batch": 1, "heads": 1, "kv_heads": 1}]
        nearby = (case.replace(**change | pages) for pages in ({}, {"page_size": 1}) for change in changes)
        case = next((each for each in nearby if not support.misfit(self.binding, conventions, each)), case)
        # Outside its declared limits a kernel may go out of bounds.
        return self._assumed(case), conventions

    def _assumed(self, case: Case) -> Case:
        """Returns a case near this one within the declared limits; if there is none, the case itself."""
        assumed = Selector(self.declaration.assume)
        if assumed.matches(case):
            return case
        dims, dtypes = self.declaration.dims or _DIMS, self.declaration.dtypes or ("fp16", "bf16", "fp32")
        changes = itertools.product(
            ({}, *({"kv_heads": 0} | shape for shape in _SHAPES)),
            (case.dim, *dims),
            (case.dtype, *dtypes),
            (case.causal, "bottom_right") if "causal" in self.binding else (case.causal,),
        )
        for shape, dim, dtype, causal in changes:
            other = Case.draft({**_axes_of(case), **shape, "dim": dim, "v_dim": dim, "dtype": dtype, "causal": causal})
            if assumed.matches(other):
                return other
        return case

    def _answer(self, case: Case, conventions: Conventions) -> Found:
        problem = self.prober.problem(case)
        _, (result, buffer, _) = self.prober.run(conventions, case, problem, raw=True)
        outputs = {"": buffer} if buffer is not None else tensors_in(result)
        readings = list(self._readings(outputs, conventions, problem))
        if not readings:
            shapes = " and ".join(str(tuple(x.shape)) for x in outputs.values()) or f"a {type(result).__name__}"
            raise Failed(ValueError(f"it returned {shapes}, which is no output for this input"))
        # An ignored flag must not hide the layout. The errors are in one unit, so that they can be compared.
        sides = ("none", "bottom_right") if case.square or case.q_len == 1 else ("none", "bottom_right", "top_left")
        truths = {side: truth(problem, causal=side) for side in sides}
        units = {side: float(true.norm() / truths["none"].norm()) for side, true in truths.items()}
        fits = []
        for reading, out in readings:
            side = closest({side: distance(out, true) * units[side] for side, true in truths.items()})
            fits.append((distance(out, truths[side or "none"]), side or "none", reading, out))
        least, side, reading, out = min(fits, key=lambda fit: fit[0])
        if "causal" not in self.binding and "always_causal" not in conventions.known:
            reading["always_causal"] = "no" if side == "none" else "yes"
        conventions |= reading
        if conventions["always_causal"] == "yes":
            case = case.replace(causal="top_left" if side == "top_left" else "bottom_right")
        return Found(case, conventions, least, out.dtype == problem.out_dtype or conventions["arrays"] != "torch")

    def _readings(
        self, outputs: dict[str, Tensor], conventions: Conventions, problem: Problem
    ) -> Iterator[tuple[dict[str, str], Tensor]]:
        """Yields each way to read a returned tensor as the output (B, Sq, H, Dv)."""
        declared, own = conventions.known.get(self._key("out_layout")), conventions.layout("q", self.storage)
        candidates = [declared or own] if declared or "out" in self.binding else [own, *layouts.OUTPUTS]
        for (item, x), layout in itertools.product(outputs.items(), dict.fromkeys(candidates)):
            if (out := layouts.read(x, layout, sizes_of(problem, self.storage))) is not None:
                yield {self._key("out_layout"): layout, "out_item": item}, out.reshape(*problem.q.shape[:3], -1)


def sizes_of(problem: Problem, storage: str) -> dict[str, int]:
    """Returns the sizes of the output's axes, for a probe: its sequences all have their full length."""
    batch, heads, q_len, _ = problem.shape
    tokens = {"b": 1, "s": batch * q_len} if "packed" in storage else {"b": batch, "s": q_len}
    return tokens | {"h": heads, "k": problem.k.shape[2], "g": problem.group, "d": problem.v.shape[-1]}


def _likeliest(space: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    return {name: values[0] for name, values in space.items()}


def _axes_of(case: Case) -> dict[str, Any]:
    return {axis: getattr(case, axis) for axis in DEFAULTS}


def _line(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return (frames[-1].line or "") if frames else ""


def _signature(outcome: Found | BaseException | None) -> object:
    """Returns what two calls have in common if the function treated them alike."""
    if not isinstance(outcome, BaseException):
        return outcome and round(outcome.distance, 3)
    while outcome.__cause__:
        outcome = outcome.__cause__
    frames = [frame for frame in traceback.extract_tb(outcome.__traceback__) if not frame.filename.startswith("<")]
    words = re.sub(r"[\d,\s]+|torch\.\w+|[bf]p?\w?\d+", "", describe(outcome))
    return (
        words,
        *((frame.filename, frame.lineno) for frame in frames[-4:]),
        getattr(getattr(outcome, "node", None), "lineno", 0),
    )


def _is_progress(before: Found | BaseException | None, after: Found | BaseException) -> bool:
    if not isinstance(before, Found):
        return not isinstance(after, Fatal) or before is None
    return isinstance(after, Found) and after.distance < max(0.8 * before.distance, FITS)
