"""The calibration of the pretrained models' confidence, by question type."""

from collections.abc import Mapping
from dataclasses import replace

from answerme_jax.core.answerer import Answer
from answerme_jax.core.platt_scaling import PlattScaling
from pnp.question_parsing import QuestionType

# A key with an answer takes precedence over its question type alone.
type Calibration = Mapping[QuestionType | tuple[QuestionType, str], PlattScaling]

# Fitted by logistic regression to the VQA accuracy of `base` and `blip-vqa` on development
# questions. A confidence that is normalized over given choices is not scaled.
_FREE_TEXT_TYPES = QuestionType.OPEN, QuestionType.COLOR
PNP_CALIBRATION: Calibration = {
    QuestionType.YES_NO: PlattScaling(0.76, 0.67),
    # Captions show whether there is none or one far more reliably than any larger count.
    (QuestionType.COUNT, "0"): PlattScaling(0.4, 2.43),
    (QuestionType.COUNT, "1"): PlattScaling(0.4, 1.94),
    QuestionType.COUNT: PlattScaling(0.4, -0.31),
    **dict.fromkeys(_FREE_TEXT_TYPES, PlattScaling(0.7, 0.35)),
}
BLIP_VQA_CALIBRATION: Calibration = {
    QuestionType.YES_NO: PlattScaling(1.27, 2.84),
    QuestionType.COUNT: PlattScaling(1.23, 1.5),
    **dict.fromkeys((*_FREE_TEXT_TYPES, QuestionType.EITHER_OR), PlattScaling(0.99, 1.43)),
}


def calibrate_answer(
    answer: Answer, question_type: QuestionType, calibration: Calibration
) -> Answer:
    """Returns `answer` with its confidence scaled, if `calibration` covers `question_type`."""
    if scaling := calibration.get((question_type, answer.answer), calibration.get(question_type)):
        return replace(answer, confidence=scaling.scale_confidence(answer.confidence))
    return answer
