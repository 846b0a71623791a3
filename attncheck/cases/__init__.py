"""Cases, their ids, selectors and grids. Nothing here imports torch."""

from attncheck.cases.case import Case
from attncheck.cases.selector import Selector

__all__ = ["Case", "Selector"]
