"""Says where a result is wrong and why, and writes a script that reproduces it."""

from attncheck.diagnose.explanation import Diagnosis, explain
from attncheck.diagnose.follow_up import diagnose
from attncheck.diagnose.memory import AccessFinder
from attncheck.diagnose.script import write_script

__all__ = ["AccessFinder", "Diagnosis", "diagnose", "explain", "write_script"]
