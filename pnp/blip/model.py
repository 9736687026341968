"""A loaded BLIP model, with a cache of image encodings."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from answerme_jax.core.array_types import Params
from answerme_jax.core.image_cache import ImageCache, get_encodings
from answerme_jax.core.images import ImageSource
from answerme_jax.core.pretrained.hub import ModelFiles
from answerme_jax.core.pretrained.tokenizer import Tokenizer, find_vocabulary_files, load_tokenizer
from answerme_jax.core.runtime.batching import get_batch_sizes, map_batches
from answerme_jax.core.runtime.compilation_cache import get_local_cache_directory
from pnp.blip import pth_checkpoint
from pnp.blip.hf_checkpoint import import_blip
from pnp.blip.image_encoding import BlipImage, ImageEncoding, compute_encodings, compute_features
from pnp.blip.network import BlipNetwork
from pnp.disk_cache import DiskCache
from pnp.fingerprints import hash_model

_IMAGE_CACHE_SIZE = 8  # With BLIP large, an exact encoding takes 43 MB in float32.


class Blip:
    """A BLIP network with its parameters and tokenizer.

    Args:
        disk_cache: Stores the model's results, in a subdirectory for its fingerprint.
        commit: The hub commit of `params`. None fingerprints the model by its contents.
    """

    def __init__(
        self,
        network: BlipNetwork,
        params: Params,
        tokenizer: Tokenizer,
        disk_cache: DiskCache = DiskCache(),
        commit: str | None = None,
    ) -> None:
        self.network = network
        self.params = params
        self.tokenizer = tokenizer
        self._commit = commit
        self.disk_cache = disk_cache.for_model(lambda: self.fingerprint)
        image_size = network.vision_config.image_size
        self._image_cache = ImageCache[ImageEncoding](image_size, _IMAGE_CACHE_SIZE)

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str],
        dtype: str = "float32",
        disk_cache: DiskCache = DiskCache(),
        matcher: bool = False,
        exact: bool = True,
    ) -> Blip:
        """Loads a captioning or an image-text matching model.

        Args:
            name: A hub name, a Hugging Face model directory or an original `.pth` file.
            matcher: Whether to load the matching network from a `.pth` file that has both.
            exact: False merges image tokens and multiplies in int8, which is faster on a CPU.
        """
        files = ModelFiles.from_name(name)
        network, params = import_blip(files, dtype, matcher, exact)
        commit = files.get_commit()
        if pth_checkpoint.is_checkpoint(files.name):
            files = find_vocabulary_files(Path(files.name).parent, pth_checkpoint.VOCABULARY)
        return cls(network, params, load_tokenizer(files), disk_cache, commit)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the configuration, weights and vocabulary."""
        configs = self.network.vision_config, self.network.text_config
        return hash_model(configs, self.params, self.tokenizer, self._commit)

    @property
    def grid_size(self) -> int:
        """The number of patches along each side of an image."""
        return self.network.vision_config.grid_size

    def load_image(self, image: ImageSource) -> BlipImage:
        """Decodes `image` at the network's input resolution. It is encoded on first use."""
        return self._image_cache.load_image(image)

    def encode_images(self, images: Sequence[BlipImage]) -> list[ImageEncoding]:
        """Returns each image's encoding, computing the missing ones in batches."""
        return get_encodings(images, partial(self._compute_encodings, self.disk_cache))

    def encode_constant_image(self, image: BlipImage) -> ImageEncoding:
        """Encodes an image that every process needs, through the compilation cache's directory."""
        directory = get_local_cache_directory()
        # Without a commit, the fingerprint would cost more than the encoding.
        if image.encoding is None and self._commit and directory:
            disk_cache = DiskCache(directory / "images").for_model(lambda: self.fingerprint)
            get_encodings([image], partial(self._compute_encodings, disk_cache))
        return self.encode_images([image])[0]

    def _compute_encodings(
        self, disk_cache: DiskCache, images: list[BlipImage]
    ) -> list[ImageEncoding]:
        def compute_batch(batch: list[tuple[BlipImage, None]]) -> Sequence[Any]:
            pixels = np.stack([image.pixels for image, _ in batch])
            return compute_features(self.network, self.params, pixels)

        compute = partial(map_batches, compute_batch, batch_sizes=get_batch_sizes())
        items = [(image, None) for image in images]
        features = disk_cache.get_or_compute("encodings", None, items, compute)
        encode_batch = partial(compute_encodings, self.network, self.params)
        return map_batches(encode_batch, list(map(tuple, features)), get_batch_sizes())
