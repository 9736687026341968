from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from answerme_jax import InputError
from answerme_jax.core.pretrained.hub import ModelFiles
from answerme_jax.core.t5.loading import import_t5
from answerme_jax.model.config import FUSION_TYPES
from answerme_jax.model.fusion import GridPositionBias
from answerme_jax.model.initialization import (
    adapt_variables,
    extend_embeddings,
    initialize_variables,
)
from answerme_jax.model.network import AnswerMeNetwork
from answerme_jax.model.vit_encoder import VitEncoderConfig
from tests.support.runs import CONFIG


@pytest.mark.slow
def test_initialize_variables_with_pretrained_t5_keeps_its_weights(tiny_options):
    source = tiny_options["reader"]
    t5, _ = import_t5(ModelFiles.from_name(source))
    network = AnswerMeNetwork(replace(CONFIG, t5=t5.config, pretrained_t5=source))
    params = initialize_variables(network, jax.random.key(0))["params"]
    expected = load_file(f"{source}/model.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(params["t5"]["output"]["weight"], expected)


def test_initialize_variables_with_mismatched_t5_is_rejected(tiny_options):
    network = AnswerMeNetwork(replace(CONFIG, pretrained_t5=tiny_options["reader"]))
    with pytest.raises(InputError, match="has the architecture T5Config"):
        initialize_variables(network, jax.random.key(0))


def test_extend_embeddings_new_rows_match_existing_distribution():
    mean, covariance = [5, -5], [[4, 3], [3, 9]]
    weight = np.random.default_rng(0).multivariate_normal(mean, covariance, 2000).astype("f4")
    extended = extend_embeddings({"embedding": {"weight": weight}}, 4000)["embedding"]["weight"]
    np.testing.assert_array_equal(extended[:2000], weight)
    np.testing.assert_allclose(extended[2000:].mean(0), mean, atol=0.3)
    np.testing.assert_allclose(np.cov(extended[2000:].T), covariance, rtol=0.2)


def make_random_variables(config):
    rng = np.random.default_rng(0)
    shapes = nn.unbox(AnswerMeNetwork(config).get_variable_shapes())
    return jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), shapes)


@pytest.mark.parametrize("fusion", FUSION_TYPES)
@pytest.mark.parametrize("vit", [None, VitEncoderConfig(4, 8, 2, 8, 1)])
def test_adapt_variables_to_other_image_size_changes_only_position_tables(vit, fusion):
    source = replace(CONFIG, vit=vit, fusion=fusion)
    target = replace(source, image_size=12)
    variables = make_random_variables(source)
    jax.tree.map(
        np.testing.assert_array_equal, adapt_variables(variables, source, source), variables
    )

    def check_leaf(actual, original, expected):
        assert actual.shape == expected.shape
        assert actual is original or original.shape != expected.shape

    adapted = adapt_variables(variables, source, target)
    jax.tree.map(check_leaf, adapted, variables, make_random_variables(target))


def test_adapt_variables_to_larger_size_keeps_bias_direction_and_center():
    source, target = replace(CONFIG, image_size=12), replace(CONFIG, image_size=36)
    variables = make_random_variables(source)
    # Head 0 increases with the row offset, and head 1 with the column offset.
    offsets = np.mgrid[-2:3, -2:3].reshape(2, -1).T.astype(np.float32)
    variables["params"]["fusion"]["picture_bias"]["table"]["weight"] = offsets
    params = adapt_variables(variables, source, target)["params"]["fusion"]["picture_bias"]
    bias = GridPositionBias(2, 9).apply({"params": params})
    # From the central patch, offsets scale by the ratio of the tables' sides.
    expected = np.mgrid[-4:5, -4:5] * 5 / 17
    np.testing.assert_allclose(bias[0, :, 40].reshape(2, 9, 9), expected, atol=0.05)
    np.testing.assert_allclose(np.diagonal(bias[0], axis1=1, axis2=2), 0, atol=1e-6)
