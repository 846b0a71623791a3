"""Draws whole cases: of a new variant of the kernel, of a known variant in another shape, or close to a given case."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from attncheck.cases import Case, Selector
from attncheck.cases.axes import AXES, DEFAULTS, words_of
from attncheck.cases.case import InvalidCase
from attncheck.cases.moves import Changes
from attncheck.cases.rng import Rng
from attncheck.fuzz import sizes
from attncheck.fuzz.costs import Costs
from attncheck.fuzz.sizes import percent
from attncheck.fuzz.values import value_of
from attncheck.search.anchor import MODES, most_common
from attncheck.search.engine import Search
from attncheck.search.fresh import with_value
from attncheck.search.projection import Projection

# Drawn anew for every case. A kernel reads these at run time, so they cost no compilation.
_SHAPE = ("batch", "q_len", "kv_len", "heads", "kv_heads", "lengths", "pages", "values", "seed")
_EXTENTS = ("window", "chunk", "scale")  # options whose being on makes a variant, but whose value does not
_KIND = ("dtype", "dim", "v_dim", "causal", "storage", "page_size")
OPTIONS = tuple(axis for axis in AXES if axis not in (*_SHAPE, *_KIND) and not AXES[axis].needs)
_DETAILS = {name: axis.needs[0] for name, axis in AXES.items() if axis.needs and name not in (*_SHAPE, *_KIND)}
# Windows, layouts, masks and biases have the most values and edges. Judging dropout takes many calls.
_WEIGHTS, _USUAL_WEIGHT = {"window": 20, "layout": 20, "mask": 10, "bias": 10, "dropout": 1}, 5
_AT_A_TIME = (0, 0, 0, 1, 1, 1, 1, 2, 2, 3)  # options in one case
_LENGTHS = ("ragged", "ragged", "extend", "extend", "uneven", "full", "empty")
_MOST_IN_A_GROUP, _MOST_KV_HEADS, _LARGEST_PAGE = 160, 160, 600
_REACHES = (24, 80, 160, 160, 300, 300, 600, 1100, 2200)  # of lengths; a tenth of the draws may go as far as any
_LARGE, _LARGE_PERCENT = 12, 6  # times the ordinary cost, which this share of cases may have
_GROWN = 3  # times the ordinary cost, to which a case may grow by small steps
_TRIES = 40  # at a case whose axes agree and which is not too large
_SAMPLES = 24  # of an option, from which the declarations tell whether the backend has it


def variant_of(case: Case) -> tuple[object, ...]:
    """Returns all of a case for which a kernel may be compiled anew."""
    fixed = (getattr(case, axis) for axis in AXES if axis not in _SHAPE and axis not in _EXTENTS)
    return case.group, *fixed, *(getattr(case, axis) != DEFAULTS[axis] for axis in _EXTENTS)


def options_of(case: Case) -> list[str]:
    return [axis for axis in OPTIONS if getattr(case, axis) != DEFAULTS[axis]]


class Draws:
    """Its cases are valid and affordable, and of the dtypes, storages and options that the backend has.

    The backend may still turn one down for its sizes, or for a combination. A method returns None if it finds no case.
    """

    def __init__(
        self, search: Search, projection: Projection, cases: Collection[Case], costs: Costs, select: Selector
    ) -> None:
        self._projection, self._costs, self._select = projection, costs, select
        anchor = projection.anchor
        rarer = [word for word in words_of("dtype") if word not in projection.dtypes]
        self._dtypes = 6 * projection.dtypes[:3] + projection.dtypes[3:]
        self._dtypes += [word for word in rarer if projection.takes({"dtype": word})]
        # With equal lengths either alignment is taken. Longer keys show which is the backend's own.
        modes = [mode for mode in MODES if projection.takes({"causal": mode})]
        aligned = [mode for mode in MODES[1:] if projection.takes({"causal": mode, "kv_len": 2 * anchor.kv_len})]
        self._modes = [mode for mode in modes if mode == "none" or mode in (aligned or MODES)] or [anchor.causal]
        self._in_suite = {
            axis: [value for value in most_common(cases, axis) if value != DEFAULTS[axis]]
            for axis in (*OPTIONS, *_DETAILS, "values")
        }
        self._options = [axis for axis in OPTIONS if self._is_declared(search, axis)]

    def _is_declared(self, search: Search, option: str) -> bool:
        rng, anchor = Rng("option", option), self._projection.anchor
        # A kernel for one head size or whole tiles takes no sample but those with the anchor's sizes.
        usual = {axis: getattr(anchor, axis) for axis in ("q_len", "kv_len", "heads", "kv_heads", "dim", "v_dim")}
        drawn = filter(None, (self._with_options(rng, [option]) for _ in range(_SAMPLES)))
        return any(search.declared(filter(None, (case, case.changed(usual)))) for case in drawn)

    def new(self, rng: Rng) -> Case | None:
        """Returns a case with every axis drawn, and few options."""
        weighted = [axis for axis in self._options for _ in range(_WEIGHTS.get(axis, _USUAL_WEIGHT))]
        number = rng.choice(_AT_A_TIME) if weighted else 0
        return self._selected(rng, self._with_options(rng, [rng.choice(weighted) for _ in range(number)]))

    def reshaped(self, rng: Rng, case: Case) -> Case | None:
        """Returns a case of the same variant, with other lengths, counts and values."""
        axes = {axis: getattr(case, axis) for axis in AXES}
        extents = [axis for axis in _EXTENTS if axis in options_of(case)]
        return self._selected(rng, self._first(rng, lambda: self._shaped(rng, axes, case.group, extents)))

    def nudged(self, rng: Rng, case: Case) -> Case | None:
        """Returns a case of the same variant that differs in one thing."""
        other = self.reshaped(rng, case) or case
        step = rng.choice((-1, 1)) * rng.choice((1, 1, 2, 16, 64, sizes.spread(rng, max(case.kv_len // 2, 1))))
        moves: list[Changes] = [
            {"kv_len": max(case.kv_len + step, 1)},
            {"q_len": max(case.q_len + step, 1)},
            {"q_len": max(case.q_len + step, 1), "kv_len": max(case.kv_len + step, 1)},
            {"kv_len": 2 * case.kv_len},
            {"q_len": 2 * case.q_len, "kv_len": 2 * case.kv_len},
            {"heads": other.heads, "kv_heads": other.kv_heads},
            *({axis: getattr(other, axis)} for axis in ("batch", "lengths", "values", "seed", *_EXTENTS)),
        ]
        moved = (case.changed(move) for move in rng.shuffled(moves))
        others = (each for each in moved if each and each != case)
        return next((each for each in others if each.scores <= case.scores or self._costs.allow(each, _GROWN)), None)

    def _with_options(self, rng: Rng, options: Sequence[str]) -> Case | None:
        def draw() -> Changes:
            group = 1 if percent(rng, 35) else sizes.count(rng, _MOST_IN_A_GROUP)
            axes = self._shaped(rng, self._kind(rng), group, options)
            so_far = Case.unsettled(axes)
            for axis, has_effect in _DETAILS.items():
                if has_effect(so_far) and percent(rng, 45):
                    axes[axis] = value_of(rng, axis, axes, self._in_suite[axis])
            return axes

        return self._first(rng, draw)

    def _kind(self, rng: Rng) -> Changes:
        projection = self._projection
        dim = rng.choice(projection.dims[:3]) if percent(rng, 35) else sizes.head_size(rng)
        storage = rng.choice([*projection.storages, projection.storages[0]])
        axes: Changes = {"dtype": rng.choice(self._dtypes), "causal": rng.choice(self._modes), "storage": storage}
        if "paged" in storage:
            usual = projection.page_sizes(storage)
            axes["page_size"] = rng.choice(usual) if usual and percent(rng, 65) else sizes.size(rng, _LARGEST_PAGE)
        return axes | {"dim": dim, "v_dim": sizes.head_size(rng) if percent(rng, 15) else dim}

    def _shaped(self, rng: Rng, axes: Changes, group: int, options: Sequence[str]) -> Changes:
        """Returns the axes with a new shape, and with new values for these options."""
        reach = self._costs.longest if percent(rng, 10) else rng.choice(_REACHES)
        q_len, kv_len = sizes.lengths(rng, reach, (axes["dim"], axes.get("page_size", 0)))
        kv_heads = sizes.count(rng, _MOST_KV_HEADS)
        shaped = axes | {
            "batch": sizes.count(rng, rng.choice((70, 300, _LARGE * self._costs.heads))),
            "q_len": q_len,
            "kv_len": kv_len,
            "heads": group * kv_heads,
            "kv_heads": kv_heads,
            "lengths": rng.choice(_LENGTHS),
            "pages": rng.choice(("shuffled", "shuffled", *words_of("pages"))),
            "values": value_of(rng, "values", axes, self._in_suite["values"]) if percent(rng, 40) else "normal",
            "seed": rng.below(1000),
        }
        return shaped | {axis: value_of(rng, axis, shaped, self._in_suite[axis]) for axis in options}

    def _first(self, rng: Rng, draw: Callable[[], Changes]) -> Case | None:
        factor = _LARGE if percent(rng, _LARGE_PERCENT) else 1
        for _ in range(_TRIES):
            if self._costs.allow(case := Case.draft(draw()), factor):
                with suppress(InvalidCase):
                    return case.validated()
        return None

    def _selected(self, rng: Rng, case: Case | None) -> Case | None:
        """Gives a case the values and bounds that `--select` names, which chance alone may never meet."""
        for clause in rng.choice(self._select.alternatives).clauses if self._select.alternatives else ():
            term = clause.term
            if case is None or term.minus or term.modulus or clause.other_field or term.field in ("scores", "square"):
                continue
            if not clause.holds(case, (case.q_len, case.kv_len)) and clause.op != "!=":
                case = next(iter(with_value(case, term.field, _inside(rng, clause.op, clause.values))), None)
        return case


def _inside(rng: Rng, op: str, values: Sequence[Any]) -> Any:
    """Returns one of the values, or a whole number on the right side of a bound."""
    if op in ("=", "=="):
        return rng.choice(values)
    distance = sizes.spread(rng, max(abs(int(values[0])), 1)) - op.endswith("=")
    return int(values[0]) + (distance if op.startswith(">") else -distance)
