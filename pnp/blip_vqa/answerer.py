"""Inference with BLIP-VQA, through the `Answerer` and `Explainer` interfaces."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from answerme_jax.core.answerer import (
    Answer,
    Query,
    rank_choices,
    validate_choices,
    validate_text,
)
from answerme_jax.core.errors import InputError, quote_input
from answerme_jax.core.images import ImageSource, ImageSources, capture_image, to_image_tuple
from answerme_jax.core.nn.padding import pad_sequences, round_up_to_bucket
from answerme_jax.core.pretrained.hub import ModelFiles
from answerme_jax.core.pretrained.query_encoding import EncodableQuery, make_encodable
from answerme_jax.core.pretrained.tokenizer import load_tokenizer
from answerme_jax.core.runtime.devices import best_dtype, is_cpu_backend
from answerme_jax.core.runtime.scheduler import Job, call_on_host_thread, run_job, run_jobs
from pnp.blip.model import Blip
from pnp.blip_vqa.gradcam import compute_answer_gradcam
from pnp.blip_vqa.hf_checkpoint import import_blip_vqa
from pnp.blip_vqa.stages import EncodedQuestion, encode_question, generate_answer, score_answers
from pnp.calibration import BLIP_VQA_CALIBRATION, Calibration, calibrate_answer
from pnp.disk_cache import DiskCache
from pnp.loading import is_exact
from pnp.matcher.heatmap import normalize_relevance
from pnp.question_parsing import QuestionType, parse_question
from pnp.questions.description_requests import is_scene_question

# Increment it when a code change alters the answers of an unchanged model.
PROCEDURE_VERSION = 2

_CALIBRATED_MODEL = "Salesforce/blip-vqa-base"
_MAX_BATCH_SIZE = 32
_SPACE_INSIDE_WORD = re.compile(
    r"(?<=\w) (?=[-:/'] \w)|(?<=\w [-:/']) (?=\w)|(?<=\d[.,]) (?=\d)|(?<=\$) (?=\d)"
)


class BlipVqa:
    """A BLIP model that was fine-tuned to answer questions.

    Attributes:
        blip: A model whose network is a `VqaNetwork`.
        calibration: Scales the confidence. Without one, it is the answer's probability.
    """

    def __init__(self, blip: Blip, calibration: Calibration | None = None) -> None:
        self.blip = blip
        self.calibration = calibration or {}

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str],
        dtype: str | None = None,
        exact: bool | None = None,
        cache: Path | None = None,
    ) -> BlipVqa:
        """Loads a model onto the default device.

        Args:
            name: The hub name or directory of a `BlipForQuestionAnswering`.
            dtype: The computation dtype. None selects the backend's default.
            exact: False merges image tokens and encodes images in int8. None does so on a CPU,
                for the models in `pnp.config.APPROXIMATED_MODELS`.
            cache: A directory in which to cache image features.
        """
        files = ModelFiles.from_name(name)
        network, params = import_blip_vqa(files, dtype or best_dtype(), is_exact(files.name, exact))
        tokenizer = load_tokenizer(files)
        blip = Blip(network, params, tokenizer, DiskCache(cache), files.get_commit())
        return cls(blip, BLIP_VQA_CALIBRATION if files.name == _CALIBRATED_MODEL else None)

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        vision_config = self.blip.network.vision_config
        return {
            "architecture": "blip-vqa",
            "dtype": vision_config.dtype,
            "exact": not vision_config.token_counts,
            "calibrated": bool(self.calibration),
            "procedure_version": PROCEDURE_VERSION,
            "fingerprints": {"model": self.blip.fingerprint},
        }

    def ask(
        self, image: ImageSources, question: str, choices: Sequence[str] | None = None
    ) -> Answer:
        """Answers a question about one image, as free text or with the most likely choice."""
        return run_job(self._answer_query(image, question, choices))

    def ask_many(
        self, queries: Iterable[Query | tuple[ImageSources, str]], batch_size: int | None = None
    ) -> Iterator[Answer]:
        """Yields the answers lazily and in order, working on `batch_size` queries at a time."""
        jobs = (self._answer_query(*query) for query in queries)
        return run_jobs(jobs, batch_size or get_default_batch_size(), _MAX_BATCH_SIZE)

    @property
    def patch_grid_size(self) -> int:
        return self.blip.grid_size

    def compute_relevance(self, image: ImageSource, question: str) -> np.ndarray:
        """Returns each patch's relevance to the open-ended answer, as weights that sum to 1."""
        blip = self.blip
        text = validate_text(question)
        with suppress(InputError):  # A query with choices may have a phrase as its question.
            text = parse_question(text).text
        tokens = self._tokenize_question(make_encodable(blip.tokenizer, text, "question"))
        loaded_image = blip.load_image(image)
        encoded = run_job(encode_question(blip, loaded_image, tokens))
        answer = run_job(generate_answer(blip, encoded)).tokens
        answers = pad_sequences([answer], round_up_to_bucket(len(answer), min_size=8, growth=4))
        encodings = blip.encode_images([loaded_image])
        weights = compute_answer_gradcam(
            blip.network, blip.params, encodings, tokens[None], answers
        )
        return normalize_relevance(np.asarray(weights).reshape(blip.grid_size, -1), blip.grid_size)

    def score_captions(self, answer: Answer) -> list[float]:
        """Returns no scores, because the model's answers have no captions."""
        return []

    def _answer_query(
        self, image: ImageSources, question: str, choices: Sequence[str] | None = None
    ) -> Job[Answer]:
        text, question_type = self._parse_query(question, choices)
        choice_tokens = list(map(self._tokenize_choice, text.choices))
        encoded = yield from self._encode_query(image, text.question)
        if text.choices:
            scores = yield from score_answers(self.blip, encoded, choice_tokens)
            answer = rank_choices(text.question, text.choices, scores)
        else:
            tokens, log_likelihood = yield from generate_answer(self.blip, encoded)
            answer_text = join_word_parts(self.blip.tokenizer.decode(tokens))
            answer = Answer(
                text.question,
                answer_text,
                confidence=math.exp(min(log_likelihood, 0)),
                truncated=self.blip.network.text_config.end_id not in tokens,
                candidates={answer_text: log_likelihood},
            )
        return calibrate_answer(text.restore_text(answer), question_type, self.calibration)

    def _parse_query(
        self, question: str, choices: Sequence[str] | None
    ) -> tuple[EncodableQuery, QuestionType]:
        original_question = validate_text(question)
        parsed = parse_question(original_question, validate_choices(choices))
        if parsed.type is QuestionType.DESCRIPTION and is_scene_question(parsed.clause):
            parsed = parsed._replace(type=QuestionType.OPEN)  # VQAv2 has such questions.
        elif parsed.type is QuestionType.DESCRIPTION:
            raise InputError(
                "BLIP-VQA cannot describe an image; ask a specific question, or use --model base; "
                f"got {quote_input(original_question)}"
            )
        text = EncodableQuery.from_text(self.blip.tokenizer, parsed.text, choices)
        return replace(text, original_question=original_question), parsed.type

    def _encode_query(self, image: ImageSources, question: str) -> Job[EncodedQuestion]:
        """A separate job, so that a query releases its image's encoding before decoding."""
        sources = to_image_tuple(image)
        if len(sources) != 1:
            raise InputError(f"BLIP-VQA takes exactly one image; got {len(sources)}")
        loaded_image = yield from call_on_host_thread(
            self.blip.load_image, capture_image(sources[0])
        )
        tokens = self._tokenize_question(question)
        return (yield from encode_question(self.blip, loaded_image, tokens))

    def _tokenize_question(self, question: str) -> np.ndarray:
        """Returns a padded sequence. Truncation removes the start, where any context is."""
        config = self.blip.network.text_config
        text_tokens = self.blip.tokenizer.encode(question)[2 - config.max_length :]
        # transformers starts with [CLS], where the original code has [ENC].
        tokens = [config.class_id, *text_tokens, config.end_id]
        length = round_up_to_bucket(len(tokens), min_size=16 if is_cpu_backend() else 32)
        return pad_sequences([tokens], min(length, config.max_length))[0]

    def _tokenize_choice(self, choice: str) -> list[int]:
        config = self.blip.network.text_config
        tokens = self.blip.tokenizer.encode(choice)
        if len(tokens) >= config.max_length:
            raise InputError(
                f"the choice {quote_input(choice)} has {len(tokens):,} tokens; "
                f"the limit is {config.max_length - 1:,}"
            )
        return [*tokens, config.end_id]


def join_word_parts(text: str) -> str:
    """Removes the spaces that BERT's tokenizer inserts in words, as in "t - shirt" and "3. 5"."""
    return _SPACE_INSIDE_WORD.sub("", text)


def get_default_batch_size() -> int:
    return 16 if is_cpu_backend() else 4 * _MAX_BATCH_SIZE
