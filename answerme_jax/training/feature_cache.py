"""Runs a frozen image encoder once per image, instead of once per example and epoch."""

import threading
from functools import partial

import jax
import numpy as np

from answerme_jax.core.array_types import Params
from answerme_jax.core.errors import InputError
from answerme_jax.core.hashing import hash_bytes
from answerme_jax.core.images import ImageSource
from answerme_jax.model.network import AnswerMeNetwork
from answerme_jax.training.data import TrainData
from answerme_jax.training.example_encoding import decode_training_image
from answerme_jax.training.trainer import Trainer


def validate_feature_caching(trainer: Trainer, data: TrainData) -> None:
    """Raises `InputError` unless each image has the same features in every step."""
    encoder_name = trainer.network.config.image_encoder_name
    for is_met, requirement in [
        (trainer.optimizer.is_frozen(encoder_name), f"{encoder_name!r} in OptimizerConfig.frozen"),
        (not (data.max_shift or data.augmentation), "max_shift = 0 and no augmentation"),
        (not data.worker_count, "worker_count = 0 or None"),
        (jax.process_count() == 1, "a single process"),
    ]:
        if not is_met:
            raise InputError(f"TrainData.cache_image_features requires {requirement}")


class FeatureCache:
    """Holds `AnswerMeNetwork.extract_features` of every image so far, in host memory."""

    def __init__(self, network: AnswerMeNetwork, variables: Params) -> None:
        name = network.config.image_encoder_name
        encoder_variables = {
            collection: {name: modules[name]}
            for collection, modules in variables.items()
            if name in modules
        }
        # They are copied, because the train step donates its variables.
        self._variables = jax.device_put(jax.tree.map(np.array, encoder_variables))
        self._extract_features = jax.jit(partial(network.apply, method="extract_features"))
        self._image_size = network.config.image_size
        self._features_by_digest: dict[str, np.ndarray] = {}
        self._locks: dict[str, threading.Lock] = {}  # Concurrent batches may share a new image.

    def get_features(self, source: ImageSource) -> np.ndarray:
        """An image is its own batch, so its features do not depend on the step that needs it."""
        decode_image = partial(decode_training_image, source, self._image_size)
        digest = hash_bytes(source if isinstance(source, bytes) else decode_image().tobytes())
        with self._locks.setdefault(digest, threading.Lock()):
            if digest not in self._features_by_digest:
                features = self._extract_features(self._variables, decode_image()[None])
                self._features_by_digest[digest] = np.asarray(features)[0]
        return self._features_by_digest[digest]
