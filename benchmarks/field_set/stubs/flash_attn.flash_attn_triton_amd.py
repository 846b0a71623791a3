"""Lets flash-attn's Triton back end start without ROCm."""

from field_stubs import accept_amd_launches

accept_amd_launches()
