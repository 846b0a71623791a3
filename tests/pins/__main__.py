"""Stores today's values as the pinned ones: `python -m tests.pins NAME`, from the repository's root.

budget    after a deliberate change to the reference or the budget, or a new pinned problem
suites    after a change to a shipped suite
inputs    after `quick` has gained cases; stored ids keep their checksums, since an id keeps its inputs
catches   after a new fault, or when a stored catch no longer holds; the others are kept

To start one of the last two afresh, put `{}` in its file under data/.
"""

import argparse

from . import budget, catches, inputs, stored, suites

MAKERS = {
    "budget": budget.current,
    "suites": suites.current,
    "inputs": lambda: inputs.current() | stored.read("inputs"),
    "catches": lambda: catches.current(stored.read("catches")),
}

parser = argparse.ArgumentParser("python -m tests.pins", None, __doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("names", nargs="+", choices=MAKERS)
for name in parser.parse_args().names:
    stored.write(name, MAKERS[name]())
