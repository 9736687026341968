"""The Answer-Me network, with one method per box of the paper's figure 2.

| box           | method         | implementation                         |
| ------------- | -------------- | -------------------------------------- |
| image encoder | `encode_image` | `model/resnet.py`, or `core/nn/vit.py` |
| text encoder  | `encode_text`  | `core/t5/network.py`                   |
| fusion        | `fuse`         | `model/fusion.py`                      |
| decoder       | `decode`       | `core/t5/network.py`                   |
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from answerme_jax.core.array_types import HiddenStates, Key, Logits, Mask, Params, Pixels, Tokens
from answerme_jax.core.nn.decoding import compute_token_log_likelihoods
from answerme_jax.core.nn.layers import Dense, Embedding, LayerNorm, apply_dropout
from answerme_jax.core.sharding import constrain_sharding, get_active_mesh
from answerme_jax.core.t5.network import PAD_ID, T5, shift_right
from answerme_jax.model.config import ModelConfig
from answerme_jax.model.fusion import Fusion
from answerme_jax.model.image_encoder import create_image_encoder
from answerme_jax.model.product_fusion import MOMENT_DROPOUT_RATE, compute_spatial_moments
from answerme_jax.model.resnet import BatchStatsMask

MAX_IMAGES = 2
_EMBEDDING_STDDEV = 0.3

type ImageFeatures = Float[Array, "B P C"]  # P and C are `ModelConfig.image_feature_shape`.


@jax.tree_util.register_static
class StaticInt(int):
    """An integer in a pytree that `jax.jit` treats as a compile-time constant."""


class Batch(NamedTuple):
    """A padded batch of examples. N is 2 if any example has two images, and otherwise 1."""

    images: Int[Array, "B N height width 3"] | Float[Array, "B N P C"]  # Or cached features.
    image_mask: Bool[Array, "B N"]
    inputs: Tokens
    targets: Tokens
    task_indices: Int[Array, "B"] | None = None  # Into the tasks of the mixture.
    # An upper bound on the two-image rows of any data shard. None encodes padding images too.
    max_second_images: StaticInt | None = None


class AnswerMeNetwork(nn.Module):
    """Computes the log-likelihood of a target text, given images and an input text."""

    config: ModelConfig

    def setup(self) -> None:
        # Attribute names and `name=` strings are parameter paths, which checkpoints store.
        config = self.config
        emb_dim, axes = config.t5.width, ("length", "embed")
        self.image_encoder = create_image_encoder(config)
        vector_count, feature_dim = config.image_feature_shape
        self.projection = Dense(feature_dim, emb_dim, ("channels", "embed"))
        self.image_norm = LayerNorm(config.t5.epsilon, name="picture_norm")
        # Relative position biases encode neither absolute positions nor the order of two images.
        self.position_embedding = Embedding(
            vector_count, emb_dim, axes, _EMBEDDING_STDDEV, name="places"
        )
        self.image_index_embedding = Embedding(
            MAX_IMAGES, emb_dim, axes, _EMBEDDING_STDDEV, name="order"
        )
        self.t5 = T5(config.t5)
        self.fusion = Fusion(config)

    def extract_features(
        self, pixels: Pixels, batch_stats_mask: BatchStatsMask = None
    ) -> ImageFeatures:
        """Returns the flattened feature map, or its moments. Only the image encoder affects it."""
        feature_map = self.image_encoder(pixels, batch_stats_mask)
        if self.config.has_product_fusion:
            return compute_spatial_moments(feature_map)
        return feature_map.reshape(len(pixels), -1, feature_map.shape[-1])

    def encode_image(
        self, images: Pixels | ImageFeatures, batch_stats_mask: BatchStatsMask = None
    ) -> HiddenStates:
        """Image encoder: returns the features of `images`, projected to the T5's width."""
        features = images if images.ndim == 3 else self.extract_features(images, batch_stats_mask)
        if self.config.has_product_fusion:
            features = apply_dropout(self, features, MOMENT_DROPOUT_RATE)
        return self.image_norm(self.projection(features))

    def encode_text(self, inputs: Tokens) -> tuple[HiddenStates, Mask]:
        """Text encoder: returns the T5 encoder's output and the mask of non-padding tokens."""
        text_mask = inputs != PAD_ID
        return self.t5.encode(inputs, text_mask), text_mask

    def fuse(
        self,
        image_features: Float[Array, "B N P E"],
        image_mask: Bool[Array, "B N"],
        inputs: Tokens,
    ) -> tuple[HiddenStates, Mask]:
        """Fusion: encodes `inputs`, and returns the decoder's memory and its mask.

        It takes the output of `encode_image` instead of pixels, so that inference can cache it.
        """
        text_features, text_mask = self.encode_text(inputs)
        batch_size, image_count, patch_count, emb_dim = image_features.shape
        image_features += (
            self.position_embedding.weight + self.image_index_embedding.weight[:image_count, None]
        )
        patches = image_features.reshape(batch_size, -1, emb_dim).astype(text_features.dtype)
        patch_mask = jnp.repeat(image_mask, patch_count, axis=1)
        return self.fusion(patches, patch_mask, text_features, text_mask)

    def decode(self, targets: Tokens, memory: HiddenStates, memory_mask: Mask) -> Logits:
        """Decoder: returns the logits of each target token, with teacher forcing."""
        logits, _ = self.t5.decode(shift_right(targets), memory, memory_mask)
        return logits

    def encode(self, batch: Batch, use_batch_stats: bool = False) -> tuple[HiddenStates, Mask]:
        """Runs both encoders and the fusion, and returns the decoder's memory and its mask."""
        pixels, mask = batch.images.reshape(-1, *batch.images.shape[2:]), batch.image_mask.ravel()
        packing = _plan_image_packing(batch)
        if packing:
            pixels, mask = (_gather_within_shards(x, packing.sources) for x in (pixels, mask))
        features = self.encode_image(pixels, mask if use_batch_stats else None)
        if packing:
            features = _gather_within_shards(features, packing.destinations)
        features = features.reshape(*batch.image_mask.shape, *features.shape[1:])
        return self.fuse(features, batch.image_mask, batch.inputs)

    def __call__(self, batch: Batch, use_batch_stats: bool = False) -> Float[Array, "B"]:
        """Returns the log-likelihood of each example's targets.

        Args:
            use_batch_stats: Whether batch normalization uses the statistics of `batch`, as in
                training, instead of the running statistics.
        """
        memory, memory_mask = self.encode(batch, use_batch_stats)
        logits = self.decode(batch.targets, memory, memory_mask)
        token_log_likelihoods = compute_token_log_likelihoods(logits, batch.targets)
        return token_log_likelihoods.sum(1, where=batch.targets != PAD_ID)

    @nn.nowrap
    def initialize_variables(self, key: Key) -> Params:
        """Returns random `params`, boxed with their logical axis names, and `batch_stats`."""
        image_size = self.config.image_size
        images = jnp.zeros((1, 1, image_size, image_size, 3), jnp.uint8)
        tokens = jnp.ones((1, 1), jnp.int32)
        return dict(self.init(key, Batch(images, jnp.ones((1, 1), bool), tokens, tokens)))

    @nn.nowrap
    def get_variable_shapes(self) -> Params:
        """Returns the output of `initialize_variables` as shapes, without allocating it."""
        return jax.eval_shape(self.initialize_variables, jax.random.key(0))


class _ImagePacking(NamedTuple):
    """Indices within each data shard that remove padding images, and that restore their rows.

    A padding image gets the features of another image, which the fusion masks.
    """

    sources: Int[Array, "shards packed_images"]
    destinations: Int[Array, "shards images"]


def _plan_image_packing(batch: Batch) -> _ImagePacking | None:
    """Returns None unless `batch.max_second_images` guarantees that some images are padding."""
    if batch.max_second_images is None:
        return None
    mesh = get_active_mesh()
    shard_count = mesh.shape["data"] if mesh else 1
    mask = batch.image_mask.reshape(shard_count, -1)
    packed_count = len(batch.images) // shard_count + batch.max_second_images
    if packed_count >= mask.shape[1]:
        return None
    sources = jnp.argsort(~mask, axis=1, stable=True)[:, :packed_count]
    return _ImagePacking(sources, destinations=jnp.maximum(mask.cumsum(1) - 1, 0))


def _gather_within_shards(x: Array, indices: Int[Array, "shards rows"]) -> Array:
    """Selects rows of `x` by their index in each data shard, so that none changes its device."""
    shards = x.reshape(len(indices), -1, *x.shape[1:])
    rows = jax.vmap(lambda shard, shard_indices: shard[shard_indices])(shards, indices)
    return constrain_sharding(rows.reshape(-1, *x.shape[1:]), "batch", ...)
