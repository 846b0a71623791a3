"""Kept references: how the keeper's worker computes one, and how a candidate's trial uses it."""

import copy
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from attncheck.attention.problem import GRADIENTS
from attncheck.budget import noise
from attncheck.budget.precision import EAGER, Precision
from attncheck.checks.trial import CaseReference, Trial, without_dead_rows
from attncheck.errors import CannotJudge
from attncheck.expected import Expected
from attncheck.inputs import Outputs, Problem
from attncheck.results.model import Measurement
from attncheck.tolerance import Answer, Rule, Verdict, judge
from attncheck.warm import archive
from attncheck.warm.envelope import Envelope, all_hold, envelope_of
from attncheck.workers.executor import Executor
from attncheck.workers.messages import Wanted
from attncheck.workers.shipping import file_values

_UNMEASURED = Measurement(ok=True)


class KeptReference(Expected):
    """Holds a problem and its envelopes. The truth and the budgets are fetched only when something reads them."""

    fused = None
    fetch_whole: Callable[[], Expected]

    def __init__(self, problem: Problem, rule: Rule, precision: Precision, envelopes: dict[str, Envelope]) -> None:
        super().__init__(problem)
        self.held_to, self.envelopes = (rule, precision), envelopes

    @cached_property
    def _whole(self) -> Expected:
        return self.fetch_whole()

    @cached_property
    def truth(self) -> Outputs:
        return self._whole.truth

    @cached_property
    def baseline(self) -> Outputs:
        return self._whole.baseline

    def budget(self, precision: Precision) -> noise.Budget:
        return self._whole.budget(precision)


class EnvelopeRule(Rule):
    """Gives the rule's own verdicts. Tensors that are all inside their envelopes pass without being measured."""

    def judge(
        self, got: Outputs, expected: Expected, precision: Precision = EAGER, names: Iterable[str] | None = None
    ) -> Verdict:
        tensors = got.tensors()
        names = list(tensors if names is None else names)
        if isinstance(expected, KeptReference) and expected.held_to == (self, precision):
            envelopes = expected.envelopes
            if envelopes.keys() >= set(names) and all_hold([(envelopes[name], tensors[name]) for name in names]):
                return Verdict(dict.fromkeys(names, _UNMEASURED))
        return super().judge(got, expected, precision, names)


def compute(wanted: Wanted, device: torch.device) -> Expected:
    """Returns the reference with everything computed that a verdict of this kind reads."""
    shared, precision = CaseReference(wanted.case, device), Precision.parse(wanted.precision)
    expected = shared.expected if wanted.gradients else shared.expected_forward
    if wanted.ignores_dead_rows:
        expected = without_dead_rows(expected, wanted.case)
    if wanted.whole:
        _ = expected.baseline, expected.budget(precision), expected.budget(precision.replace(eager=False))
        expected.fused = None  # its kernels are loaded in this process alone
        return expected
    rule = EnvelopeRule.parse(wanted.rule)
    kept = KeptReference(expected.problem, rule, precision, {})
    if not wanted.case.dropout:  # else the truth depends on the mask that the kernel draws
        _add_envelopes(kept, expected, rule, precision)
    return kept


def _add_envelopes(kept: KeptReference, expected: Expected, rule: Rule, precision: Precision) -> None:
    problem, truth = expected.problem, expected.truth.tensors()
    sources = {"lse": torch.empty(0, dtype=torch.float32), "dbias": problem.bias, "dsinks": problem.sinks}
    for name in truth:
        dtype = sources[name].dtype if name in sources else problem.out_dtype
        if envelope := envelope_of(name, dtype, expected, rule, precision):
            kept.envelopes[name] = envelope
    # Judging the truth itself leaves behind whether a decoy would pass.
    judge(rule, [Answer(expected.truth, expected, precision, ["out"])])
    judge(rule, [Answer(expected.truth, expected, precision, [name for name in GRADIENTS if name in truth])])
    kept.answers, kept.has_keys = expected.answers, expected.has_keys


class KeptTrials:
    """Makes a worker's trials, and gets their references from the keeper's folder."""

    def __init__(self, executor: Executor, folder: str) -> None:
        self._executor, self._folder = executor, folder
        self._preloaded: dict[str, Expected] = {}  # by file name

    def __call__(self, *args: Any, **options: Any) -> Trial:
        trial = _KeptTrial(*args, **options, fetch=self._reference_of)
        trial.rule = EnvelopeRule(trial.rule.name, trial.rule.overrides)
        return trial

    def preload(self, names: Iterable[str]) -> None:
        """Puts these references on the device before a candidate needs them, and lets go of any others."""
        loaded = {name: self._preloaded.get(name) or self._load(name) for name in names}
        self._preloaded = {name: expected for name, expected in loaded.items() if expected}

    def _reference_of(self, trial: Trial) -> Expected:
        rule, ignores_dead_rows = self._executor.setup.rule, trial.backend.dead_output != "zero"
        wanted = Wanted(trial.case.logical, trial.gradients_wanted, str(trial.precision), rule, ignores_dead_rows)
        # A copy, so that a whole reference that is fetched goes when its trial does.
        kept = copy.copy(self._get(wanted))
        assert isinstance(kept, KeptReference)
        kept.fetch_whole = lambda: self._get(replace(wanted, whole=True))
        return kept

    def _get(self, wanted: Wanted) -> Expected:
        while not (expected := self._preloaded.get(wanted.file_name) or self._load(wanted.file_name)):
            reason = self._executor.ask(wanted)
            if reason == "out_of_memory":
                raise CannotJudge("not enough memory for the inputs and the reference", reason)
            if reason:
                raise RuntimeError(f"the reference could not be computed: {reason}")
        return expected

    def _load(self, name: str) -> Expected | None:
        try:
            return archive.load(os.path.join(self._folder, name), self._executor.device)
        except FileNotFoundError:  # it is yet to be computed, or has made way for newer ones
            return None


@dataclass(eq=False, kw_only=True)
class _KeptTrial(Trial):
    fetch: Callable[[Trial], Expected]

    @cached_property
    def expected(self) -> Expected:
        # A file that the case names may be edited, and may be the candidate's own.
        return super().expected if file_values([self.case]) else self.fetch(self)
