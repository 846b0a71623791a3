"""A bare function as a backend.

`target` finds its parameters, `binding` gives them roles by the table in `roles`, `probing` learns its `conventions`,
`source` writes the call, and `adapter` is the `Backend` that joins these.
"""

from attncheck.backends.function.adapter import from_callable
from attncheck.backends.function.declaration import backend

__all__ = ["backend", "from_callable"]
