"""Finds where a function gives its LSE, in which layout and in which base."""

import math

from torch import Tensor

from attncheck import ref
from attncheck.attention import layouts
from attncheck.attention.block import Block
from attncheck.backends.function.conventions import Conventions, storage_key
from attncheck.backends.function.first_call import sizes_of
from attncheck.backends.function.prober import Failed, Prober, distance, tensors_in
from attncheck.cases import Case
from attncheck.inputs import Problem

_LSE_FITS = 0.02  # relative; a bf16 LSE is within 0.004, and the other base is 0.3 away


def find_lse(prober: Prober, conventions: Conventions, case: Case) -> dict[str, str]:
    """Returns the conventions of the LSE in the case's storage; none if the function has no LSE."""
    key, binding = storage_key("lse_layout", case.storage), prober.binding
    declared = conventions.known.get(key)
    may_have_one = "lse" in binding or "return_lse" in binding or "out" in binding or conventions["out_item"]
    if declared == "none" or not may_have_one:
        return {}
    problem = prober.problem(case, quiet=False)
    true, sizes = ref.truth(problem.replace(do=None)).lse, sizes_of(problem, case.storage)
    assert true is not None
    others = _other_statistics(problem, true)
    if case.packed_queries:
        true, *others = (x.transpose(0, 1).reshape(1, sizes["h"], -1) for x in (true, *others))
    candidates = [declared] if declared else [layout + tail for tail in ("", "1") for layout in layouts.LSES]
    if "(bs)" in conventions.layout("q", case.storage) or case.packed_queries:  # several may have the same shape
        candidates.sort(key=lambda layout: "(bs)" not in layout)

    readings: list[tuple[dict[str, str], Tensor]] = []
    returned: dict[str, Tensor] | None = None
    # A buffer has the layout that it is given, so there the function has to be asked once for each.
    for buffer_layout in ["none", *candidates[:5]] if "lse" in binding and not declared else [declared or "none"]:
        try:
            trial = conventions | {key: buffer_layout}
            _, (result, _, buffer) = prober.run(trial, case, problem, raw=True, return_lse=True)
        except Failed:
            continue
        returned = tensors_in(result) if buffer is None else {"[1]": buffer}
        if buffer is None and "out" not in binding:
            returned.pop(conventions["out_item"] or "[0]", None)
        for item, x in returned.items():
            for layout in candidates:
                lse = layouts.read(x[..., : sizes["s"]] if layout[-1] == "s" and x.ndim else x, layout, sizes, "bhs")
                if lse is not None and item:
                    readings.append(({key: layout, "lse_item": item}, lse))
        for base, factor in {"e": 1.0, "2": math.log(2)}.items():
            fitting = [found for found, lse in readings if distance(lse.double() * factor, true) < _LSE_FITS]
            if fitting:
                return fitting[0] | {"lse_base": conventions.known.get("lse_base", base)}

    # None is right. One tensor of the right shape is a wrong LSE, unless it is another statistic of the softmax.
    promised = "return_lse" in binding and "lse" in binding["return_lse"].name.lower()
    promised = promised and not binding["return_lse"].guessed
    is_other = any(distance(lse, other) < _LSE_FITS for _, lse in readings for other in others)
    if not (promised or declared) and (is_other or ("lse" in binding and binding["lse"].guessed)):
        return {}
    if readings and (promised or declared or len({found["lse_item"] for found, _ in readings}) == 1):
        return min(readings, key=lambda reading: distance(reading[1], true))[0]
    ignored = promised and returned is not None and set(returned) <= {""}
    return {key: "h(bs)" if case.packed_queries else "bhs"} if ignored and not declared else {}


def _other_statistics(problem: Problem, lse: Tensor) -> list[Tensor]:
    """Returns each row's largest score, in both bases, and its sum of exponentials below that."""
    q, k, v, _ = ref.operands(problem, lse.dtype)
    largest = ref.exact_forward(Block.whole(problem), q, k, v).scores.amax(-1)
    return [largest, largest / math.log(2), (lse - largest).exp()]


def sink_in_lse(prober: Prober, conventions: Conventions, usual: Case) -> dict[str, str]:
    """Finds whether the LSE leaves the sink out, as those of FlashMLA and SGLang do."""
    has_both = "sinks" in prober.binding and conventions.layout("lse", usual.storage) != "none"
    if not has_both or "sink_in_lse" in conventions.known:
        return {}
    case = usual.replace(sinks=True)
    problem = prober.problem(case).replace(do=None)
    try:
        _, (_, lse, _) = prober.run(conventions, case, problem.replace(sinks=problem.sinks + 10), return_lse=True)
    except Failed:
        return {}
    without = ref.truth(problem.replace(sinks=None)).lse
    assert without is not None
    without = without.transpose(0, 1).flatten(1) if case.packed_queries else without
    return {"sink_in_lse": "no"} if distance(lse, without) < _LSE_FITS else {}
