"""`invariance`: the same problem, put to the kernel in another way, has the same answer."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from attncheck.attention.tensors import bits
from attncheck.checks.trial import Outcome, Trial, first_failure, same_bits
from attncheck.expected import Expected
from attncheck.inputs import Outputs

_BATCH_SIZES = (2, 3, 9, 17, 33, 65, 129)  # just past the sizes at which kernels choose other tiles or splits
_MAX_BATCH_COST = 2**25  # scores, or elements of one input


def invariance(trial: Trial) -> Outcome:
    trial.require_right(trial.inference_outputs)
    return first_failure(_variants(trial))


def _variants(trial: Trial) -> Iterator[Outcome | None]:
    case = trial.case
    if trial.backend.batch_invariant:
        yield from (_in_another_batch(trial, sequences) for sequences in _batches(trial))
    if case.paged:
        got = trial.run_variant(trial.problem, pages="shuffled", seed=case.seed + 1)
        yield _exactly(trial, got, "when pages are moved together with their table entries")
    if case.storage in ("paged", "gappy") or (case.storage == "packed" and case.lengths == "full"):
        got = trial.run_variant(trial.problem, storage="padded")
        yield (
            None
            if got is None
            else trial.agrees(got, trial.inference_outputs, f"with padded instead of {case.storage} keys")
        )
    if case.batch > 1 or case.storage != "dense":
        yield _sequence_alone(trial)
    if case.rope != "none":  # the variants below change rotated values, which then have no exact inputs
        return
    if case.batch > 1 and case.cache == "none" and case.quantize == "none":
        yield _other_neighbours(trial)
    if case.storage == "dense" and case.q_len > 1:
        yield _in_steps(trial)
    yield _equal_keys(trial)


def _exactly(trial: Trial, got: Outputs | None, context: str) -> Outcome | None:
    if got is None:
        return None
    return (
        Outcome("pass")
        if same_bits(got.out, trial.inference_outputs.out)
        else Outcome("fail", f"out changes {context}")
    )


def _batches(trial: Trial) -> Iterator[list[int]]:
    """Yields batches of the case's sequences: the shortest alone, the longest alone, and ever more in other places."""
    case, lengths = trial.case, trial.problem.lengths
    ordered = sorted((b for b, pair in enumerate(lengths) if all(pair)), key=lambda b: lengths[b][::-1])
    yield from ([b] for b in dict.fromkeys((ordered[0], ordered[-1])))
    for size in _BATCH_SIZES:
        if max(case.scores, case.elements) // case.batch * size <= min(_MAX_BATCH_COST, trial.backend.max_scores):
            yield [ordered[(size + place) % len(ordered)] for place in range(size)]


def _in_another_batch(trial: Trial, sequences: list[int]) -> Outcome | None:
    case, problem = trial.case, trial.problem
    queries, keys = (max(side) for side in zip(*(problem.lengths[b] for b in sequences), strict=True))
    lengths = case.lengths if case.square or case.lengths in ("full", "extend") else "uneven"
    got = trial.run_variant(problem.part(sequences, slice(queries), slice(keys)), lengths=lengths, partition="none")
    if got is None:
        return None
    usual, judged = (x[sequences, :queries] for x in (trial.inference_outputs.out, trial.expected.judged("out")))
    changed = ((bits(got.out) != bits(usual)) & judged).flatten(1).any(1).nonzero().flatten().tolist()
    if not changed:
        return Outcome("pass")
    return Outcome(
        "fail",
        f"promises batch invariance, but the bits of sequence {sequences[changed[0]]} change when it is"
        f" {'alone' if len(sequences) == 1 else f'at place {changed[0]} in a batch of {len(sequences)}'}",
    )


def _patched(trial: Trial, at: tuple[int | slice, ...], piece: Tensor) -> Outputs:
    out = trial.inference_outputs.out.clone()
    out[at] = piece
    return Outputs(out)


def _sequence_alone(trial: Trial) -> Outcome | None:
    """Runs the last sequence that is not empty as a dense batch of one."""
    index, (queries, keys) = [(i, pair) for i, pair in enumerate(trial.problem.lengths) if all(pair)][-1]
    alone = trial.problem.part(slice(index, index + 1), slice(queries), slice(keys)).replace(q_lens=None, kv_lens=None)
    got = trial.run_variant(alone, storage="dense")
    if got is None:
        return None
    whole = _patched(trial, (index, slice(queries)), got.out[0])
    outcome = trial.agrees(whole, trial.inference_outputs, "when a sequence is run alone and dense")
    outcome.figures["batch_invariant"] = float(
        same_bits(whole.out, trial.inference_outputs.out)
    )  # reported here; `_in_another_batch` holds a backend to its promise
    return outcome


def _other_neighbours(trial: Trial) -> Outcome | None:
    problem = trial.problem
    index = max(range(len(problem.lengths)), key=lambda i: min(problem.lengths[i]))
    others = (torch.arange(problem.shape[0], device=problem.q.device) != index).view(-1, 1, 1, 1)
    # Flipped signs and positions are as exact in every dtype as the values were.
    q, k, v = (torch.where(others, -x.flip(1), x) for x in (problem.q, problem.k, problem.v))
    got = trial.run_variant(problem.replace(q=q, k=k, v=v))
    context = "when the other sequences of the batch change"
    return (
        None
        if got is None
        else trial.agrees(_patched(trial, (index,), got.out[index]), trial.inference_outputs, context)
    )


def _in_steps(trial: Trial) -> Outcome | None:
    """Runs the queries as two chunks of prefill and one step of decode, each against the keys up to its own end."""
    problem, case = trial.problem, trial.case
    offset = case.kv_len - case.q_len
    if case.has_diagonal and (case.causal == "none" or offset < 0 or (case.causal == "top_left" and offset)):
        return None
    if any(option.couples_queries for option in problem.options):
        return None
    pieces = []
    for start, stop in pairwise(sorted({0, case.q_len // 2, case.q_len - 1, case.q_len})):
        step = problem.part(rows=slice(start, stop))
        if case.has_diagonal:
            step = step.part(keys=slice(stop + offset)).replace(causal="bottom_right")
        if (got := trial.run_variant(step)) is None:
            return None
        pieces.append(got.out)
    return trial.agrees(
        Outputs(torch.cat(pieces, 1)), trial.inference_outputs, "with the queries in chunks, the last one alone"
    )


def _equal_keys(trial: Trial) -> Outcome | None:
    problem = trial.problem
    flat = problem.with_keys(problem.k[:, :1].expand_as(problem.k)).replace(do=None, independent_rows=False)
    got = trial.run_variant(flat, values="equal_keys")
    expected = Expected(flat)
    return (
        None if got is None else Outcome.of(trial.judge(got, expected=expected), got, expected, "with all keys equal")
    )
