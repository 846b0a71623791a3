"""Prints the functions with which an adapter calls its library, so that a reproducer makes the very same call."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from attncheck.cases import Case


def inline(function: Callable[..., Any], case: Case, *, into: str) -> str:
    """Returns the function's body as statements for `Backend.script`, which assign its result to `into`.

    `call.q` becomes the script's variable `q`, and `call.case.splits` becomes that value. An `if` that tests only the
    case is replaced by the branch that the case takes, and only such a branch may return early. The function may use no
    global but `torch`, and the script must set its other parameters as variables.
    """
    source = re.sub(r"\bcall\.case\.(\w+)", lambda m: repr(getattr(case, m[1])), inspect.getsource(function))
    source = re.sub(r"\bcall\.", "", source)
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    lines: list[str] = []
    for statement in _taken(definition.body[1:] if ast.get_docstring(definition) else definition.body):
        text = textwrap.dedent(ast.get_source_segment(source, statement, padded=True) or "")
        if isinstance(statement, ast.Return):
            result = text.removeprefix("return ")
            return "\n".join(lines if result == into else [*lines, f"{into} = {result}"])
        lines.append(text)
    raise ValueError(f"{function.__name__} returns nothing for {case.id}")


def _taken(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields the statements, with each `if` on constants replaced by the branch that runs."""
    for statement in statements:
        if isinstance(statement, ast.If) and not any(isinstance(node, ast.Name) for node in ast.walk(statement.test)):
            yield from _taken(statement.body if eval(ast.unparse(statement.test)) else statement.orelse)
        else:
            yield statement
