"""Inference with a trained Answer-Me model, through the `Answerer` interface."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from answerme_jax.core.answerer import Answer, Query, rank_choices, validate_text
from answerme_jax.core.array_types import Mask, Params, Pixels, Tokens
from answerme_jax.core.errors import InputError
from answerme_jax.core.hashing import hash_json, hash_params
from answerme_jax.core.image_cache import CachedImage, ImageCache, get_encodings
from answerme_jax.core.images import ImageSources, capture_image, to_image_tuple
from answerme_jax.core.nn.padding import pad_sequences, round_up_to_bucket
from answerme_jax.core.platt_scaling import PlattScaling
from answerme_jax.core.pretrained.query_encoding import EncodableQuery
from answerme_jax.core.pretrained.tokenizer import JsonTokenizer
from answerme_jax.core.runtime.batching import map_batches
from answerme_jax.core.runtime.devices import best_dtype, is_cpu_backend
from answerme_jax.core.runtime.scheduler import (
    Job,
    call_on_host_thread,
    call_stage,
    run_job,
    run_jobs,
)
from answerme_jax.core.runtime.trace_cache import jit_with_trace_cache
from answerme_jax.core.t5.generation import Memory, TextGenerator, get_t5_batch_sizes
from answerme_jax.core.t5.network import T5
from answerme_jax.model.checkpoint import (
    CheckpointMetadata,
    find_checkpoint,
    read_calibration,
    read_taught_questions,
    read_variables,
)
from answerme_jax.model.network import MAX_IMAGES, AnswerMeNetwork
from answerme_jax.model.taught_questions import TaughtQuestions

# Increment it when a code change alters the answers of an unchanged checkpoint.
PROCEDURE_VERSION = 1

_IMAGE_CACHE_SIZE = 64

type _ImagesAndTokens = tuple[list[CachedImage[Array]], list[int]]


class AnswerMe:
    """A trained Answer-Me model.

    Attributes:
        metadata: The checkpoint's config, vocabulary, run digest and step.
        variables: The `params` and `batch_stats` of `network`.
        questions: The only questions that a student answers. It is empty for any other model.
        calibration: Scales a student's confidence. Without one, it is the answer's probability.
        max_image_count: The maximum number of images per question.
    """

    def __init__(
        self,
        metadata: CheckpointMetadata,
        variables: Params,
        questions: Iterable[str] = (),
        calibration: PlattScaling | None = None,
    ) -> None:
        config = metadata.config
        self.metadata = metadata
        self.variables = variables
        self.calibration = calibration
        self._taught_questions = TaughtQuestions(questions)
        self.questions = self._taught_questions.questions
        self.max_image_count = 1 if self.questions else MAX_IMAGES
        self.network = AnswerMeNetwork(config)
        tokenizer = JsonTokenizer(metadata.vocabulary)
        max_length = config.max_answer_tokens + 1  # Includes the start token.
        t5_params = variables["params"]["t5"]
        self._generator = TextGenerator(T5(config.t5), t5_params, tokenizer, max_length)
        self._image_cache = ImageCache[Array](config.image_size, _IMAGE_CACHE_SIZE)

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str],
        dtype: str | None = None,
        device: jax.Device | None = None,
    ) -> AnswerMe:
        """Loads a model from a checkpoint.

        Args:
            name: A checkpoint directory, a run directory to use its latest checkpoint, or the
                directory or hub name of an exported model.
            dtype: The computation dtype. None selects the backend's default.
            device: The device for the weights. None selects the first local device.
        """
        checkpoint = find_checkpoint(name)
        metadata = CheckpointMetadata.read(checkpoint)
        config = metadata.config.replace_t5(dtype=dtype or best_dtype())
        variables = read_variables(checkpoint, config, device or jax.local_devices()[0])
        questions, calibration = read_taught_questions(checkpoint), read_calibration(checkpoint)
        return cls(replace(metadata, config=config), variables, questions, calibration)

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        return get_settings(self.metadata, self.variables, self.questions, self.calibration)

    def ask(
        self, image: ImageSources, question: str, choices: Sequence[str] | None = None
    ) -> Answer:
        """Answers a question on one or two images, as free text or with the most likely choice."""
        return run_job(self._answer_query(image, question, choices))

    def ask_many(
        self, queries: Iterable[Query | tuple[ImageSources, str]], batch_size: int | None = None
    ) -> Iterator[Answer]:
        """Yields the answers to `queries` in order, working on `batch_size` of them at a time.

        Raises:
            InputError: For an invalid query, after the answers to all earlier queries.
        """
        jobs = (self._answer_query(*query) for query in queries)
        return run_jobs(jobs, batch_size or get_default_batch_size(), get_t5_batch_sizes()[-1])

    def _answer_query(
        self, image: ImageSources, question: str, choices: Sequence[str] | None = None
    ) -> Job[Answer]:
        generator, taught_questions = self._generator, self._taught_questions
        model_input = taught_questions.require_question(question) if self.questions else question
        text = EncodableQuery.from_text(generator.tokenizer, model_input, choices)
        text = replace(text, original_question=validate_text(question))
        sources = to_image_tuple(image)
        if self.questions and len(sources) != 1:
            raise InputError(f"this student was taught on 1 image per question; got {len(sources)}")
        if not 1 <= len(sources) <= MAX_IMAGES:
            raise InputError(f"Answer-Me takes 1 or {MAX_IMAGES} images; got {len(sources)}")

        load_image = self._image_cache.load_image
        sources = tuple(map(capture_image, sources))
        images = yield from call_on_host_thread(lambda: list(map(load_image, sources)))
        tokens = generator.tokenize(text.question)
        memory = yield from call_stage(self._encode_queries, (len(images),), (images, tokens))
        if text.choices:
            scores = yield from generator.score_texts(memory, text.choices)
            answer = rank_choices(text.question, text.choices, scores)
        else:
            [decoded] = yield from generator.decode_beams(memory)
            answer = decoded.to_answer(text.question)
        if self.calibration:
            confidence = self.calibration.scale_confidence(answer.confidence)
            chance_level = 1 / len(text.choices) if text.choices else 0
            answer = replace(answer, confidence=max(confidence, chance_level))
        return text.restore_text(answer)

    def _encode_queries(self, _image_count: int, items: list[_ImagesAndTokens]) -> list[Memory]:
        """The stage of both encoders and the fusion. Image features stay on the device."""
        get_encodings([image for images, _ in items for image in images], self._encode_images)
        length = round_up_to_bucket(max(len(tokens) for _, tokens in items), 16)

        def fuse_batch(batch: list[_ImagesAndTokens]) -> list[Memory]:
            features = [[image.encoding for image in images] for images, _ in batch]
            inputs = pad_sequences([tokens for _, tokens in batch], length)
            states, masks = _fuse_features(self.network, self.variables, features, inputs)
            return [
                Memory([row], mask) for row, mask in zip(states, np.asarray(masks), strict=True)
            ]

        return map_batches(fuse_batch, items, get_t5_batch_sizes())

    def _encode_images(self, images: list[CachedImage[Array]]) -> list[Array]:
        def encode_batch(batch: list[CachedImage[Array]]) -> list[Array]:
            pixels = np.stack([image.pixels for image in batch])
            return _encode_images(self.network, self.variables, pixels)

        return map_batches(encode_batch, images, get_t5_batch_sizes())


def get_default_batch_size() -> int:
    return 16 if is_cpu_backend() else 512


def get_settings(
    metadata: CheckpointMetadata,
    variables: Params,
    questions: Sequence[str] = (),
    calibration: PlattScaling | None = None,
) -> dict[str, Any]:
    """Returns `Answerer.settings`. It reads every weight, so callers should cache the result."""
    contents: list[Any] = [metadata.config.to_json(), metadata.vocabulary, hash_params(variables)]
    contents += [*questions, *(calibration or ())]
    return {
        "run": metadata.run,
        "step": metadata.step,
        "dtype": metadata.config.t5.dtype,
        "procedure_version": PROCEDURE_VERSION,
        "fingerprints": {"model": hash_json(contents)},
    }


@jit_with_trace_cache(static_count=1)
def _encode_images(network: AnswerMeNetwork, variables: Params, pixels: Pixels) -> list[Array]:
    features: Any = network.apply(variables, pixels, method="encode_image")
    return list(features)


@jit_with_trace_cache(static_count=1)
def _fuse_features(
    network: AnswerMeNetwork, variables: Params, image_features: list[list[Array]], inputs: Tokens
) -> tuple[list[Array], Mask]:
    """Returns each query's memory, and their masks."""
    features = jnp.array(image_features)
    image_mask = jnp.ones(features.shape[:2], bool)
    outputs: Any = network.apply(variables, features, image_mask, inputs, method="fuse")
    memory, mask = outputs
    return list(memory), mask
