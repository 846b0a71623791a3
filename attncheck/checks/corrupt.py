"""`corrupt`: offsets, lengths and page tables that are corrupt are refused, or answered rightly where they can be."""

import torch

from attncheck.checks.refusal import Calls, refused_or_right
from attncheck.checks.trial import Outcome, Trial
from attncheck.inputs import Call

_METADATA = ("cu_seqlens_q", "cu_seqlens_k", "kv_lens", "kv_starts", "kv_rows", "kv_leftpad", "page_table")
_NO_PAGES = (-1, 2**30)  # what engines leave in the entries past a sequence's end: a marker, or anything at all


def corrupt(trial: Trial) -> Outcome:
    return refused_or_right(trial, _meaningless(trial), _unusual(trial))


def _meaningless(trial: Trial) -> Calls:
    """Yields calls with no right result. Most are views of valid ones, so that a careless kernel stays in bounds."""
    call = trial.store()
    if call.page_table is not None:
        last = int(call.rows[1].taken().any(1).nonzero().max())
        yield "a page past the end of the pool", _cut(trial.store(), (slice(last),))
        yield "a length past the end of its row of the page table", call.replace(page_table=call.page_table[:, :-1])
    elif call.k.ndim == 3:
        yield "keys past the end of K", _cut(call, (slice(int(call.rows[1].taken().nonzero().max())),))
    else:
        last = int(call.rows[1].taken().any(0).nonzero().max())
        yield "a length past the end of its row of the cache", _cut(call, (slice(None), slice(last)))
    call = trial.store()
    if call.cu_seqlens_q is not None and len(call.lengths) > 2 and call.lengths[1][0]:
        yield (
            "query offsets that fall",
            call.replace(cu_seqlens_q=call.cu_seqlens_q[[0, 2, 1, *range(3, len(call.lengths) + 1)]]),
        )


def _cut(call: Call, kept: tuple[slice, ...]) -> Call:
    pools = {name: x[kept] for name, x in call.tensors().items() if name in ("k", "v", "k_scale", "v_scale")}
    return call.replace(**pools)


def _unusual(trial: Trial) -> Calls:
    """Yields calls that a kernel may refuse, and that have the usual answer if it does not."""
    call = trial.store()
    yield (
        "int64 offsets, lengths and tables",
        call.replace(**{n: x.long() for n, x in call.tensors().items() if n in _METADATA}),
    )
    for no_page in _NO_PAGES if trial.case.paged else ():
        call = trial.store()
        assert call.page_table is not None and call.kv_lens is not None
        first_key = torch.arange(call.page_table.shape[1], device=call.q.device) * trial.case.page_size
        call.page_table[first_key >= call.kv_lens[:, None]] = no_page
        yield f"{no_page} in the unused entries of the page table", call
