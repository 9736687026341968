from dataclasses import replace

import numpy as np
import pytest

from answerme_jax import InputError
from answerme_jax.training import feature_cache
from answerme_jax.training.data import TrainData
from answerme_jax.training.loop import train
from answerme_jax.training.optimizer import OptimizerConfig
from tests.support.runs import CONFIG, read_losses, write_color_dataset

OPTIMIZER = OptimizerConfig("adamw", 1e-2, warmup_steps=1, frozen=("resnet",))


@pytest.mark.slow
@pytest.mark.parametrize("fusion", ["encoder", "product"])
def test_train_with_cached_features_has_same_losses_and_reuses_them(tmp_path, monkeypatch, fusion):
    decoded_sources = []
    decode_image = feature_cache.decode_training_image
    monkeypatch.setattr(
        feature_cache,
        "decode_training_image",
        lambda source, size: decoded_sources.append(source) or decode_image(source, size),
    )
    data = TrainData(str(write_color_dataset(tmp_path, count=6)), batch_size=8)
    options = dict(model=replace(CONFIG, fusion=fusion), optimizer=OPTIMIZER)
    train(**options, data=data, model_dir=tmp_path / "uncached", total_steps=20)
    cached_data = replace(data, cache_image_features=True)
    for total_steps in 10, 20:
        train(**options, data=cached_data, model_dir=tmp_path / "cached", total_steps=total_steps)
    expected = read_losses(tmp_path / "uncached")
    np.testing.assert_allclose(read_losses(tmp_path / "cached"), expected, rtol=1e-3)
    assert len(decoded_sources) == 2 * 6


@pytest.mark.parametrize(
    ("frozen", "data_options", "requirement"),
    [
        (("resnet/stem",), {}, "'resnet' in OptimizerConfig.frozen"),
        (("resnet",), dict(max_shift=1), "max_shift = 0"),
        (("resnet",), dict(augmentation=lambda pixels, rng: pixels), "no augmentation"),
        (("resnet",), dict(worker_count=2), "worker_count = 0"),
    ],
)
def test_train_with_uncacheable_features_is_rejected(tmp_path, frozen, data_options, requirement):
    data = TrainData("unread.jsonl", 8, cache_image_features=True, **data_options)
    with pytest.raises(InputError, match=f"cache_image_features requires .*{requirement}"):
        train(CONFIG, data, tmp_path, 1, replace(OPTIMIZER, frozen=frozen))
