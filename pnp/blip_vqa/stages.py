"""The batched stages of BLIP-VQA: encoding a question, then generating or scoring answers."""

from collections.abc import Sequence
from itertools import batched, groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from answerme_jax.core.array_types import Logits, Mask, Params, Tokens
from answerme_jax.core.nn import decoding
from answerme_jax.core.nn.layer_stack import apply_method
from answerme_jax.core.nn.padding import pad_sequences, round_up_to_bucket
from answerme_jax.core.runtime.batching import get_batch_sizes, map_batches
from answerme_jax.core.runtime.devices import is_cpu_backend
from answerme_jax.core.runtime.scheduler import Job, call_stage
from answerme_jax.core.runtime.trace_cache import jit_with_trace_cache
from pnp.blip.image_encoding import BlipImage, ImageEncoding, make_image_bias, stack_kv
from pnp.blip.model import Blip
from pnp.blip.network import BlipNetwork

_MAX_ANSWER_LENGTH = 20  # Includes the start and end tokens.
_CHOICE_BATCH_SIZE = 4
_CPU_BATCH_SIZES = (1, 4, 16)
_CPU_SCORING_BATCH_SIZES = (1, 4)  # Scoring has at least 32 tokens per question.

type QuestionStates = Float[Array, "T E"]


class EncodedQuestion(NamedTuple):
    """The question encoder's output on the device, and a mask that is False at its padding."""

    states: QuestionStates
    mask: np.ndarray


class GeneratedAnswer(NamedTuple):
    """`tokens` has no start token or padding. It has an end token unless it was truncated."""

    tokens: list[int]
    log_likelihood: float


def encode_question(blip: Blip, image: BlipImage, tokens: np.ndarray) -> Job[EncodedQuestion]:
    """Encodes the padded `tokens`, and `image` unless its encoding is cached."""
    return call_stage(_run_encoders, (blip, len(tokens)), (image, tokens))


def generate_answer(blip: Blip, question: EncodedQuestion) -> Job[GeneratedAnswer]:
    """Decodes greedily."""
    return call_stage(_run_decoding, (blip, len(question.mask)), question)


def score_answers(
    blip: Blip, question: EncodedQuestion, answers: Sequence[Sequence[int]]
) -> Job[list[float]]:
    """Returns the log-likelihood of each of `answers`, which include their end tokens."""
    log_likelihoods: list[float] = []
    for batch in batched(answers, _CHOICE_BATCH_SIZE, strict=False):
        length = round_up_to_bucket(max(map(len, batch)), min_size=8, growth=4)
        item = question, pad_sequences(batch, length, _CHOICE_BATCH_SIZE)
        scores = yield from call_stage(_run_scoring, (blip, len(question.mask), length), item)
        log_likelihoods += scores[: len(batch)]
    return log_likelihoods


def _run_encoders(
    blip: Blip, _length: int, items: list[tuple[BlipImage, np.ndarray]]
) -> list[EncodedQuestion]:
    # On a CPU, each batch is about one image, because stacking encodings costs more than it saves.
    shares_image = is_cpu_backend()

    def encode_batch(batch: list[tuple[BlipImage, np.ndarray]]) -> list[EncodedQuestion]:
        images, sequences = zip(*batch, strict=True)
        encodings = blip.encode_images(images[:1] if shares_image else images)
        tokens = np.stack(sequences)
        states = _encode_questions(blip.network, blip.params, encodings, tokens)
        return list(map(EncodedQuestion, states, tokens != 0, strict=True))

    return [
        question
        for _, group in groupby(items, key=lambda item: item[0] if shares_image else None)
        for question in map_batches(encode_batch, list(group), get_batch_sizes(_CPU_BATCH_SIZES))
    ]


def _run_decoding(
    blip: Blip, _length: int, questions: list[EncodedQuestion]
) -> list[GeneratedAnswer]:
    def decode_batch(batch: list[EncodedQuestion]) -> list[GeneratedAnswer]:
        outputs = _generate_tokens(blip.network, blip.params, *_stack_questions(batch))
        sequences, log_likelihoods = jax.device_get(outputs)
        answers = (np.trim_zeros(tokens[1:], "b").tolist() for tokens in sequences)
        return list(map(GeneratedAnswer, answers, log_likelihoods.tolist(), strict=True))

    return map_batches(decode_batch, questions, get_batch_sizes(_CPU_BATCH_SIZES))


def _run_scoring(
    blip: Blip,
    _question_length: int,
    _answer_length: int,
    items: list[tuple[EncodedQuestion, np.ndarray]],
) -> list[list[float]]:
    def score_batch(batch: list[tuple[EncodedQuestion, np.ndarray]]) -> list[list[float]]:
        questions, answers = zip(*batch, strict=True)
        inputs = *_stack_questions(questions), np.stack(answers)
        return _compute_answer_scores(blip.network, blip.params, *inputs).tolist()

    return map_batches(score_batch, items, get_batch_sizes(_CPU_SCORING_BATCH_SIZES))


def _stack_questions(
    questions: Sequence[EncodedQuestion],
) -> tuple[list[QuestionStates], np.ndarray]:
    return [states for states, _ in questions], np.stack([mask for _, mask in questions])


@jit_with_trace_cache(static_count=1)
def _encode_questions(
    network: BlipNetwork, params: Params, encodings: list[ImageEncoding], tokens: Tokens
) -> list[QuestionStates]:
    image = stack_kv(encodings), make_image_bias(encodings)
    return list(apply_method(network, "encode_question", params, tokens, *image).states)


@jit_with_trace_cache(static_count=1)
def _generate_tokens(
    network: BlipNetwork, params: Params, states: list[QuestionStates], mask: Mask
) -> tuple[Tokens, Float[Array, "B"]]:
    """Returns each question's answer, with its start token, and its log-likelihood."""
    config = network.text_config
    question_kv = apply_method(network, "compute_question_kv", params, jnp.stack(states))

    def decode_step(tokens: Tokens, cache: Any, position: Array) -> tuple[Logits, Any]:
        return apply_method(network, "decode", params, tokens, question_kv, mask, cache, position)

    prompt = (config.caption_start_id,)
    sampler = decoding.Sampler(decoding.Greedy(), prompt, config.end_id, _MAX_ANSWER_LENGTH)
    keys = jax.random.split(jax.random.key(0), len(states))
    cache = config.create_empty_cache(len(states), _MAX_ANSWER_LENGTH)
    state = sampler.run(decode_step, sampler.start(decode_step, keys, cache))
    return state.tokens, state.log_likelihood


@jit_with_trace_cache(static_count=1)
def _compute_answer_scores(
    network: BlipNetwork,
    params: Params,
    states: list[QuestionStates],
    mask: Mask,
    answers: Int[Array, "B K T"],
) -> Float[Array, "B K"]:
    flat_answers = answers.reshape(-1, answers.shape[2])
    scores = apply_method(network, "score_answers", params, flat_answers, jnp.stack(states), mask)
    return scores.reshape(answers.shape[:2])
