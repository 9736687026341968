"""Decodes answers from a Fusion-in-Decoder model, with a strategy per English question type.

The heuristics for yes/no, either-or and counting questions are not in the paper. A `Template`
enables them; with UnifiedQA's, an answer is decoded greedily or ranked by log-likelihood.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from answerme_jax.core.answerer import Answer, answer_by_log_odds, rank_choices
from answerme_jax.core.pretrained.tokenizer import Tokenizer
from answerme_jax.core.runtime.scheduler import Job
from answerme_jax.core.t5.generation import Memory
from pnp.question_parsing import ParsedQuestion, QuestionType, is_question_echo
from pnp.questions.either_or import EitherOr
from pnp.reader.answer_normalization import NUMBER_WORDS, list_surface_forms
from pnp.reader.counting import compute_singular_fraction
from pnp.reader.fusion_in_decoder import FusionInDecoder


def answer_by_question_type(
    model: FusionInDecoder, question: ParsedQuestion, choices: Sequence[str]
) -> Job[Answer]:
    """Answers from the captions that `model` has so far, by the strategy for `question`."""
    prior_weight, yes_bias = model.template.option_prior_weight, model.template.yes_bias
    if prior_weight is not None and question.either_or:
        return _answer_either_or(model, question, question.either_or, prior_weight, not choices)
    if choices:
        return _answer_multiple_choice(model, question.text, choices)
    if yes_bias is not None and question.type is QuestionType.YES_NO:
        return _answer_yes_no(model, question.text, yes_bias)
    return _answer_open_ended(model, question)


def _answer_multiple_choice(
    model: FusionInDecoder, question: str, choices: Sequence[str]
) -> Job[Answer]:
    memory = yield from model.encode_captions(question)
    return rank_choices(
        question, choices, (yield from model.generator.score_texts(memory, choices))
    )


def _answer_yes_no(model: FusionInDecoder, question: str, yes_bias: float) -> Job[Answer]:
    """Answers "yes" if the captions raise its log-odds more than `yes_bias` above the prior."""
    shift = yield from _compute_log_odds_shift(model, question)
    return answer_by_log_odds(question, shift - yes_bias if model.captions else shift)


def _answer_either_or(
    model: FusionInDecoder,
    question: ParsedQuestion,
    either_or: EitherOr,
    prior_weight: float,
    is_open_ended: bool,
) -> Job[Answer]:
    """Ranks the two options of "A or B?" by the log-odds of "yes" to "A?" and to "B?".

    Asked for the option itself, the model prefers the first one, and some words whatever the
    captions say. `prior_weight` times the question-only log-odds is subtracted.
    """
    if is_open_ended:
        generated = yield from _answer_open_ended(model, question)
        # Any other answer indicates multi-word options, or more than two options.
        if generated.answer not in either_or:
            return generated
    scores = []
    for text in either_or.values():
        scores.append((yield from _compute_log_odds_shift(model, text, prior_weight)))
    log_probabilities = np.array(scores) - np.logaddexp.reduce(scores)
    answer = rank_choices(question.text, list(either_or), log_probabilities.tolist())
    return replace(answer, log_likelihoods=None) if is_open_ended else answer


def _answer_open_ended(model: FusionInDecoder, parsed: ParsedQuestion) -> Job[Answer]:
    question, counted_noun = parsed.text, parsed.counted_noun
    if not model.template.short_answers:
        return (yield from _decode_answer(model, question))
    if counted_noun and (fraction := compute_singular_fraction(counted_noun, model.captions)):
        return Answer(question, "1", fraction)
    answer = yield from _decode_answer(model, question)
    has_multiple_digits = re.search(r"\d[.,]?\d", answer.answer)
    if counted_noun and not has_multiple_digits:
        return (yield from _select_small_count(model, question))
    if is_question_echo(question, answer.answer):
        forms = [form for word in answer.answer.split() for form in list_surface_forms(word)]
        banned_tokens = [_get_leading_token(model.generator.tokenizer, form) for form in forms]
        return (yield from _decode_answer(model, question, banned_tokens))
    return answer


def _select_small_count(model: FusionInDecoder, question: str) -> Job[Answer]:
    """Returns the most likely count from 0 to 10, to replace "a few" or "two dogs"."""
    counts = [str(count) for count in range(len(NUMBER_WORDS))]
    scores = yield from _score_first_words(model, model.encode_captions(question), counts)
    confidence = math.exp(max(scores) - np.logaddexp.reduce(scores))
    return Answer(question, counts[np.argmax(scores)], confidence)


def _decode_answer(
    model: FusionInDecoder, question: str, banned_tokens: Sequence[int] = ()
) -> Job[Answer]:
    """Returns the most probable non-empty answer, summing over beams that normalize to it."""
    memory = yield from model.encode_captions(question)
    beams = yield from model.generator.decode_beams(memory, model.template.num_beams, banned_tokens)
    probabilities: dict[str, float] = defaultdict(float)
    complete_answers = set()
    for beam in beams:
        text = model.template.normalize_answer(beam.text, question)
        probabilities[text] += beam.probability
        if not (beam.truncated and model.template.can_extend_answer(beam.text, question)):
            complete_answers.add(text)
    best = max(probabilities, key=lambda text: (bool(text), probabilities[text]))
    confidence = min(probabilities[best], 1)
    # Other answers that are cut off could not be told from complete ones later.
    candidates = {
        text: math.log(probability)
        for text, probability in probabilities.items()
        if probability and (text == best or (text and text in complete_answers))
    }
    truncated = best not in complete_answers
    return Answer(question, best, confidence, truncated=truncated, candidates=candidates)


def _compute_log_odds_shift(
    model: FusionInDecoder, question: str, prior_weight: float = 1.0
) -> Job[float]:
    """Returns the log-odds of "yes", less the question-only ones if there are captions."""
    log_odds = yield from _compute_yes_log_odds(model, model.encode_captions(question))
    if model.captions:
        prior = yield from _compute_yes_log_odds(model, model.encode_question(question))
        log_odds -= prior_weight * prior
    return log_odds


def _compute_yes_log_odds(model: FusionInDecoder, encoding: Job[Memory]) -> Job[float]:
    yes_score, no_score = yield from _score_first_words(model, encoding, ["yes", "no"])
    return yes_score - no_score


def _score_first_words(
    model: FusionInDecoder, encoding: Job[Memory], words: Sequence[str]
) -> Job[list[float]]:
    """Returns the log-probability that the answer starts with each word, in any surface form."""
    encode = model.generator.tokenizer.encode
    word_tokens = [sorted({encode(form)[-1] for form in list_surface_forms(w)}) for w in words]
    memory = yield from encoding
    scores = yield from model.generator.score_first_tokens(memory, list(chain(*word_tokens)))
    starts = np.cumsum([0, *map(len, word_tokens[:-1])])
    return np.logaddexp.reduceat(scores, starts).tolist()


def _get_leading_token(tokenizer: Tokenizer, word: str) -> int:
    """Returns the longer of the first two tokens of `word`, since the first may be only a space."""
    return max(tokenizer.encode(word)[:2], key=lambda token: len(tokenizer.decode([token])))
