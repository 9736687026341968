"""Selects the ViT with gin, trains it, and fine-tunes the result at another image size."""

import json
from dataclasses import replace

import gin
import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import answerme_jax
from answerme_jax import InputError
from answerme_jax.model.config import ModelConfig
from answerme_jax.model.image_encoder import create_image_encoder, load_pretrained_image_encoder
from answerme_jax.model.vit_encoder import VitEncoderConfig
from answerme_jax.scripts.gin_config import parse_gin
from answerme_jax.training.data import TrainData
from answerme_jax.training.loop import train
from answerme_jax.training.optimizer import OptimizerConfig
from tests.support.runs import CONFIG

VIT = VitEncoderConfig(8, 24, 3, 40, 2, 1e-5)  # That of `write_blip`.
QUESTION = "Where?"
CORNERS = ("a", "b", "c", "d")


@pytest.fixture(scope="module")
def vit_config(tiny_options):
    config = replace(CONFIG.replace_t5(dropout_rate=0.0), fusion_layers=1)
    return replace(config, image_size=16, vit=VIT, pretrained_vit=tiny_options["captioner"])


def write_corner_dataset(directory):
    """Writes images with one bright quadrant. At 2x2 patches, only positions tell them apart."""
    rows = []
    for index in range(32):
        pixels = np.random.default_rng(index).integers(0, 40, (2, 16, 2, 16, 3), np.uint8)
        pixels[index % 4 // 2, :, index % 2] += 200
        Image.fromarray(pixels.reshape(32, 32, 3)).save(path := directory / f"{index}.png")
        rows.append({"image": str(path), "question": QUESTION, "answer": CORNERS[index % 4]})
    (directory / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def parse_model_files(*names):
    parse_gin([f"models/{name}.gin" for name in names])
    return gin.get_configurable(ModelConfig)()


def test_vit_gin_file_selects_encoder_until_later_model_file():
    expected = parse_model_files("answerme_small")
    blip = parse_model_files("answerme_small", "blip_vit_encoder")
    assert blip.image_feature_shape == (14 * 14, 1024)
    assert parse_model_files("answerme_small", "blip_vit_encoder", "vit_encoder") == replace(
        expected, vit=VitEncoderConfig(), pretrained_vit="google/vit-base-patch16-224"
    )
    assert parse_model_files("answerme_base", "vit_encoder", "answerme_small") == expected


def test_load_pretrained_image_encoder_with_mismatched_vit_names_fields(vit_config):
    config = replace(vit_config, vit=replace(VIT, num_heads=2, num_layers=1))
    with pytest.raises(InputError, match="it has num_heads = 3, not 2; num_layers = 2, not 1"):
        load_pretrained_image_encoder(config)


def test_vit_encoder_with_remat_and_bfloat16_follows_t5_config(vit_config):
    variables = load_pretrained_image_encoder(vit_config)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    expected = jax.jit(create_image_encoder(vit_config).apply)(variables, pixels)
    encoder = create_image_encoder(vit_config.replace_t5(dtype="bfloat16", remat=True))
    features = jax.jit(encoder.apply)(variables, pixels)
    assert features.dtype == "bfloat16"
    np.testing.assert_allclose(features.astype("float32"), expected, atol=0.1)
    assert str(jax.make_jaxpr(encoder.apply)(variables, pixels)).count("prevent_cse") == 2


@pytest.mark.slow
def test_train_frozen_vit_then_finetune_at_larger_size_keeps_accuracy(vit_config, tmp_path):
    rows = write_corner_dataset(tmp_path)
    data = TrainData(str(tmp_path / "train.jsonl"), batch_size=8)

    def compute_accuracy(model):
        answers = model.ask_many((row["image"], QUESTION) for row in rows)
        return np.mean([a.answer == row["answer"] for a, row in zip(answers, rows, strict=True)])

    optimizer = OptimizerConfig("adamw", 1e-2, warmup_steps=20, frozen=("vit",))
    options = dict(data=data, model_dir=tmp_path / "run", optimizer=optimizer)
    train(model=vit_config, total_steps=10, **options)
    checkpoint = train(model=vit_config, total_steps=200, **options)
    model = answerme_jax.load(checkpoint)
    assert compute_accuracy(model) == 1
    tensors = load_file(f"{vit_config.pretrained_vit}/model.safetensors")
    expected = tensors["vision_model.encoder.layers.1.mlp.fc1.weight"]
    np.testing.assert_array_equal(
        model.variables["params"]["vit"]["layers_1"]["mlp"]["up"]["weight"], expected
    )

    checkpoint = train(
        model=replace(vit_config, image_size=32, pretrained_vit="unused"),
        data=data,
        model_dir=tmp_path / "resized",
        optimizer=OptimizerConfig("adamw", 1e-3, warmup_steps=1),
        initial_checkpoint=str(checkpoint),
        total_steps=208,
    )
    resized = answerme_jax.load(checkpoint)
    vit_params = resized.variables["params"]["vit"]
    assert vit_params["positions"].shape == (17, 24)
    assert not np.array_equal(vit_params["layers_1"]["mlp"]["up"]["weight"], expected)
    assert compute_accuracy(resized) == 1
