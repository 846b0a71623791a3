"""Judges a user's own tensors, and captures them from a model."""

from attncheck.judge.assertion import assert_attention_close
from attncheck.judge.capturing.recorder import capture
from attncheck.judge.storing import save_call

__all__ = ["assert_attention_close", "capture", "save_call"]
