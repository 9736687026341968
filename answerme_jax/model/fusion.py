"""Answer-Me's fusion module: a transformer over image and text features (section 3.2)."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from answerme_jax.core.array_types import AttentionLogits, HiddenStates, Mask
from answerme_jax.core.nn.attention import make_mask_bias
from answerme_jax.core.nn.layers import Embedding
from answerme_jax.core.t5.network import PositionBias, Stack
from answerme_jax.model.config import ModelConfig
from answerme_jax.model.product_fusion import ProductFusion


class Fusion(nn.Module):
    """Fuses image and text features, in the way that `config.fusion` selects."""

    config: ModelConfig

    @nn.compact
    def __call__(
        self, patches: HiddenStates, patch_mask: Mask, text: HiddenStates, text_mask: Mask
    ) -> tuple[HiddenStates, Mask]:
        """Returns the decoder's memory and its mask.

        Args:
            patches: The features of each example's images, concatenated along the sequence axis.
            text: The text encoder's output.
        """
        # The `name=` strings are parameter paths, which checkpoints store.
        config, t5_config = self.config, self.config.t5
        if config.has_product_fusion:
            fusion = ProductFusion(t5_config.epsilon, name="product")
            return fusion(patches, patch_mask, text, text_mask)

        image_count = patches.shape[1] // config.grid_size**2
        image_bias = GridPositionBias(t5_config.heads, config.grid_size, name="picture_bias")()
        image_biases = [image_bias] * image_count
        length = text.shape[1]
        position_bias = PositionBias(t5_config, bidirectional=True, name="text_bias")
        text_bias = position_bias(jnp.arange(length), length)

        if config.fusion == "encoder":
            features = jnp.concatenate([patches, text], axis=1)
            mask = jnp.concatenate([patch_mask, text_mask], axis=1)
            bias = _make_block_diagonal_bias([*image_biases, text_bias], mask)
            memory, _ = Stack(t5_config, config.fusion_layers, name="joint")(features, bias)
            return memory, mask

        # Half of the layers encode the images. In the other half, the text cross-attends to them.
        image_layer_count = config.fusion_layers // 2
        image_stack = Stack(t5_config, image_layer_count, name="pictures")
        text_stack = Stack(t5_config, config.fusion_layers - image_layer_count, name="text")
        image_memory, _ = image_stack(patches, _make_block_diagonal_bias(image_biases, patch_mask))
        bias = _make_block_diagonal_bias([text_bias], text_mask)
        memory, _ = text_stack(text, bias, image_memory, patch_mask)
        return memory, text_mask


class GridPositionBias(nn.Module):
    """A learned attention bias for each 2-D offset between two patches of one image."""

    num_heads: int
    grid_size: int

    @nn.compact
    def __call__(self) -> AttentionLogits:
        offsets_per_axis = 2 * self.grid_size - 1
        offset_count = offsets_per_axis**2
        rows, columns = np.divmod(np.arange(self.grid_size**2), self.grid_size)
        # With this row stride, the difference of two positions identifies their 2-D offset.
        positions = rows * offsets_per_axis + columns
        offset_indices = positions - positions[:, None] + offset_count // 2
        axes = ("relpos_buckets", "heads")
        table = Embedding(offset_count, self.num_heads, axes, 0.1, name="table")
        return table(jnp.asarray(offset_indices)).transpose(2, 0, 1)[None]


def _make_block_diagonal_bias(blocks: list[AttentionLogits], mask: Mask) -> AttentionLogits:
    """Returns a bias with `blocks` on the diagonal and zero elsewhere that also applies `mask`."""
    padded_blocks = []
    start = 0
    for block in blocks:
        end = start + block.shape[-1]
        padded_blocks.append(jnp.pad(block, [(0, 0)] * 3 + [(start, mask.shape[1] - end)]))
        start = end
    return jnp.concatenate(padded_blocks, axis=2) + make_mask_bias(mask)[:, None, None]
