"""The arithmetic that a measurement runs in, whatever the training around it has chosen."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Inside, fp32 is fp32. By default cuDNN rounds it to TF32's 10 bits, which is coarser than
    an attack's step, and many projects let matrix products do the same."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    kernels = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn)
    precisions = [kernel.fp32_precision for kernel in kernels]
    # Torch keeps its older switches beside these, and refuses to read one that disagrees.
    for kernel in kernels:
        kernel.fp32_precision = "ieee"
    older_matmul, older_cudnn = torch.get_float32_matmul_precision(), _older_cudnn_switch()
    benchmark = cudnn.benchmark
    try:
        # An attack's batch shrinks as it goes, and cuDNN would time its kernels for every size.
        cudnn.benchmark = False
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield
    finally:
        cudnn.benchmark = benchmark
        torch.set_float32_matmul_precision(older_matmul)
        cudnn.allow_tf32 = older_cudnn
        for kernel, precision in zip(kernels, precisions, strict=True):
            # With "none" a kernel goes on following its backend's setting.
            kernel.fp32_precision = "none"
            if kernel.fp32_precision != precision:
                kernel.fp32_precision = precision


def _older_cudnn_switch() -> bool:
    """While cuDNN's kernels are exact, reading the switch fails if and only if it is on."""
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return True


def has_bf16(device_type: str) -> bool:
    """Whether the hardware computes in bf16. Emulating it is slower than fp32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()
