"""Lists every kernel of the self-test by name: the correct ones and the faulty ones."""

import functools
from collections.abc import Callable

from attncheck.backends.base import Backend
from attncheck.selftest import correct
from attncheck.selftest.emulated import Emulated
from attncheck.selftest.faults import (
    append,
    batches_and_ranks,
    dropout,
    empty_rows,
    extreme_values,
    ignored_options,
    index_lists,
    index_overflow,
    layout,
    mask_geometry,
    partial_tile,
    scaled_caches,
    shared_kv,
    special_paths,
    stale_memory,
    state,
    trees_and_functions,
)
from attncheck.selftest.faults.fault import Fault, name_of

CORRECT: dict[str, Callable[[], Backend]] = {
    name_of(kernel): functools.partial(Emulated, kernel) for kernel in correct.KERNELS
}

_CLASSES = (
    partial_tile,
    mask_geometry,
    empty_rows,
    extreme_values,
    layout,
    index_overflow,
    stale_memory,
    special_paths,
    state,
    dropout,
    ignored_options,
    shared_kv,
    index_lists,
    trees_and_functions,
    append,
    scaled_caches,
    batches_and_ranks,
)
FAULTS: dict[str, Fault] = {fault.name: fault for module in _CLASSES for fault in module.fault.members}
