"""Makes the mutants of a file's Triton functions. Each changes one token, or drops one operand, on one line."""

import ast
import re
from collections import Counter
from dataclasses import dataclass

_STRIDE = re.compile(r"(\w+)_s(\w)")  # as in k_sh: a tensor and an axis
_SYMBOLS = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">", ast.Eq: "!=", ast.NotEq: "=="}
_SWAPPED = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv, ast.BitAnd: ast.BitOr}
_OTHER_FUNCTION = {"maximum": "minimum", "minimum": "maximum", "exp": "exp2", "exp2": "exp", "log": "log2"}
_OTHER_FUNCTION |= {"log2": "log", "max": "min"}


@dataclass(frozen=True)
class Mutant:
    id: str  # its line, and its number among that line's mutants
    line: int
    before: str
    after: str
    source: str  # of the whole file

    def __str__(self):
        return f"{self.id}  {self.before}  ->  {self.after}"


def triton_functions(source):
    functions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    return [f for f in functions if any(ast.unparse(d) in ("kernel", "triton.jit") for d in f.decorator_list)]


def mutants_of(source):
    lines, numbers, found = source.split("\n"), Counter(), []
    for function in triton_functions(source):
        strides = [argument.arg for argument in function.args.args if _STRIDE.fullmatch(argument.arg)]
        nodes = [node for statement in function.body for node in ast.walk(statement) if hasattr(node, "lineno")]
        for node in sorted(nodes, key=lambda node: (node.lineno, node.end_col_offset)):
            for after in _changes(node, strides):
                line, text = node.lineno, lines[node.lineno - 1]
                before = text[node.col_offset : node.end_col_offset]
                wrapped = f"({after})" if isinstance(node, ast.BinOp) else after
                changed = text[: node.col_offset] + wrapped + text[node.end_col_offset :]
                numbers[line] += 1
                whole = "\n".join([*lines[: line - 1], changed, *lines[line:]])
                found.append(Mutant(f"{line}.{numbers[line]}", line, before, after, whole))
    return found


def _changes(node, strides):
    """Yields the source of each replacement for a node."""
    match node:
        case ast.Compare(left, [operator], [right]):
            yield f"{ast.unparse(left)} {_SYMBOLS[type(operator)]} {ast.unparse(right)}"
        case ast.BinOp(left, operator, right):
            yield from _changed_operation(left, operator, right)
        case ast.AugAssign(target, _, value):
            yield f"{ast.unparse(target)} = {ast.unparse(value)}"
        case ast.Name(name) if name in strides:
            yield from _other_strides(name, strides)
        case ast.Call(ast.Attribute(x, "to"), [ast.Attribute(_, "int64" | "float32")]):
            yield ast.unparse(x)
        case ast.Call(ast.Name("range"), [start, stop, step]):
            yield f"range({ast.unparse(start)} + {ast.unparse(step)}, {ast.unparse(stop)}, {ast.unparse(step)})"
            yield f"range({ast.unparse(start)}, {ast.unparse(stop)} - {ast.unparse(step)}, {ast.unparse(step)})"
        case ast.Call(function, arguments, keywords) if any(keyword.arg == "mask" for keyword in keywords):
            yield ast.unparse(ast.Call(function, arguments, []))
        case ast.Call(ast.Attribute(_, "where"), [_, chosen, _]):
            yield ast.unparse(chosen)
        case ast.Call(ast.Name("float"), [ast.Constant("-inf")]):
            yield "0.0"
        case ast.Attribute(ast.Name("tl"), name) if name in _OTHER_FUNCTION:
            yield f"tl.{_OTHER_FUNCTION[name]}"


def _changed_operation(left, operator, right):
    """Drops the right operand, a constant factor or either side of a conjunction, or swaps the operator.

    A pointer keeps its sign, since an address before a tensor is too easy to find. It keeps its tile's shape, and a
    product keeps its stride, since the stride is swapped instead.
    """
    first, second = ast.unparse(left), ast.unparse(right)
    is_pointer = re.match(r"[A-Z][a-z]*\b", first)
    gives_shape = "arange" in second or ("None" in second and ("None" in first or is_pointer))
    if isinstance(operator, ast.BitAnd):
        yield from (first, second)
    elif isinstance(operator, ast.Mult) and isinstance(left, ast.Constant):
        yield second
    elif not (gives_shape or _STRIDE.fullmatch(second) or (is_pointer and isinstance(right, ast.Name))):
        yield first
    if type(operator) in _SWAPPED and not is_pointer:
        yield ast.unparse(ast.BinOp(left, _SWAPPED[type(operator)](), right))


def _other_strides(name, strides):
    """Yields the next tensor's stride along the same axis, and the same tensor's stride along the next axis."""
    at = strides.index(name)
    for part in (2, 1):
        alike = (s for s in strides[at + 1 :] + strides[:at] if _STRIDE.match(s)[part] == _STRIDE.match(name)[part])
        if other := next(alike, None):
            yield other


def dependent_lines(source, line):
    """Returns the line itself, and the lines of its function that use what it computes or that its loop runs."""
    function = next(f for f in triton_functions(source) if f.lineno <= line <= f.end_lineno)
    statements = [node for node in ast.walk(function) if isinstance(node, ast.stmt) and node is not function]
    lines, changed, size = {line}, set(), 0
    while size != len(lines) + len(changed):
        size = len(lines) + len(changed)
        for statement in statements:
            head = getattr(statement, "iter", getattr(statement, "test", statement))
            names = [node for node in ast.walk(head) if isinstance(node, ast.Name)]
            if statement.lineno in lines or any(name.id in changed for name in names):
                lines.update(range(statement.lineno, statement.end_lineno + 1))
                changed.update(name.id for name in names if isinstance(name.ctx, ast.Store))
    return lines
