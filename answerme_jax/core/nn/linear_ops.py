"""Matrix products and convolutions, in the fastest form for each backend and at full precision."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from answerme_jax.core.array_types import FeatureMap
from answerme_jax.core.nn.quantization import QuantizedWeight, multiply_quantized
from answerme_jax.core.runtime.devices import is_cpu_backend
from answerme_jax.core.sharding import get_active_mesh

# Input row counts for which a CPU computes `(weight @ x.T).T` faster than `x @ weight.T`.
_SWAP_ROW_COUNTS_FLOAT32 = range(1, 97)
_SWAP_ROW_COUNTS_BFLOAT16 = range(1, 385)
_BFLOAT16_TILE_SIZE = 16


def get_precision(x: Array) -> jax.lax.Precision | None:
    """Returns the `precision` argument that keeps a matrix product in the dtype of `x`.

    By default, a GPU rounds float32 operands to TF32, and a TPU rounds them to bfloat16.
    """
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def should_use_cpu_kernels() -> bool:
    """Returns whether to use the CPU's forms of matrix products, which cannot be partitioned."""
    return is_cpu_backend() and get_active_mesh() is None


def project(x: Array, weight: Array | QuantizedWeight) -> Array:
    """Returns `x @ weight.T` in the dtype of `x`."""
    matrix = x.reshape(-1, x.shape[-1])
    if isinstance(weight, QuantizedWeight):
        return multiply_quantized(matrix, weight).reshape(*x.shape[:-1], -1)
    weight = weight.astype(x.dtype)
    row_count = len(matrix)
    is_bfloat16 = x.dtype == jnp.bfloat16
    swap_row_counts = _SWAP_ROW_COUNTS_BFLOAT16 if is_bfloat16 else _SWAP_ROW_COUNTS_FLOAT32
    if should_use_cpu_kernels() and row_count in swap_row_counts:
        # The CPU kernel repacks its right operand on every call, so that should be the smaller
        # one. The bfloat16 kernel also requires complete tiles, and in float32 a single row would
        # select a matrix-vector kernel that takes three times as long as two rows.
        padding = -row_count % _BFLOAT16_TILE_SIZE if is_bfloat16 else int(row_count == 1)
        y = _multiply_transposed(weight, jnp.pad(matrix, ((0, padding), (0, 0)))).T[:row_count]
    elif should_use_cpu_kernels() and is_bfloat16:
        y = _multiply_transposed(matrix, weight)
    else:
        y = jnp.matmul(matrix, weight.T, precision=get_precision(x))
    return y.astype(x.dtype).reshape(*x.shape[:-1], -1)


def _multiply_transposed(left: Array, right: Array) -> Array:
    """Returns `left @ right.T` in float32, with the transpose materialized first.

    XLA uses a CPU's bfloat16 instructions only for this form. The barriers prevent its rewriting.
    """
    barrier = jax.lax.optimization_barrier
    transposed = barrier(right.T.ravel()).reshape(right.shape[::-1])
    return barrier(jnp.matmul(left, transposed, preferred_element_type=jnp.float32))


def convolve(x: FeatureMap, weight: Array, stride: int) -> FeatureMap:
    """Returns the zero-padded 2-D convolution of `x` with a square `weight` in OHWI layout."""
    kernel_size = weight.shape[1]
    # On a CPU, im2col and a matrix product are much faster than XLA's convolution.
    if kernel_size == 1 or is_cpu_backend():
        columns = combine_windows(x, kernel_size, stride, partial(jnp.concatenate, axis=-1))
        return project(columns, weight.reshape(len(weight), -1))
    return jax.lax.conv_general_dilated(
        x,
        weight.astype(x.dtype),
        window_strides=(stride, stride),
        padding=[(kernel_size // 2, kernel_size // 2)] * 2,
        dimension_numbers=("NHWC", "OHWI", "NHWC"),
        precision=get_precision(x),
    )


def combine_windows(
    x: FeatureMap, size: int, stride: int, combine: Callable[[list[Array]], Array]
) -> FeatureMap:
    """Applies `combine` over zero-padded square windows, along the width and then the height.

    Args:
        x: A feature map whose height and width are multiples of `stride`.
        size: The side length of a window.
        stride: The distance between windows.
        combine: Takes one array per offset in the window. Concatenation gives im2col, and an
            elementwise maximum gives max pooling.
    """
    for axis in 2, 1:
        padding = [(0, 0)] * x.ndim
        padding[axis] = (size // 2, size // 2 + (size - 1) % stride)
        window_count = x.shape[axis] // stride
        leading_axes = (slice(None),) * axis
        # Splitting the axis by phase replaces strided slices with contiguous ones, whose gradients
        # are cheaper.
        phases = jnp.pad(x, padding).reshape(*x.shape[:axis], -1, stride, *x.shape[axis + 1 :])
        offsets = (divmod(offset, stride) for offset in range(size))
        x = combine(
            [phases[*leading_axes, start : start + window_count, phase] for start, phase in offsets]
        )
    return x
