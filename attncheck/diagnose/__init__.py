"""Where a result is wrong, why, the smallest case that shows it, and a script that reproduces it."""

from attncheck.diagnose.explanation import Diagnosis, explain
from attncheck.diagnose.inquiry import diagnose
from attncheck.diagnose.script import write_script
from attncheck.diagnose.shrinking import shrink

__all__ = ["Diagnosis", "diagnose", "explain", "shrink", "write_script"]
