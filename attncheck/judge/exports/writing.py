"""Writes a suite's inputs as safetensors files."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from safetensors.torch import save

from attncheck.attention.options import OPTIONS
from attncheck.cases import Case
from attncheck.cases.axes import AXES, DEFAULTS, WINDOW_SIDES
from attncheck.cases.checks import DEFAULT_CHECKS, checks_for
from attncheck.cases.config import Work
from attncheck.cases.features import features_of
from attncheck.disk import require_writable, write_atomically
from attncheck.errors import CannotJudge, UsageError
from attncheck.inputs import Call, build_problem, store
from attncheck.judge.exports.manifest import BACKEND, FORMAT, MANIFEST, Export, ExportedCase, names_code
from attncheck.judge.storing import snapshot
from attncheck.run.plan import Plan

# A file holds contiguous tensors, and says nothing on how a kernel is launched.
_PLAIN_MODES = {name: DEFAULTS[name] for name, axis in AXES.items() if axis.is_mode}
_BACKEND_SOURCE = '''\
"""Lets `attncheck run` and `attncheck repro` read this folder's outputs, as --backend backend.py:outputs."""

from pathlib import Path

from attncheck.judge.exports import StoredOutputs

outputs = StoredOutputs(Path(__file__).parent)
'''


@dataclass
class Written:
    cases: int
    size: int  # in bytes
    left_out: Counter[str]  # cases, by reason


def write_export(plan: Plan, folder: Path) -> Written:
    """Writes the plan's cases, and last of all the manifest."""
    require_writable(folder)
    if folder.exists() and any(folder.iterdir()):
        raise UsageError(f"{folder} is not empty, and old outputs must not meet new inputs; choose another folder")
    checks = tuple(check for check in DEFAULT_CHECKS if any(check in work.checks for work in plan.core.values()))
    export, written = Export(FORMAT, plan.suite.name, plan.rule, list(checks), []), Written(0, 0, Counter())
    for case in dict.fromkeys(_exportable(plan, written.left_out)):
        call = store(build_problem(case), case, gradients="backward" in checks_for(case, checks))
        try:
            tensors = {name: snapshot(x) for name, x in ({"mask": call.mask} | call.tensors()).items() if x is not None}
        except CannotJudge:
            written.left_out["a mask that is too large to write out"] += 1
            continue
        stem = f"{written.cases:05d}"
        entry = ExportedCase(
            case.id, f"{stem}.in.safetensors", f"{stem}.out.safetensors", list(features_of(case)), _options(call)
        )
        metadata = {"case": case.id, "features": " ".join(entry.features)}
        data = save(tensors, metadata | {name: str(value).lower() for name, value in entry.options.items()})
        write_atomically(folder / entry.inputs, data)
        export.cases.append(entry)
        written.cases, written.size = written.cases + 1, written.size + len(data)
    if not export.cases:
        raise UsageError(f"no case of {plan.suite.name} can be exported; they have {', '.join(written.left_out)}")
    write_atomically(folder / BACKEND, _BACKEND_SOURCE.encode())
    write_atomically(folder / MANIFEST, msgspec.json.format(msgspec.json.encode(export), indent=1))
    return written


def _exportable(plan: Plan, left_out: Counter[str]) -> Iterator[Case]:
    for case, work in plan.core.items():
        if reason := _obstacle(case, work):
            left_out[reason] += 1
        else:
            yield case.replace(**_PLAIN_MODES)


def _obstacle(case: Case, work: Work) -> str:
    if not set(work.checks) & set(DEFAULT_CHECKS):
        return "only checks that need several calls, such as dropout"
    return "a function, which a file cannot hold" if names_code(case) or case.score_mod != "none" else ""


def _options(call: Call) -> dict[str, Any]:
    """Returns every option that is no tensor, with its value even where it is off."""
    options = {name: getattr(call, name) for name, option in OPTIONS.items() if option.kind == "number"}
    options |= {
        name: x for name, x in vars(call).items() if isinstance(x, int | str) and not name.startswith("return_")
    }
    options |= zip(WINDOW_SIDES, options.pop("window"), strict=True)
    return {"scale": call.softmax_scale, **options, "max_seqlen_q": call.max_q_len, "max_seqlen_k": call.max_kv_len}
