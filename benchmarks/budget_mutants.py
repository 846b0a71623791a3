"""Shows that the pins notice a change to any term of the budget: `python benchmarks/budget_mutants.py`.

Each mutant changes one place in the budget's source:

    a summand, or a candidate of a maximum    removed, and times 10
    a named constant                          removed, times 10, and over 10 (some loosen as they fall)
    a number in a product or a comparison     times 10
    a condition                               always true, and always false

The package is imported afresh around each mutant, in this process, and no file is changed. The exit status is 1 if
a mutant survives that is not listed as equivalent.
"""

import argparse
import ast
import importlib
import re
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

# Globs from the repository's root, each with a pattern for the functions and constants that belong to the budget.
SOURCES = {
    "attncheck/budget/noise.py": "",
    "attncheck/budget/near_duplicates.py": "",
    "attncheck/attention/units.py": "",
    "attncheck/attention/modifiers/*.py": r"\w*variance",
    "attncheck/attention/formats/floats.py": "FP8_P_GAIN|unit",
}

_ONLY_SPEED = "it sets only how many rows are compared at a time"
# Mutants that cannot change σ, by a part of their label, with the reason.
EQUIVALENT = {
    "exact.z is None, always false": "without dropout, P ∘ Z is P",
    "problem.rotary is not None, always true": "without RoPE, its variance is 0",
    "problem.rotary is None, always false": "the budget asks for that variance only with RoPE",
    "self.underflows, always true": "where it is false, the variance of underflow is 0 in float32",
    "var_pz is var_weights or self.problem.do is None, always false": "it only saves a root that is known or unused",
    "budgets: truth is None, always true": "it only saves computing the same truth again",
    **dict.fromkeys(("_BLOCK_PAIRS: ", "(batch * heads * sampled), ", "find_near_duplicates: 16, "), _ONLY_SPEED),
    **dict.fromkeys(("find_near_duplicates: start, times 10", "find_near_duplicates: step, times 10"), _ONLY_SPEED),
}

_TERM = {"removed": "({}) * 0", "times 10": "({}) * 10"}
_CONSTANT = _TERM | {"over 10": "(lambda x: max(x // 10, 1) if isinstance(x, int) else x / 10)({})"}
_NUMBER = {"times 10": "({}) * 10"}
_CONDITION = {"always true": "True", "always false": "False"}
_SUMMING_CALLS = ("add_", "max", "maximum")


@dataclass(frozen=True)
class Mutant:
    path: Path
    line: int
    label: str  # the function or constant, the expression and the change; it holds no file name and no line
    source: str

    @property
    def excuse(self):
        return next((reason for part, reason in EQUIVALENT.items() if part in self.label), "")

    def __str__(self):
        return f"{self.path.relative_to(ROOT)}:{self.line} {self.label}"


def _is_sum(node):
    return isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Add)


def _is_number(node):
    return isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value != 0


def _terms(node):
    """Returns the expressions that this node adds up, or takes the largest of."""
    match node:
        case ast.BinOp(left, ast.Add(), right):
            return [left, right]
        case ast.AugAssign(_, ast.Add(), value):
            return [value]
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("torch"), name), args) if name in _SUMMING_CALLS:
            return args if len(args) > 1 else []
        case ast.Call(ast.Attribute(receiver, name), [argument]) if name in _SUMMING_CALLS:
            return [receiver, argument]
        case ast.Call(ast.Attribute(receiver, "addcmul_"), [factor, _]):
            return [receiver, factor]
    return []


def _numbers(node):
    """Returns the numbers that this node uses as sizes, and not as axes or exponents."""
    match node:
        case ast.BinOp(left, ast.Mult() | ast.Div(), right):
            operands = [left, right]
        case ast.Compare(left, [ast.Gt() | ast.GtE() | ast.Lt() | ast.LtE()], [right]):
            operands = [left, right]
        case ast.List(operands) | ast.Call(ast.Name("min"), operands):
            pass
        case _:
            operands = []
    return [operand for operand in operands if _is_number(operand)]


def _places(node, scope=""):
    """Yields each expression to mutate, with its function's name and the changes to make."""
    match node:
        case ast.FunctionDef(name):
            scope = name
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value) if (
            name.isupper()
        ):
            numbers = value.values if isinstance(value, ast.Dict) else [value]
            yield from ((number, name, _CONSTANT) for number in numbers)
            return
        case ast.If(test) | ast.IfExp(test):
            yield test, scope, _CONDITION
        case ast.Return(ast.expr() as value) if scope == "variance":
            yield value, scope, _TERM
    yield from ((term, scope, _TERM) for term in _terms(node) if not (_is_sum(term) or isinstance(term, ast.List)))
    yield from ((number, f"{scope}: {ast.unparse(node)}", _NUMBER) for number in _numbers(node))
    for child in ast.iter_child_nodes(node):
        yield from _places(child, scope)


def mutants():
    found = []
    for pattern, scopes in SOURCES.items():
        paths = sorted(ROOT.glob(pattern))
        if not paths:
            raise FileNotFoundError(f"SOURCES names {pattern}, which matches no file")
        for path in paths:
            source = path.read_bytes()  # the parser counts columns in bytes
            lines = source.splitlines(keepends=True)
            for node, scope, changes in _places(ast.parse(source)):
                if not re.match(scopes, scope):
                    continue
                before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
                after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
                text = ast.unparse(node)
                for change, template in changes.items():
                    mutated = f"{before.decode()}({template.format(text)}){after.decode()}"
                    found.append(Mutant(path, node.lineno, f"{scope}: {text}, {change}", mutated))
    return found


class _MutatedLoader(SourceFileLoader):
    """Finds and loads one module from a mutant's source, and leaves the bytecode cache alone."""

    def __init__(self, mutant):
        self.mutant, self.path = mutant, str(mutant.path)

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if _is_ours(name) else None
        if spec is None or spec.origin is None or Path(spec.origin).resolve() != self.mutant.path:
            return None
        self.name, spec.loader = name, self
        return spec

    def get_code(self, fullname):
        return compile(self.mutant.source, self.path, "exec")


def _is_ours(module):
    return module.partition(".")[0] in ("attncheck", "pins")


def _unload():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _is_ours(name)}


@contextmanager
def _installed(mutant):
    """Makes imports of the package give fresh modules, one of them mutated, and then puts the old ones back."""
    originals, loader = _unload(), _MutatedLoader(mutant)
    sys.meta_path.insert(0, loader)
    try:
        yield
    finally:
        sys.meta_path.remove(loader)
        _unload()
        sys.modules.update(originals)


def fate(mutant, pins, stored):
    """Returns "noticed", "raised" or "survived". The pin that noticed moves to the front, for the next mutant."""
    with _installed(mutant):
        try:
            budget = importlib.import_module("pins.budget")
            noticing = next((pin for pin in pins if budget.differences(pin, stored, ["sigma"])), None)
        except Exception:
            return "raised"
    if noticing is None:
        return "survived"
    pins.insert(0, pins.pop(pins.index(noticing)))
    return "noticed"


def fates(chosen):
    """Yields each mutant with its fate, once the unchanged source has been seen to survive."""
    pins = list(importlib.import_module("pins.budget_cases").PINS)
    stored = importlib.import_module("pins.stored").read("budget")
    path = chosen[0].path
    if fate(Mutant(path, 0, "unchanged", path.read_text(encoding="utf-8")), pins, stored) != "survived":
        raise RuntimeError("the pins fail on the unchanged source; see pytest tests/pins")
    for mutant in chosen:
        yield mutant, fate(mutant, pins, stored)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", default="", help="only mutants whose file, line or label holds this")
    text = parser.parse_args().text
    chosen = [mutant for mutant in mutants() if text in str(mutant)]
    if not chosen:
        parser.error(f"no mutant matches {text!r}")
    counts = Counter()
    for mutant, result in fates(chosen):
        if result == "survived" and mutant.excuse:
            result = "equivalent"
        counts[result] += 1
        if result != "noticed":
            print(f"{result:<10} {mutant}", *([f"({mutant.excuse})"] if result == "equivalent" else []), flush=True)
    print(f"{len(chosen)} mutants:", ", ".join(f"{count} {result}" for result, count in counts.most_common()))
    return int(counts["survived"] > 0)


if __name__ == "__main__":
    sys.exit(main())
