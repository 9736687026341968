"""Measures a student's agreement with the held-out labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from answerme_jax.core.answerer import Answer, Answerer, Query, iterate_answers_or_errors
from answerme_jax.core.errors import InputError
from answerme_jax.core.metrics.confidence_intervals import PerExampleScores
from answerme_jax.core.metrics.exact_match import is_exact_match
from answerme_jax.core.platt_scaling import PlattScaling
from answerme_jax.core.questions.types import Question
from answerme_jax.distillation.calibration import fit_platt_scaling
from answerme_jax.distillation.splits import LabelSplit


def evaluate_student(student: Answerer, split: LabelSplit) -> tuple[dict[str, Any], PlattScaling]:
    """Returns the contents of `agreement.json`, whose keys are stored, and a calibration.

    A held-out question that is in no training row counts as a disagreement.
    """
    queries = (Query(row.image or b"", row.question, row.choices) for row in split.held_out)
    results = list(iterate_answers_or_errors(student, queries, None, InputError))
    predictions = [result.answer if isinstance(result, Answer) else "" for result in results]
    answered = [
        (result, row)
        for result, row in zip(results, split.held_out, strict=True)
        if isinstance(result, Answer)
    ]
    scaling = fit_platt_scaling(
        [answer.confidence for answer, _ in answered],
        [is_exact_match(answer.answer, row.answers) for answer, row in answered],
    )
    report = {
        "count": len(split.held_out),
        "pictures": split.held_out_image_count,
        **compute_agreement(predictions, split.held_out, split.training),
    }
    return report, scaling


def compute_agreement(
    predictions: Sequence[str], held_out: Sequence[Question], training: Sequence[Question]
) -> dict[str, Any]:
    """Measures exact-match agreement with the held-out labels.

    Args:
        predictions: The student's answer to each row of `held_out`.
        training: The rows for the baseline, which predicts each question's most frequent label.

    Returns:
        The scores of the student (`agreement`) and the baseline (`most_common`), and their paired
        `difference`, in points. Each has a 95% confidence interval under `KEY_interval`.
    """
    label_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in training:
        label_counts[row.question][row.answers[0]] += 1
    most_frequent_labels = {
        question: counts.most_common(1)[0][0] for question, counts in label_counts.items()
    }
    baseline_predictions = [most_frequent_labels.get(row.question, "") for row in held_out]

    student_scores = _score_predictions(predictions, held_out)
    baseline_scores = _score_predictions(baseline_predictions, held_out)
    estimates = {
        "agreement": student_scores.compute_estimate(),
        "most_common": baseline_scores.compute_estimate(),
        "difference": student_scores.compute_difference(baseline_scores),
    }
    report: dict[str, Any] = {}
    for key, estimate in estimates.items():
        report[key] = estimate.value
        report[f"{key}_interval"] = list(estimate.interval)
    return report


def _score_predictions(predictions: Sequence[str], rows: Sequence[Question]) -> PerExampleScores:
    matches = [
        is_exact_match(prediction, row.answers)
        for prediction, row in zip(predictions, rows, strict=True)
    ]
    return PerExampleScores(np.array(matches, float))
