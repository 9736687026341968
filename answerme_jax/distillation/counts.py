"""Gives each count one spelling, since a mix of "one" and "1" would split a label in two."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from answerme_jax.core.errors import InputError
from answerme_jax.core.metrics.vqa import normalize_answer
from answerme_jax.core.questions.types import Question
from pnp.question_parsing import QuestionType, parse_question


def unify_counts(labels: Sequence[Question]) -> list[Question]:
    """Converts counts from "none" to "ten" to digits, if any count in `labels` is in digits."""
    is_counting_question = cache(_is_counting_question)

    def is_count(row: Question) -> bool:
        is_number = normalize_answer(row.answers[0]).isdecimal()
        return is_number and not row.choices and is_counting_question(row.question)

    if not any(row.answers[0].isdecimal() and is_count(row) for row in labels):
        return list(labels)
    return [
        replace(row, answers=(normalize_answer(row.answers[0]),))
        if row.answers[0].isalpha() and is_count(row)
        else row
        for row in labels
    ]


def _is_counting_question(question: str) -> bool:
    try:
        return parse_question(question).type is QuestionType.COUNT
    except InputError:  # A student takes texts that the parser rejects.
        return False
