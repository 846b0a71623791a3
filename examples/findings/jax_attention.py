"""Faults in `jax.nn.dot_product_attention` on a GPU."""

import os

from common import main

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp

attention = jax.nn.dot_product_attention


def inputs(q_len, kv_len, dtype=jnp.bfloat16):
    return [jax.random.normal(jax.random.key(i), (2, n, 3, 128), dtype) for i, n in enumerate((q_len, kv_len, kv_len))]


def cudnn_window():
    """A window of (16, 0) without is_causal, against XLA's result."""
    q, k, v = inputs(64, 64)
    for causal in (True, False):
        options = {"local_window_size": (16, 0), "is_causal": causal}
        cudnn, xla = (attention(q, k, v, implementation=name, **options) for name in ("cudnn", "xla"))
        print("is_causal", causal, f"{float(jnp.abs(cudnn - xla).max()):.3g}")


def cudnn_dq_nan():
    """dQ is NaN with a mask, length 192, and logits near -128."""
    for length in (128, 192):
        q, k, v = inputs(length, length)
        mask = jnp.tril(jnp.ones((1, 1, length, length), bool))
        out, pull_back = jax.vjp(
            lambda *tensors, mask=mask: attention(*tensors, mask=mask, implementation="cudnn"),
            *(q.at[..., 0].set(32), k.at[..., 0].set(-45), v),
        )
        print("length", length, "NaN in dq:", int(jnp.isnan(pull_back(out)[0]).sum()))


def xla_one_query():
    """fp16 under jit, with two queries and with one."""
    for q_len in (2, 1):
        print("queries", q_len, jax.jit(attention)(*inputs(q_len, 77, jnp.float16)).shape, flush=True)


if __name__ == "__main__":
    main(cudnn_window, cudnn_dq_nan, xla_one_query)
