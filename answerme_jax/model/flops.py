"""Counts the floating-point operations of a train step, for model FLOPs utilization (MFU).

As in PaLM (Chowdhery et al., 2022, appendix B), only matrix multiplications and convolutions
count, the backward pass costs twice the forward pass, and rematerialization is not counted.
Cross-attention counts in its standard form, even if `Attention` absorbs two projections.
"""

import re

import jax

from answerme_jax.core.t5.network import T5Config
from answerme_jax.model.config import ModelConfig
from answerme_jax.model.resnet import ResNetConfig
from answerme_jax.model.vit_encoder import VitEncoderConfig

# The published dense bfloat16 TFLOP/s of one JAX device, from NVIDIA's data sheets and the Cloud
# TPU documentation. The first pattern that matches all of `device_kind` applies.
_PEAK_TERAFLOPS = {
    r"NVIDIA A100(?!.*MIG).*": 312,
    r"NVIDIA L4": 121,
    r"NVIDIA L40S": 362,
    r"NVIDIA H100 PCIe": 756,
    r"NVIDIA H[12]00 NVL": 835,
    r"NVIDIA (H100|H200|GH200)(?!.*MIG).*": 989,
    r"NVIDIA B200": 2250,
    r"NVIDIA GB200": 2500,
    r"TPU v4": 275,
    r"TPU (v5 lite|v5e)": 197,
    r"TPU v5p?": 459,
    r"TPU (v6 lite|v6e)": 918,
    r"TPU7x": 2307 / 2,  # Each chip is two devices.
}


def get_peak_flops(device: jax.Device) -> float | None:
    """Returns the peak dense bfloat16 FLOP/s of `device`, or None if it is unknown."""
    for pattern, teraflops in _PEAK_TERAFLOPS.items():
        if re.fullmatch(pattern, device.device_kind):
            return teraflops * 1e12
    return None


def compute_train_flops(
    config: ModelConfig,
    image_count: int,
    batch_size: int,
    input_length: int,
    target_length: int,
    second_image_count: int | None = None,
) -> float:
    """Returns the FLOPs of the forward and backward pass over a batch, including its padding.

    Args:
        image_count: The number of images per example, including padding images.
        second_image_count: The number of second images in the batch that pass through the image
            encoder. None means all.
    """
    encoded_count = batch_size * image_count
    if second_image_count is not None:
        encoded_count = min(encoded_count, batch_size + second_image_count)
    image_macs, first_layer_macs = (
        _count_vit_macs(config.vit, config.grid_size)
        if config.vit
        else _count_resnet_macs(config.resnet, config.image_size)
    )
    vector_count, feature_dim = config.image_feature_shape
    image_macs += vector_count * feature_dim * config.t5.width
    patch_count = image_count * vector_count
    text_macs = _count_transformer_macs(config, patch_count, input_length, target_length)
    forward_macs = encoded_count * image_macs + batch_size * text_macs
    return 2.0 * (3 * forward_macs - encoded_count * first_layer_macs)  # Pixels get no gradient.


def _count_transformer_macs(
    config: ModelConfig, patch_count: int, input_length: int, target_length: int
) -> int:
    """Returns one example's multiply-accumulates (MACs) in the text encoder, fusion and decoder."""
    t5 = config.t5
    macs = t5.encoder_layers * _count_t5_layer_macs(t5, input_length)
    if config.fusion == "encoder":
        memory_length = patch_count + input_length
        macs += config.fusion_layers * _count_t5_layer_macs(t5, memory_length)
    elif config.has_product_fusion:
        memory_length = patch_count * input_length
        macs += (input_length + memory_length) * t5.width**2
    else:
        memory_length = input_length
        image_layer_count = config.fusion_layers // 2
        text_layer_count = config.fusion_layers - image_layer_count
        macs += image_layer_count * _count_t5_layer_macs(t5, patch_count)
        macs += text_layer_count * _count_t5_layer_macs(t5, input_length, patch_count)
    macs += t5.decoder_layers * _count_t5_layer_macs(t5, target_length, memory_length)
    return macs + target_length * t5.width * t5.vocab_size


def _count_t5_layer_macs(config: T5Config, length: int, memory_length: int = 0) -> int:
    inner_dim = config.heads * config.head_width
    macs = (2 + config.gated) * length * config.width * config.mlp_width
    for key_length in filter(None, (length, memory_length)):
        macs += _count_attention_macs(config.width, inner_dim, length, key_length)
    return macs


def _count_attention_macs(emb_dim: int, inner_dim: int, length: int, key_length: int) -> int:
    """Returns the MACs of the four projections, the logits and the weighted sum of the values."""
    return 2 * inner_dim * ((length + key_length) * emb_dim + length * key_length)


def _count_vit_macs(config: VitEncoderConfig, grid_size: int) -> tuple[int, int]:
    """Returns the MACs for one image: the total, and those of the first layer."""
    length, emb_dim = grid_size**2 + 1, config.emb_dim  # Includes the class token.
    patch_macs = grid_size**2 * config.patch_size**2 * 3 * emb_dim
    attention_macs = _count_attention_macs(emb_dim, emb_dim, length, length)
    layer_macs = attention_macs + 2 * length * emb_dim * config.mlp_dim
    return patch_macs + config.num_layers * layer_macs, patch_macs


def _count_resnet_macs(config: ResNetConfig, image_size: int) -> tuple[int, int]:
    """Returns the MACs for one image: the total, and those of the first layer."""
    macs = stem_macs = (image_size // 2) ** 2 * 7 * 7 * 3 * config.stem_width
    area, channels = (image_size // 4) ** 2, config.stem_width
    for stage, (features, depth) in enumerate(zip(config.widths, config.depths, strict=True)):
        inner_features = features // 4
        for index in range(depth):
            macs += area * channels * inner_features
            is_strided = stage > 0 and index == 0
            area //= 4 if is_strided else 1
            macs += area * inner_features * (3 * 3 * inner_features + features)
            if is_strided or channels != features:
                macs += area * channels * features
            channels = features
    return macs, stem_macs
