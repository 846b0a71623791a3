"""Chooses one backend's cases, a round at a time, from a seed and the results of the earlier rounds."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from attncheck.cases import Case, Selector
from attncheck.cases.checks import CHECKS, DEFAULT_CHECKS, checks_for, read_checks
from attncheck.cases.config import Work
from attncheck.cases.rng import Rng
from attncheck.fuzz.costs import Costs
from attncheck.fuzz.coverage import Coverage
from attncheck.fuzz.draws import Draws, variant_of
from attncheck.fuzz.regions import Regions
from attncheck.fuzz.sizes import percent
from attncheck.results.known_file import KnownFault
from attncheck.results.model import FAULTS, LOSSES, Result
from attncheck.search.engine import Driver, Search
from attncheck.search.limits import Domain
from attncheck.search.projection import Projection

_SMALLEST_ROUND, _LARGEST_ROUND = 16, 512
_CANDIDATES = 3  # for each case, of which the most novel runs
_ATTEMPTS = 6  # at filling a round
_FIRST_VARIANTS = 4
_LEADS, _CHILDREN = 16, 6  # cases whose neighbours are tried, and how many of each
_NUDGED_PERCENT = 20
_MAX_REFUSED = 0.2  # the share of cases, past which all are first moved to what the backend is known to take
_FURTHER_PERCENT = 30  # of cases, that get one check besides the default ones
_SLOW_CHECKS = ("compile", "graph", "stream", "checkpoint", "refusal")  # sizes hardly matter to these
_REPEATABLE = ("out", "lse")  # on a GPU, where gradients are often summed with atomics


@dataclass(frozen=True)
class FuzzScope:
    """What the user asked to have fuzzed."""

    cases: Mapping[Case, Work]  # the config's, which suggest dtypes, values and checks
    select: Selector
    keep: Callable[[Case], bool]  # `select` and the shard
    checks: tuple[str, ...] = ()  # in place of the config's
    known: Sequence[KnownFault] = ()  # those of this backend. Their cases are not drawn
    is_on_a_gpu: bool = False


@dataclass
class _Lead:
    """A case that passed, and near which a fault is likelier than elsewhere."""

    case: Case
    sigmas: float
    children: int = 0


def checks_in(cases: Mapping[Case, Work]) -> tuple[str, ...]:
    """Returns the checks that a config's cases have, less those that are not worth drawing sizes for."""
    asked = read_checks({check for work in cases.values() for check in work.checks})
    return tuple(check for check in asked if check not in _SLOW_CHECKS) or asked


class CaseSource:
    """Call `next_round`, run its cases, and give their results to `learn`. No clock or count of workers has a say."""

    def __init__(
        self, driver: Driver, domain: Domain, anchor: Case, costs: Costs, scope: FuzzScope, seed: object
    ) -> None:
        self._driver, self._domain, self._costs, self._scope = driver, domain, costs, scope
        self._projection = Projection(domain, anchor, scope.cases)
        self._draws = Draws(domain.search, self._projection, scope.cases, costs, scope.select)
        self._rng, self._checks = Rng("fuzz", seed), scope.checks or checks_in(scope.cases)
        self.coverage, self.regions = Coverage(), Regions()
        self._drawn: set[Case] = set()
        self._kernels: set[str] = set()
        self._leads: list[_Lead] = []
        self._to_beat: dict[Case, float] = {}  # for a neighbour of a lead, the lead's error
        self._size, self._refused = _SMALLEST_ROUND, 0

    def next_round(self) -> dict[Case, Work]:
        """Returns cases that have not run yet. There are none once no more can be found."""
        chosen: dict[Case, Work] = {}
        for _ in range(_ATTEMPTS):
            if wanted := self._size - len(chosen):
                found = self._with_checks(self._in_domain(self._candidates(wanted, chosen)))
                self._drawn |= found.keys()
                chosen |= found
        return chosen

    def learn(self, results: Mapping[Case, Sequence[Result]]) -> None:
        for case, own in results.items():
            self.regions.add(case, own)
            statuses = {result.status for result in own}
            self._refused += statuses == {"unsupported"}
            if statuses & {"pass", *FAULTS}:
                self.coverage.add(case)
            is_right = "pass" in statuses and not statuses & set(FAULTS)
            # A line of neighbours goes on only while its error grows.
            if is_right and (sigmas := self._promise(own)) > self._to_beat.get(case, 0):
                self._leads.append(_Lead(case, sigmas))
        self._to_beat.clear()
        self.regions.revise()
        open_leads = (lead for lead in self._leads if lead.children < _CHILDREN)
        self._leads = sorted(open_leads, key=lambda lead: -lead.sigmas)[:_LEADS]
        # A large round keeps many workers busy, but runs into the same crash again and again.
        was_costly = any(result.status in LOSSES for own in results.values() for result in own)
        grown = min(2 * self._size, len(self._drawn) // 2, _LARGEST_ROUND)
        self._size = max(self._size // 2 if was_costly else grown, _SMALLEST_ROUND)

    def _promise(self, results: Sequence[Result]) -> float:
        """Returns the largest error in units of its budget, or infinity for a kernel that is new to the run."""
        if kernels := {result.kernel for result in results if result.kernel} - self._kernels:
            self._kernels |= kernels
            return float("inf")
        measured = (item for result in results for item in result.measurements.items())
        sigmas = (each.sigmas for name, each in measured if name in _REPEATABLE or not self._scope.is_on_a_gpu)
        return max(filter(None, sigmas), default=0.0)

    def _candidates(self, wanted: int, chosen: Collection[Case]) -> list[list[Case]]:
        """Returns a few candidates for each case that is wanted."""
        rng, draws, known = self._rng, self._draws, list(self.coverage.variants.values())
        allowance = _FIRST_VARIANTS + (len(self._drawn) + wanted) // self._costs.cases_per_variant
        allowance -= len(self.coverage.variants.keys() | set(map(variant_of, chosen)))
        slots: list[list[Case | None]] = []
        for _ in range(wanted):
            if self._leads and percent(rng, _NUDGED_PERCENT):
                lead = rng.choice(self._leads)
                lead.children += 1
                if neighbour := draws.nudged(rng, lead.case):
                    self._to_beat[neighbour] = lead.sigmas
                    slots.append([neighbour])
            elif allowance > 0 or not (known or chosen):
                allowance -= 1
                slots.append([draws.new(rng) for _ in range(_CANDIDATES)])
            elif known:
                rarer = min((rng.choice(known) for _ in range(_CANDIDATES)), key=len)
                slots.append([draws.reshaped(rng, rarer[0]) for _ in range(_CANDIDATES)])
            if allowance <= 0 and not known:  # the first round only finds variants that the backend takes
                break
        return [own for slot in slots if (own := [case for case in slot if case and case not in self._drawn])]

    def _in_domain(self, slots: list[list[Case]]) -> list[Case]:
        """Returns the most novel candidate of each slot that the backend takes. If it takes none, one is moved."""
        outside_limits = (case for slot in slots for case in slot if not self._domain.limit_of(case))
        taken = set(Search(self._driver).declared(outside_limits))
        best = [max(slot, key=lambda case: (case in taken, self.coverage.novelty(case))) for slot in slots]
        refuses_often = self._refused > _MAX_REFUSED * len(self._drawn)
        moving = [case for case in best if refuses_often or case not in taken]
        moved = dict(zip(moving, self._projection.project(moving), strict=True))
        cases = (moved.get(case, case) for case in best)
        return [case for case in cases if case not in self._drawn and self._scope.keep(case)]

    def _with_checks(self, cases: Iterable[Case]) -> dict[Case, Work]:
        """Gives each case the checks that the backend declares, and that no earlier fault spoils."""
        search = Search(self._driver)  # a new one, since it remembers every case
        wanted = {case: self.regions.open_checks(self._rng, case, self._checks_of(case)) for case in cases}
        for check in CHECKS:  # one request for all
            search.declined((case for case in wanted if check in wanted[case]), check)
        kept = {case: tuple(c for c in own if search.declared([case], c)) for case, own in wanted.items()}
        return {case: Work(own) for case, own in kept.items() if own}

    def _checks_of(self, case: Case) -> list[str]:
        asked = self._checks
        usual = [check for check in asked if check in DEFAULT_CHECKS]
        further = [check for check in asked if check not in usual and CHECKS[check].applies(case)]
        if usual and not self._scope.checks:
            is_further = bool(further) and percent(self._rng, _FURTHER_PERCENT)
            of_a_partition = ["merge"] if case.partition != "none" else []
            asked = read_checks([*usual, *of_a_partition, *([self._rng.choice(further)] if is_further else [])])
        listed = [fault for fault in self._scope.known if any(each.matches(case) for each in fault.selectors)]
        known = {check for fault in listed for check in fault.checks or CHECKS}
        return [] if "forward" in known else [check for check in checks_for(case, asked) if check not in known]
