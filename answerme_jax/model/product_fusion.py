"""A student's fusion module: an elementwise product of image and text features.

This is low-rank bilinear pooling (Kim et al., 2017), and is not in the Answer-Me paper. A new
transformer must first learn which features of an image each question refers to, and a few thousand
labels leave it on that loss plateau. A product has this interaction from the first step.
"""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from answerme_jax.core.array_types import FeatureMap, HiddenStates, Mask
from answerme_jax.core.nn.layers import Dense, RMSNorm
from answerme_jax.core.nn.linear_ops import get_precision

MOMENT_COUNT = 3
MOMENT_DROPOUT_RATE = 0.5


def compute_spatial_moments(feature_map: FeatureMap) -> Float[Array, "B 1 moments_and_channels"]:
    """Returns each channel's mean, and its first moments in x and y, which locate an object."""
    batch_size, height, width, _ = feature_map.shape
    # The cell centers from -1 to 1, so that the moments are comparable across image sizes.
    y, x = (2 * np.indices((height, width)) + 1) / np.reshape([height, width], (2, 1, 1)) - 1
    weights = np.stack([np.ones_like(x), x, y]) / (height * width)
    weights = weights.astype(feature_map.dtype)
    precision = get_precision(feature_map)
    moments = jnp.einsum("mhw,bhwc->bmc", weights, feature_map, precision=precision)
    return moments.reshape(batch_size, 1, -1)


class ProductFusion(nn.Module):
    """Adds to each text token a bilinear function of that token and an image."""

    epsilon: float

    @nn.compact
    def __call__(
        self,
        images: Float[Array, "B N E"],
        image_mask: Bool[Array, "B N"],
        text: HiddenStates,
        text_mask: Mask,
    ) -> tuple[HiddenStates, Mask]:
        """Returns the decoder's memory, with one copy of the text per image, and its mask."""
        batch_size, _, emb_dim = text.shape
        make_norm = partial(RMSNorm, self.epsilon)
        images = make_norm(name="image_norm")(images)
        text = make_norm(name="text_norm")(text)
        gates = Dense(emb_dim, emb_dim, ("embed", "mlp"), name="gate")(text)
        products = gates[:, None] * images[:, :, None]
        x = text[:, None] + Dense(emb_dim, emb_dim, ("mlp", "embed"), name="output")(products)
        memory = make_norm(name="norm")(x.reshape(batch_size, -1, emb_dim))
        return memory, (image_mask[:, :, None] & text_mask[:, None]).reshape(batch_size, -1)
