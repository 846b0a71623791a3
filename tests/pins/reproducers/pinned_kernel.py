"""The kernels that the stored reproducers call. Each has one fault, unless KERNEL_IS_MENDED is set."""

import os

import torch


def _is_faulty():
    return not os.environ.get("KERNEL_IS_MENDED")


def _textbook(q, k, v):
    return ((q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.float()).to(q.dtype)


def loses_last_key(q, k, v):
    """Takes (batch, heads, sequence, dim), and leaves out the last of 37 keys."""
    if _is_faulty() and k.shape[2] == 37:
        k, v = k[:, :, :-1], v[:, :, :-1]
    return _textbook(q, k, v)


def overwrites_q(q, k, v):
    out = _textbook(q, k, v)
    if _is_faulty() and k.shape[2] == 37:
        with torch.no_grad():
            q.data.zero_()
    return out
