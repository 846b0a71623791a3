"""From a case to its logical problem, and from a problem to the tensors that a backend is handed."""

from attncheck.attention.formats import DTYPES
from attncheck.attention.problem import Outputs, Problem
from attncheck.inputs.build import build_problem
from attncheck.inputs.call import Call
from attncheck.inputs.storage import gather, store

__all__ = ["DTYPES", "Call", "Outputs", "Problem", "build_problem", "gather", "store"]
