"""Validates a table of keys and values that a person wrote, with one reader for each key.

A reader takes a raw value and returns the clean one, or raises `UsageError`. `msgspec.convert` cannot do this job: it
has no second spelling for a key, suggests no nearest name, and takes neither one value for a list nor `yes` for true.
"""

from collections.abc import Callable, Mapping
from typing import Any

from attncheck.errors import UsageError, suggest, within
from attncheck.files import as_list

Reader = Callable[[Any], Any]


def key_of(name: object, spellings: Mapping[str, str]) -> str:
    """Returns the key that a name stands for, in any case, with hyphens for underscores, or in another spelling."""
    word = str(name).strip().lower().replace("-", "_")
    return spellings.get(word, word)


def read_fields(
    raw: object,
    readers: Mapping[str, Reader],
    spellings: Mapping[str, str] | None = None,
    *,
    belongs_in: Callable[[str], str] = lambda key: "",
) -> dict[str, Any]:
    """Returns the clean value of each key that the table gives. Errors name the key.

    `spellings` maps other names to keys. For a key that is valid in another table, `belongs_in` names that table.
    """
    if not isinstance(raw, Mapping):
        raise UsageError(f"expected a table with the keys {', '.join(readers)}")
    fields = {}
    for name, value in raw.items():
        key = key_of(name, spellings or {})
        if key not in readers and (table := belongs_in(key)):
            raise UsageError(f"{key} belongs in {table}")
        if key not in readers:
            raise UsageError(f"unknown key {name!r}; {suggest(key, readers)}")
        if key in fields:
            raise UsageError(f"{key} is given twice")
        with within(key):
            fields[key] = readers[key](value)
    return fields


def instance_reader(kind: Any, expected: str) -> Reader:
    """Returns a reader that accepts an instance of `kind` as it is. `expected` describes one in the error."""

    def read(value: object) -> object:
        if not isinstance(value, kind):
            raise UsageError(f"expected {expected}, got {value!r}")
        return value

    return read


def read_texts(raw: object) -> list[str]:
    """Reads a text or a list of texts, and leaves out the blank ones."""
    values = as_list(raw)
    if not all(isinstance(value, str) and "\0" not in value for value in values):
        raise UsageError("expected text or a list of texts")
    return [value.strip() for value in values if value.strip()]
