"""Rescores the reader's candidates by how well the image supports them.

The reader sees only captions, so it misses whatever they omit. Each candidate becomes a statement,
and the captioner's score of that statement is added to the reader's. This is not in the paper.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from answerme_jax.core.answerer import Answer, answer_by_log_odds, rank_choices
from answerme_jax.core.metrics.vqa import stem_words
from answerme_jax.core.runtime.scheduler import Job
from pnp.blip.image_encoding import BlipImage
from pnp.blip.model import Blip
from pnp.question_parsing import (
    ParsedQuestion,
    QuestionType,
    build_caption_prefix,
    build_statement,
    classify_question,
)
from pnp.verifier.statement_scoring import StatementScorer

MAX_CANDIDATE_COUNT = 4
# These weights were tuned on development questions. They are relative to the reader's scores.
_PREFIX_WEIGHT = 2.0  # For a candidate that completes a prefix derived from the question.
_DEFAULT_PREFIX_WEIGHT = 0.4  # For one that only names something, which says less.
_LANGUAGE_PRIOR_WEIGHT = 0.25  # The fraction of the score without the image that is subtracted.
_STATEMENT_WEIGHT = 0.5
_STATEMENT_BIAS = 0.8
_PRESENCE_BIAS = 1.25  # A question about a count suggests that its object is present.
_DEFAULT_PREFIX = "a picture of"
_MAX_PREFIX_WORDS = 10
_CLOSED_TYPES = QuestionType.YES_NO, QuestionType.COUNT


def _is_yes_no_answer(answer: Answer) -> bool:
    """Returns whether the reader weighed "yes" against "no"."""
    return (answer.candidates or {}).keys() == {"yes", "no"}


def _remove_question_echoes(question: ParsedQuestion, answer: Answer) -> dict[str, float]:
    """Returns the candidates with a word that is not in `question`, and the reader's own answer.

    The captioner favors any repeated word, so "the meal is meal" outscores "the meal is lunch".
    """
    question_stems = set(stem_words(question.clause).split())
    return {
        text: score
        for text, score in (answer.candidates or {}).items()
        if text == answer.answer or not question_stems.issuperset(stem_words(text).split())
    }


def _build_candidate_statements(
    question: ParsedQuestion, texts: Sequence[str]
) -> tuple[list[str], float, float]:
    """Returns a statement per candidate, their weight, and that of their scores without image."""
    if question.either_or and question.either_or.keys() == set(texts):
        return [build_statement(question.either_or[text]) for text in texts], _STATEMENT_WEIGHT, 1
    prefix, weight = build_caption_prefix(question.clause), _PREFIX_WEIGHT
    if question.either_or or not 0 < len(prefix.split()) <= _MAX_PREFIX_WORDS:
        prefix, weight = _DEFAULT_PREFIX, _DEFAULT_PREFIX_WEIGHT
    return [f"{prefix} {text}" for text in texts], weight, _LANGUAGE_PRIOR_WEIGHT


class Verifier:
    """Checks answers against the image, with a BLIP captioning model."""

    def __init__(self, blip: Blip) -> None:
        self.scorer = StatementScorer(blip)

    def verify_answer(
        self, image: BlipImage, question: ParsedQuestion, answer: Answer
    ) -> Job[Answer]:
        """Returns the best of `answer.candidates`, or `answer` if the image cannot rank them."""
        if len(answer.candidates or ()) < 2:
            return answer
        if question.type is QuestionType.YES_NO and _is_yes_no_answer(answer):
            log_odds = yield from self._compute_yes_log_odds(image, question, answer)
            return answer_by_log_odds(answer.question, log_odds)
        # With choices, the wording still tells whether they are things that a caption could name.
        is_closed = classify_question(question.clause).type in _CLOSED_TYPES
        if is_closed and not question.either_or:
            return answer
        return (yield from self._rescore_candidates(image, question, answer))

    def verify_count(
        self, image: BlipImage, question: ParsedQuestion, count: Answer, presence: Answer
    ) -> Job[Answer]:
        """Returns `count`, or 0 if its object is absent.

        Args:
            question: The yes/no question of whether the object is present.
            presence: The reader's answer to `question`.
        """
        if not _is_yes_no_answer(presence):
            return count
        log_odds = yield from self._compute_yes_log_odds(image, question, presence)
        verdict = answer_by_log_odds(count.question, log_odds + _PRESENCE_BIAS)
        if verdict.answer == "no":
            return replace(verdict, answer="0", candidates=None)
        return replace(count, confidence=count.confidence * verdict.confidence)

    def _compute_yes_log_odds(
        self, image: BlipImage, question: ParsedQuestion, answer: Answer
    ) -> Job[float]:
        """Adds the image's evidence to the reader's log-odds of "yes".

        One unsupported word makes a statement false, so the evidence is that of its weakest token.
        """
        candidates = answer.candidates or {}
        statement = build_statement(question.clause)
        [scores] = yield from self.scorer.score_statements(image, [statement])
        evidence = min(scores.with_image - scores.without_image, default=0)
        log_odds = candidates["yes"] - candidates["no"]
        return float(log_odds + _STATEMENT_WEIGHT * evidence + _STATEMENT_BIAS)

    def _rescore_candidates(
        self, image: BlipImage, question: ParsedQuestion, answer: Answer
    ) -> Job[Answer]:
        """Redistributes the probability of the most likely candidates among them."""
        candidates = answer.log_likelihoods or answer.candidates or {}
        if (
            question.type in (QuestionType.OPEN, QuestionType.COLOR)
            and " or " not in question.clause
        ):
            candidates = _remove_question_echoes(question, answer)
        texts = sorted(candidates, key=lambda text: (-candidates[text], text))[:MAX_CANDIDATE_COUNT]
        statements, weight, prior_weight = _build_candidate_statements(question, texts)
        scores = yield from self.scorer.score_statements(image, statements)
        evidence = np.array([(s.with_image - prior_weight * s.without_image).sum() for s in scores])
        reader_scores = np.array([candidates[text] for text in texts])
        combined = reader_scores + weight * evidence
        combined += np.logaddexp.reduce(reader_scores) - np.logaddexp.reduce(combined)
        candidates = candidates | dict(zip(texts, combined.tolist(), strict=True))
        if answer.log_likelihoods:
            return rank_choices(answer.question, list(candidates), list(candidates.values()))
        best = texts[combined.argmax()]
        return replace(
            answer,
            answer=best,
            confidence=min(1, math.exp(candidates[best])),
            candidates=candidates,
            truncated=answer.truncated and best == answer.answer,
        )
