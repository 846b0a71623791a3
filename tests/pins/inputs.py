"""Checksums of a case's inputs: of its logical problem, and of the calls that a backend is handed."""

import hashlib

import torch

from attncheck.cases.config import load_suite
from attncheck.inputs import build_problem, store

_PROBLEM = "q k v do dtype lengths causal window chunk mask scale softcap bias bias_grad alibi sinks dropout"
_PROBLEM += " descales quantize independent_rows"
_CALL = "q k v do lengths return_lse causal window chunk mask scale softcap bias alibi sinks dropout cu_seqlens_q"
_CALL += " cu_seqlens_k kv_lens kv_starts page_table q_descale k_descale v_descale k_scale v_scale"
# These count only where they are set, so that the checksums of ids without them stay the same.
_OPTIONAL = "tree index_lists k_new v_new rotary_cos rotary_sin kv_rows kv_leftpad out_buffer"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _encoded(x, *, placed):
    """Returns a value as bytes. `placed` adds where a tensor's elements lie in memory."""
    if isinstance(x, tuple | list):
        return b"(" + b",".join(_encoded(part, placed=placed) for part in x) + b")"
    if not isinstance(x, torch.Tensor):
        return repr(x).encode()
    place = (x.stride(), x.storage_offset(), x.requires_grad) if placed else ()
    elements = x.detach().view(_INTEGERS[x.element_size()]).cpu().contiguous().numpy().tobytes()
    return repr((x.dtype, tuple(x.shape), place)).encode() + elements


def _checksum(holder, names, *, placed):
    values = [(name, getattr(holder, name)) for name in names.split()]
    values += [(name, x) for name in _OPTIONAL.split() if (x := getattr(holder, name, None)) is not None]
    return hashlib.sha256(_encoded(values, placed=placed)).hexdigest()[:12]


def summarise(case):
    """Returns checksums of the problem, of an inference call in one memory order and of a training call in another."""
    problem = build_problem(case)
    call = store(problem, case, "bshd", return_lse=True)
    inference = _checksum(call, _CALL, placed=True)
    training = _checksum(store(problem, case, "bhsd", gradients=problem.do is not None), _CALL, placed=True)
    written = problem if problem.predicate is None else problem.replace(mask=call.mask)
    return {"problem": _checksum(written, _PROBLEM, placed=False), "bshd": inference, "bhsd": training}


def current():
    return {case.id: summarise(case) for case in load_suite("quick").cases}
