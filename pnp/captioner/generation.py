"""Generates diverse captions, each from its own sample of patches (Section 3.2)."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from answerme_jax.core.errors import InputError
from answerme_jax.core.hashing import hash_json
from answerme_jax.core.images import ImageSource
from answerme_jax.core.nn.decoding import Sampler
from answerme_jax.core.nn.padding import pad_sequences
from answerme_jax.core.progress import show_progress
from answerme_jax.core.runtime.scheduler import Job, call_stage, run_job
from pnp.blip.image_encoding import BlipImage
from pnp.blip.model import Blip
from pnp.blip.network import CaptionNetwork
from pnp.captioner.batch_decoding import (
    GROUP_SIZES,
    CaptionRequest,
    CaptionSpec,
    decode_captions,
    select_group_size,
)
from pnp.captioner.config import CaptionConfig, View
from pnp.matcher.heatmap import normalize_relevance
from pnp.question_parsing import build_caption_prefix

MAX_DUPLICATES_PER_CAPTION = 4
_MIN_PREFIX_LENGTH = 2  # This many tokens are prefilled in one step.
_MIN_TOKENS_AFTER_PREFIX = 6


class Caption(NamedTuple):
    text: str
    patches: list[int]  # Row-major indices of the patches that it was generated from.


class Captioner:
    """The image captioning module.

    Raises:
        InputError: If `blip` is not a captioning model, or `config` is invalid for it.
    """

    def __init__(self, blip: Blip, config: CaptionConfig | None = None) -> None:
        if not isinstance(blip.network, CaptionNetwork):
            raise InputError("captioner must be a BLIP captioning model; got a matching model")
        config = config or CaptionConfig()
        text_config = blip.network.text_config
        self.blip = blip
        self.config = config
        self._prompt = (text_config.caption_start_id, *blip.tokenizer.encode(config.prompt))
        _validate_config(config, len(self._prompt), text_config.max_length)
        # A batch is prefilled only up to the length of the shortest possible prompt or prefix.
        uses_prefixes = any(view.use_question_prefix for view in config.views)
        prefill = self._prompt[: 1 + _MIN_PREFIX_LENGTH] if uses_prefixes else self._prompt
        self._sampler = Sampler(
            config.method, prefill, text_config.end_id, config.max_length, config.min_length
        )
        # All captions share these objects: 100 captions would otherwise allocate 7,000 integers.
        self._patch_indices = np.arange(blip.grid_size**2).astype(object)
        # The question-independent captions of each image that `blip` still caches.
        self._shared_captions = WeakKeyDictionary[
            BlipImage, dict[tuple[CaptionSpec, int], Caption]
        ]()

    @property
    def fingerprint(self) -> str:
        """A digest of the model and the configuration."""
        options = type(self.config.method).__name__, astuple(self.config)
        return hash_json([self.blip.fingerprint, options])

    def captions(
        self,
        image: ImageSource,
        relevance: ImageSource | None = None,
        count: int = 100,
        seed: int = 0,
        question: str = "",
        mixed: bool = False,
    ) -> list[Caption]:
        """Generates exactly `count` captions.

        A caption that is a substring of an earlier one is a duplicate and is resampled. After
        `MAX_DUPLICATES_PER_CAPTION * count` duplicates, these fill the remainder.

        Args:
            relevance: A heatmap to sample patches from. None uses all patches for every caption.
            question: The source of the prefix for views with `use_question_prefix`.
            mixed: Whether `question_independent` views ignore `relevance`.
        """
        stream = self.start_stream(self.blip.load_image(image), relevance, seed, question, mixed)
        return run_job(stream.generate_exactly(count))

    def start_stream(
        self, image: BlipImage, relevance: ImageSource | None, seed: int, question: str, mixed: bool
    ) -> CaptionStream:
        """Returns the sequence of captions for one question. See `captions` for the arguments."""
        weights = uniform_weights = np.ones(self.blip.grid_size**2, np.float32)
        if relevance is not None:
            weights = normalize_relevance(relevance, self.blip.grid_size).ravel()
        is_uniform = np.ptp(weights) == 0
        question_prompt = self._build_question_prompt(question)

        def create_spec(view: View) -> CaptionSpec:
            is_guided = not (is_uniform or (mixed and view.question_independent))
            prompt = question_prompt if view.use_question_prefix else self._prompt
            return CaptionSpec(
                seed,
                patch_count=0 if relevance is None else view.patches or 0,
                weights=(weights if is_guided else uniform_weights).tobytes(),
                prompt=self._pad_prompt(prompt, view).tobytes(),
                is_shared=not (is_guided or view.use_question_prefix),
            )

        specs = {view: create_spec(view) for view in set(self.config.views)}
        return CaptionStream(self, image, [specs[view] for view in self.config.views])

    def generate_batches(self, batches: list[list[CaptionRequest]]) -> list[list[Caption]]:
        """The captioning stage. It decodes the requests not cached in memory or on disk, once."""
        shared = {
            batch[0][0]: self._shared_captions.setdefault(batch[0][0], {}) for batch in batches
        }
        captions = {
            request: shared[request[0]].get(request[1]) for batch in batches for request in batch
        }
        misses = [request for request, caption in captions.items() if caption is None]
        new_captions = dict(zip(misses, self._decode_requests(misses), strict=True))
        for (image, key), caption in new_captions.items():
            if key[0].is_shared:
                shared[image][key] = caption
        return [[captions[r] or new_captions[r] for r in batch] for batch in batches]

    def _decode_requests(self, requests: list[CaptionRequest]) -> list[Caption]:
        """The default prompt is removed from a caption, and a question's prefix is kept."""
        decode = partial(decode_captions, self.blip, self._sampler)
        results = self.blip.disk_cache.get_or_compute("captions", self._sampler, requests, decode)
        default_prompt = np.array([*self._prompt, 0], np.int32).tobytes()
        sequences = [
            tokens[len(self._prompt) if spec.prompt.startswith(default_prompt) else 1 :].tolist()
            for (_, (spec, _)), (tokens, _) in zip(requests, results, strict=True)
        ]
        texts = self.blip.tokenizer.decode_batch(sequences)
        return [
            Caption(text, self._patch_indices[patch_mask[1:]].tolist())
            for text, (_, patch_mask) in zip(texts, results, strict=True)
        ]

    def _build_question_prompt(self, question: str) -> tuple[int, ...]:
        """Returns the start token and the question's prefix, or else the default prompt."""
        prefix = self.blip.tokenizer.encode(build_caption_prefix(question))
        if _MIN_PREFIX_LENGTH <= len(prefix) < self.config.max_length - _MIN_TOKENS_AFTER_PREFIX:
            return (self._prompt[0], *prefix)
        return self._prompt

    def _pad_prompt(self, prompt: Sequence[int], view: View) -> np.ndarray:
        """Pads `prompt`, and places an end token where `view` truncates the caption."""
        max_length = self.config.max_length
        tokens = pad_sequences([prompt], max_length)[0]
        end_index = max(view.max_length or max_length, len(prompt) + _MIN_TOKENS_AFTER_PREFIX)
        if end_index < max_length:
            tokens[end_index] = self._sampler.end_id
        return tokens


class CaptionStream:
    """One question's endless sequence of captions, which does not depend on how it is batched."""

    def __init__(self, captioner: Captioner, image: BlipImage, specs: list[CaptionSpec]) -> None:
        self._captioner = captioner
        self._image = image
        self._specs = specs
        self._sampled_count = 0
        self._unique_text = ""  # One line per caption that was not a duplicate.
        self._duplicates: list[Caption] = []

    def generate_round(self, count: int) -> Job[list[Caption]]:
        """Samples the next `count` captions, and returns those that are not duplicates."""
        indices = range(self._sampled_count, self._sampled_count + count)
        self._sampled_count += count
        requests = [(self._image, (self._specs[i % len(self._specs)], i)) for i in indices]
        captions = yield from call_stage(self._captioner.generate_batches, (), requests)
        return self._drop_duplicates(captions)

    def generate_exactly(self, count: int) -> Job[list[Caption]]:
        """The job behind `Captioner.captions`."""
        unique: list[Caption] = []
        max_duplicate_count = MAX_DUPLICATES_PER_CAPTION * count
        with show_progress(total=count, desc="Captioning", disable=count <= GROUP_SIZES[-1]) as bar:
            while len(unique) < count and len(self._duplicates) < max_duplicate_count:
                unique += yield from self.generate_round(select_group_size(count - len(unique)))
                bar.update(min(len(unique), count) - bar.n)
        return (unique + self._duplicates)[:count]

    def _drop_duplicates(self, captions: Iterable[Caption]) -> list[Caption]:
        """A duplicate is empty, or is a substring of an earlier caption that was not one."""
        unique = []
        for caption in captions:
            if caption.text in self._unique_text:
                self._duplicates.append(caption)
            else:
                self._unique_text += f"{caption.text}\n"
                unique.append(caption)
        return unique


def _validate_config(config: CaptionConfig, prompt_length: int, max_positions: int) -> None:
    if not config.views:
        raise InputError(f"CaptionConfig.views must not be empty; got {config.views!r}")
    for view in config.views:
        if view.patches is not None and view.patches < 1:
            raise InputError(f"View.patches must be None or at least 1; got {view.patches}")
    if not prompt_length < config.max_length <= max_positions:
        raise InputError(
            f"CaptionConfig.max_length must be from {prompt_length + 1} to {max_positions}; "
            f"got {config.max_length}"
        )
