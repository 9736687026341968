from dataclasses import replace
from types import SimpleNamespace

import flax.linen as nn
import jax
import numpy as np
import pytest

from answerme_jax.core.t5.network import T5Config
from answerme_jax.model.config import ModelConfig
from answerme_jax.model.flops import compute_train_flops, get_peak_flops
from answerme_jax.model.network import AnswerMeNetwork, Batch, StaticInt
from answerme_jax.model.resnet import ResNetConfig
from answerme_jax.model.vit_encoder import VitEncoderConfig

# The layers are few, and wide enough that elementwise operations are negligible.
T5 = T5Config(vocab_size=8000, encoder_layers=1, decoder_layers=1)
CONFIG = ModelConfig(T5, ResNetConfig(256, (1024, 2048), (1, 1)), image_size=48, fusion_layers=2)
ABLATION = replace(CONFIG, t5=replace(T5, gated=True), fusion="encoder_decoder")


@pytest.mark.parametrize(
    ("config", "image_count", "second_image_count"),
    [
        (CONFIG, 2, 1),
        (ABLATION, 1, None),
        (replace(CONFIG, fusion="product"), 2, None),
        (replace(CONFIG, vit=VitEncoderConfig(num_layers=2), image_size=96), 2, None),
    ],
)
@pytest.mark.slow
def test_compute_train_flops_matches_xla_cost_analysis(config, image_count, second_image_count):
    network = AnswerMeNetwork(config)
    variables = nn.unbox(network.get_variable_shapes())
    batch = Batch(
        np.zeros((4, image_count, config.image_size, config.image_size, 3), np.uint8),
        np.ones((4, image_count), bool),
        np.ones((4, 64), np.int32),
        np.ones((4, 72), np.int32),  # With few targets, cross-attention takes a cheaper form.
        max_second_images=second_image_count and StaticInt(second_image_count),
    )
    compute_gradients = jax.grad(lambda variables, batch: network.apply(variables, batch).sum())
    expected = jax.jit(compute_gradients).lower(variables, batch).cost_analysis()["flops"]
    actual = compute_train_flops(config, image_count, 4, 64, 72, second_image_count)
    assert actual == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(
    ("device_kind", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA L40", None),
        ("TPU v5 lite", 197e12),
        ("TPU v5", 459e12),
        ("cpu", None),
    ],
)
def test_get_peak_flops_distinguishes_similar_device_names(device_kind, expected):
    assert get_peak_flops(SimpleNamespace(device_kind=device_kind)) == expected
