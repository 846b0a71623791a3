"""Reads the outputs that a program wrote into an export, as a backend."""

import dataclasses
import pickle
from pathlib import Path
from typing import Any

from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.backends.spec import BackendSpec
from attncheck.budget.precision import Precision
from attncheck.cases import Case
from attncheck.cases.checks import CHECKS
from attncheck.checks.trial import same_bits
from attncheck.errors import CannotJudge, UsageError
from attncheck.inputs import Call, Outputs
from attncheck.inputs.storage import Malformed
from attncheck.inputs.tensor_files import load_entries
from attncheck.judge.exports.manifest import BACKEND, read_export
from attncheck.run.plan import Plan, make_plan
from attncheck.run.settings import Settings
from attncheck.text import one_line


class StoredOutputs(Backend):
    """Answers each exported call with the program's stored outputs, and no other call."""

    lse_limits: dict[str, str] = {}  # noqa: RUF012
    dead_lse = ()
    check_limits = {name: "needs calls that an export does not hold" for name, c in CHECKS.items() if not c.is_default}  # noqa: RUF012

    def __init__(self, folder: Path, precision: str = "") -> None:
        self._folder, self.precision = folder.absolute(), precision
        self._cases = {entry.id: entry for entry in read_export(folder).cases}
        self._answered = ""

    def _read(self, name: str) -> dict[str, Any]:
        return {key[-1]: x for key, x in load_entries(self._folder / name).items()}

    def unsupported(self, case: Case, *, lse: bool = False, gradients: bool = False) -> str:
        if case.id not in self._cases:
            return "the export does not hold this case"
        try:
            stored = self._read(self._cases[case.id].outputs)
        except UsageError:  # a missing or damaged file fails `forward`, and need not fail the other checks too
            stored = {}
        if "unsupported" in stored:
            return one_line(str(stored["unsupported"]), 200) or "refused"
        if lse and "lse" not in stored:
            return "wrote no LSE"
        return "wrote no gradients" if gradients and not stored.keys() & {"dq", "dk", "dv"} else ""

    def forward(self, call: Call) -> Outputs:
        if (entry := self._cases.get(call.case.id)) is None:
            raise CannotJudge("the export does not hold this case")
        try:
            inputs = self._read(entry.inputs)
        except UsageError as error:
            raise CannotJudge(str(error)) from None
        for name, x in call.tensors().items():
            if not (isinstance(inputs.get(name), Tensor) and same_bits(inputs[name], x.detach().cpu())):
                raise CannotJudge(f"the {name} in the export is not this case's; export the suite again")
        self._answered = entry.outputs
        if not (self._folder / entry.outputs).exists():
            raise Malformed("the program wrote no file for this case")
        try:
            stored = self._read(entry.outputs)
        except UsageError as error:
            raise Malformed(str(error)) from None
        if not isinstance(stored.get("out"), Tensor):
            raise Malformed("the program's file holds no tensor named out")
        names = ("out", "lse", *call.differentiable())
        return Outputs(**{name: stored[name].to(self.device) for name in names if isinstance(stored.get(name), Tensor)})

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        return outputs

    def dispatched(self) -> str:
        return self._answered

    def conventions(self) -> dict[str, str]:
        return {"layout": self.layout}


def plan_for(folder: Path, settings: Settings, precision: str = "") -> Plan:
    """Returns the plan of a run that judges an export. The backend is sent as an object, so no file there is run."""
    export = read_export(folder)
    if not any((folder / entry.outputs).exists() for entry in export.cases):
        raise UsageError(f"{folder} holds no outputs yet; your program writes them, as in 00000.out.safetensors")
    backend = StoredOutputs(folder, precision and str(Precision.parse(precision)))
    spec = BackendSpec(folder.resolve().name, f"{folder / BACKEND}:outputs", pickle.dumps(backend))
    config = {"cases": [entry.id for entry in export.cases], "checks": export.checks, "rule": export.rule}
    plan = make_plan(dataclasses.replace(settings, config=config, backends=[spec]))
    return dataclasses.replace(plan, suite=dataclasses.replace(plan.suite, name=export.config))
