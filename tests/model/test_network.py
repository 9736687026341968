from dataclasses import replace

import gin
import jax
import numpy as np
import pytest

from answerme_jax.model.config import FUSION_TYPES, ModelConfig
from answerme_jax.model.initialization import initialize_variables
from answerme_jax.model.network import AnswerMeNetwork
from answerme_jax.scripts.gin_config import parse_gin
from tests.support.runs import CONFIG, make_random_batch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("gin_names", "expected_millions"),
    [
        (["answerme_base"], 332),
        (["answerme_base", "encoder_decoder_fusion"], 346),
        (["answerme_3x"], 1000),
    ],
)
def test_network_with_paper_config_has_paper_parameter_count(gin_names, expected_millions):
    parse_gin([f"models/{name}.gin" for name in gin_names])
    shapes = AnswerMeNetwork(gin.get_configurable(ModelConfig)()).get_variable_shapes()
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))
    assert parameter_count / 1e6 == pytest.approx(expected_millions, rel=0.01)


@pytest.mark.parametrize("fusion", FUSION_TYPES)
def test_log_likelihoods_ignore_padding_and_depend_on_image_order(fusion):
    network = AnswerMeNetwork(replace(CONFIG, fusion=fusion))
    variables = initialize_variables(network, jax.random.key(0))
    apply_network = jax.jit(network.apply)
    batch = make_random_batch()
    has_two_images = batch.image_mask[:, 1]
    expected = apply_network(variables, batch)

    repadded_batch = batch._replace(
        images=batch.images[:, :1],
        image_mask=batch.image_mask[:, :1],
        inputs=np.pad(batch.inputs, [(0, 0), (0, 5)]),
        targets=np.pad(batch.targets, [(0, 0), (0, 3)]),
    )
    actual = apply_network(variables, repadded_batch)
    np.testing.assert_allclose(actual[~has_two_images], expected[~has_two_images], atol=1e-4)

    actual = apply_network(variables, batch._replace(images=batch.images[:, ::-1]))
    assert (actual[has_two_images] != expected[has_two_images]).all()
