"""`nonfinite`: NaN or infinity in an input that a query depends on reaches that query's output."""

import math
from collections.abc import Iterator

from attncheck import ref
from attncheck.checks.probes import probe_problem
from attncheck.checks.trial import Outcome, Trial, first_failure
from attncheck.errors import CannotJudge
from attncheck.inputs import Problem


def nonfinite(trial: Trial) -> Outcome:
    trial.require_right(trial.inference_outputs)
    return first_failure(_variants(trial))


def _variants(trial: Trial) -> Iterator[Outcome]:
    # All visible keys have the same weight in a probe, so a kernel has no reason to skip the one that is spoilt.
    problem = probe_problem(trial.problem, 0).with_values(trial.problem.v)
    sequence, head, query, key = _a_visible_pair(problem)
    for name, value in (("q", math.nan), ("k", math.nan), ("v", math.nan), ("v", math.inf)):
        x = getattr(problem, name).clone()
        x[(sequence, query, head, 0) if name == "q" else (sequence, key, head // problem.group, 0)] = value
        spoilt = (
            problem.replace(q=x) if name == "q" else problem.with_keys(x) if name == "k" else problem.with_values(x)
        )
        reached = trial.run(spoilt).out[sequence, query, head, slice(1) if name == "v" else slice(None)]
        if reached.isfinite().any():
            source = "its own q" if name == "q" else f"{name} at key {key}, which it sees"
            where = f"query {query} (batch {sequence}, head {head})"
            yield Outcome("fail", f"the output of {where} is finite, despite {value} in {source}")
        yield Outcome("pass")


def _a_visible_pair(problem: Problem) -> tuple[int, int, int, int]:
    """Returns the sequence, head, query and key of one."""
    for block in ref.blocks(problem):
        rows, keys = block.rows, block.keys
        shape = (block.batch.stop - block.batch.start, problem.shape[1], rows.stop - rows.start, keys.stop - keys.start)
        if len(pairs := block.visible.expand(shape).nonzero()):
            sequence, head, query, key = pairs[len(pairs) // 2].tolist()
            return block.batch.start + sequence, head, rows.start + query, keys.start + key
    raise CannotJudge("no query sees a key")
