"""Prompt templates and answer options for each family of readers. It imports no JAX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from answerme_jax.core.errors import InputError
from pnp.reader.answer_normalization import normalize_answer

_INDEFINITE_ARTICLE = re.compile(r"(^An?|(?<!\S)an?) ")


@dataclass(frozen=True)
class Template:
    """How a reader's input is formatted and its answer is decoded.

    The field order is hashed into fingerprints.

    Attributes:
        passage: A format string with `{question}` and `{captions}`.
        question_only: A format string with `{question}`, used when there are no captions.
        caption: A format string with `{caption}`. The captions of a passage are joined by spaces.
        lowercase: Whether to lowercase passages, for a model trained on lowercase text.
        short_answers: Whether to normalize answers to the short form of VQA annotations. For a T5
            reader, it also enables the heuristics for counts and for question echoes.
        keep_articles: Whether captions keep "a" and "an". T5 needs two tokens for each "a".
        yes_bias: The amount by which any captions raise the log-odds of "yes". If set, the answer
            to a yes/no question is "yes" when the captions raise them by more than this.
        num_beams: The beam size of a T5 reader. Beams with the same normalized answer are summed.
        option_prior_weight: If set, "A or B?" is read as two yes/no questions, and this fraction
            of each one's question-only log-odds is subtracted.
    """

    passage: str
    question_only: str = "{question}"
    caption: str = "{caption}."
    lowercase: bool = False
    short_answers: bool = False
    keep_articles: bool = True
    yes_bias: float | None = None
    num_beams: int = 1
    option_prior_weight: float | None = None

    def format_passages(
        self, question: str, captions: Sequence[str], captions_per_passage: int = 1
    ) -> list[str]:
        """Returns one passage per group of captions, or one question-only passage without any."""
        if captions_per_passage < 1:
            raise InputError(f"captions_per_passage must be at least 1; got {captions_per_passage}")
        if not self.keep_articles:
            captions = [_INDEFINITE_ARTICLE.sub("", caption) for caption in captions]
        sentences = [self.caption.format(caption=caption.rstrip(". ")) for caption in captions]
        passages = [
            self.passage.format(question=question, captions=" ".join(group))
            for group in batched(sentences, captions_per_passage, strict=False)
        ] or [self.question_only.format(question=question)]
        return [passage.lower() for passage in passages] if self.lowercase else passages

    def normalize_answer(self, answer: str, question: str) -> str:
        return normalize_answer(answer, question) if self.short_answers else answer

    def can_extend_answer(self, answer: str, question: str) -> bool:
        """Returns whether appending a word to `answer` would change its normalized form."""
        extended = self.normalize_answer(f"{answer} *", question)
        return extended != self.normalize_answer(answer, question)


TEMPLATES = {
    # The template's tokens are encoded once per passage, so a shorter template is faster.
    "flan": Template(
        "{captions} Question: {question} Short answer:",
        question_only="Question: {question} Short answer:",
        short_answers=True,
        keep_articles=False,
        yes_bias=1.0,
        num_beams=4,
        option_prior_weight=1.0,
    ),
    # UnifiedQA's separator is a backslash and an "n", not a newline.
    "unifiedqa": Template(
        r"{question} \n {captions}", question_only=r"{question} \n", lowercase=True
    ),
    # The SQuAD format, which the original T5 was trained on.
    "t5": Template(
        "question: {question} context: {captions}", question_only="question: {question}"
    ),
    "gpt": Template(
        "Photo: {captions}\nQuestion: {question}\nShort answer:",
        question_only="Question: {question}\nShort answer:",
        short_answers=True,
    ),
}
