"""`answerme train --init RUN` keeps the image size, the image encoder and the fusion of RUN."""

from dataclasses import replace

import gin
import pytest

from answerme_jax.cli import train as train_command
from answerme_jax.cli.main import main
from answerme_jax.model.config import ModelConfig
from answerme_jax.model.vit_encoder import VitEncoderConfig
from answerme_jax.scripts import finetuning
from answerme_jax.scripts.gin_config import parse_gin


@pytest.mark.parametrize(
    "changes",
    [
        dict(image_size=384),
        dict(fusion="product"),
        dict(image_size=56, vit=VitEncoderConfig(14, 24, 3, 40, 2, 1e-5), pretrained_vit="name"),
    ],
)
def test_train_with_init_keeps_architecture(changes, coffee, tmp_path, monkeypatch):
    parse_gin(["models/answerme_base.gin"])
    expected = replace(gin.get_configurable(ModelConfig)(), **changes)
    monkeypatch.setattr(train_command, "read_model_config", lambda _: expected)
    monkeypatch.setattr(finetuning, "train_from_gin", lambda: tmp_path)
    assert main(["train", str(coffee), "--init", "run", "--out", str(tmp_path)]) == 0
    assert gin.get_configurable(ModelConfig)() == expected
