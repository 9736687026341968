"""Creates a model's initial variables: pretrained if the config names a source, else random."""

from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from answerme_jax.core.array_types import Key, Params
from answerme_jax.core.errors import InputError
from answerme_jax.core.nn.position_grids import resize_position_grid
from answerme_jax.core.pretrained.hub import ModelFiles
from answerme_jax.core.runtime.devices import get_host_device
from answerme_jax.core.t5.loading import import_t5
from answerme_jax.core.t5.network import T5Config
from answerme_jax.model.config import ModelConfig
from answerme_jax.model.image_encoder import load_pretrained_image_encoder
from answerme_jax.model.network import AnswerMeNetwork
from answerme_jax.model.vit_encoder import resize_vit_positions

# The stored names of the modules that determine the scale of the fusion's image input.
_IMAGE_INPUT_MODULES = ("picture_norm", "places", "order")


def initialize_variables(network: AnswerMeNetwork, key: Key) -> Params:
    """Returns the unboxed `params` and `batch_stats` that a new run starts from.

    Raises:
        InputError: If a pretrained source does not match `network.config`.
    """
    pretrained = _load_pretrained_variables(network.config)

    @jax.jit  # The pretrained modules are not outputs, so XLA skips their initializers.
    def initialize_remaining_variables(key: Key) -> Params:
        variables = nn.unbox(network.initialize_variables(key))
        for collection, modules in pretrained.items():
            for name in modules:
                del variables[collection][name]
        return variables

    with jax.default_device(get_host_device()):  # A GPU would compile one kernel per weight.
        variables = initialize_remaining_variables(key)
        for collection, modules in pretrained.items():
            variables[collection] |= modules
        if network.config.pretrained_t5:
            variables["params"] = _scale_fusion_to_near_identity(variables["params"])
    return variables


def adapt_variables(variables: Params, source: ModelConfig, target: ModelConfig) -> Params:
    """Converts the variables of a `source` model into the initial ones of a `target` model.

    The two have the same `architecture`. If the arrays span processes, every process must call it.
    """
    params = variables["params"]
    params = params | {"t5": extend_embeddings(params["t5"], target.t5.vocab_size)}
    if source.grid_size != target.grid_size:
        params = _resize_position_tables(params, target)
    return variables | {"params": params}


def extend_embeddings(t5_params: Params, vocab_size: int) -> Params:
    """Returns a T5's parameters with `vocab_size` rows in its embedding and its output layer."""
    return t5_params | {
        name: {"weight": _append_rows(t5_params[name]["weight"], vocab_size)}
        for name in ("embedding", "output")
        if name in t5_params and len(t5_params[name]["weight"]) < vocab_size
    }


def _resize_position_tables(params: Params, config: ModelConfig) -> Params:
    """Interpolates the parameters whose shapes depend on the image size to those of `config`."""
    if config.vit:
        params = params | {"vit": resize_vit_positions(params["vit"], config.grid_size)}
    if config.has_product_fusion:
        return params
    flat_params = flatten_dict(params, sep="/")
    # The bias table is a grid of 2-D offsets. As in Swin, its center remains the offset (0, 0).
    for path, grid_size in [
        ("places/weight", config.grid_size),
        ("fusion/picture_bias/table/weight", 2 * config.grid_size - 1),
    ]:
        flat_params[path] = resize_position_grid(flat_params[path], grid_size)
    return unflatten_dict(flat_params, sep="/")


def _load_pretrained_variables(config: ModelConfig) -> dict[str, Params]:
    """Returns the variables of the pretrained modules, by collection and module name."""
    variables: dict[str, Params] = {"params": {}, "batch_stats": {}}
    for collection, values in load_pretrained_image_encoder(config).items():
        variables[collection][config.image_encoder_name] = values
    if config.pretrained_t5:
        variables["params"]["t5"] = _load_t5_params(config.pretrained_t5, config.t5)
    return variables


def _load_t5_params(name: str, config: T5Config) -> Params:
    source, params = import_t5(ModelFiles.from_name(name))
    vocab_size = max(source.config.vocab_size, config.vocab_size)
    if replace(source.config, vocab_size=vocab_size) != config.architecture:
        raise InputError(
            f"pretrained_t5 {name} has the architecture {source.config}; "
            f"expected {config.architecture}"
        )
    with jax.default_device(get_host_device()):  # All processes must compute identical rows.
        return extend_embeddings(params, vocab_size)


@partial(jax.jit, static_argnums=1)
def _append_rows(weight: Array, row_count: int) -> Array:
    """Extends `weight` to `row_count` rows, sampled from a Gaussian fitted to the existing rows.

    New tokens are then as improbable as an average token, and as distinct from each other. Rows
    near the mean would stay indistinguishable, since T5's entries are far larger than an update.
    """
    mean = weight.mean(0)
    coefficients = jax.random.normal(jax.random.key(0), (row_count - len(weight), len(weight)))
    return jnp.concatenate([weight, mean + coefficients @ (weight - mean) / len(weight) ** 0.5])


def _scale_fusion_to_near_identity(params: Params) -> Params:
    """Rescales new weights so that the pretrained decoder initially reads nearly its usual input.

    The fusion's residual branches start small, and its inputs and outputs have the scale of the
    text encoder's output. The product fusion's one branch is its only path from the image, so it
    keeps its scale.
    """
    encoder_scale = float(np.sqrt(np.mean(np.square(params["t5"]["encoder"]["norm"]["weight"]))))
    flat_params = flatten_dict(params)
    for path in flat_params:
        module_name = path[0]
        is_residual_output = module_name == "fusion" and path[-2] in ("out", "down")
        is_final_norm = module_name == "fusion" and path[2:] == ("norm", "weight")
        if is_residual_output:
            flat_params[path] *= 0.1 * encoder_scale
        elif is_final_norm or module_name in _IMAGE_INPUT_MODULES:
            flat_params[path] *= encoder_scale
    return unflatten_dict(flat_params)
