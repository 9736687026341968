import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

from answerme_jax import Answer
from answerme_jax.core.answerer import answer_by_log_odds, rank_choices
from answerme_jax.core.platt_scaling import PlattScaling
from answerme_jax.core.runtime.scheduler import run_job
from pnp.calibration import BLIP_VQA_CALIBRATION, PNP_CALIBRATION, calibrate_answer
from pnp.question_parsing import (
    QuestionType,
    build_presence_question,
    build_statement,
    parse_question,
)
from pnp.verifier.rescoring import Verifier
from pnp.verifier.statement_scoring import StatementScorer, TokenScores


class FakeScorer:
    """Gives a statement the evidence of its last word, and records the statements."""

    def __init__(self, evidence_by_word):
        self.evidence_by_word = evidence_by_word
        self.statements = []

    def score_statements(self, image, statements):
        yield from ()
        self.statements += statements
        values = [self.evidence_by_word[text.split()[-1]] for text in statements]
        return [TokenScores(np.array([value]), np.zeros(1)) for value in values]


@pytest.fixture
def make_verifier(model):
    def make(**evidence_by_word):
        verifier = Verifier(model.captioner.blip)
        verifier.scorer = FakeScorer(evidence_by_word)
        return verifier

    return make


def make_open_answer(**probabilities):
    candidates = {text: math.log(value) for text, value in probabilities.items()}
    best = max(probabilities, key=probabilities.get)
    return Answer("", best, probabilities[best], candidates=candidates)


@pytest.mark.slow
def test_score_statements_matches_unbatched_network(model, coffee):
    blip = model.captioner.blip
    statements = ["a red cup", "there is a dog on the table"]
    image = blip.load_image(coffee)
    actual = run_job(StatementScorer(blip).score_statements(image, statements))
    for statement, scores in zip(statements, actual, strict=True):
        tokens = np.array(
            [blip.network.text_config.caption_start_id, *blip.tokenizer.encode(statement)]
        )
        for pixels, values in zip(
            [image.pixels, np.full_like(image.pixels, 128)], scores, strict=True
        ):
            logits = blip.network.apply({"params": blip.params}, pixels[None], tokens[None])[0]
            expected = jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]]
            np.testing.assert_allclose(values, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("question", "probabilities", "expected"),
    [
        ("What meal is this?", dict(lunch=0.3, meals=0.2), "lunch"),
        ("What sport is this tennis racket for?", dict(tennis=0.3, lunch=0.2), "tennis"),
        ("Is this lunch or tennis?", dict(lunch=0.3, tennis=0.2), "tennis"),
    ],
)
def test_verify_answer_never_promotes_word_of_open_question(
    make_verifier, question, probabilities, expected
):
    verifier = make_verifier(lunch=-5, meals=0, tennis=0)
    answer = make_open_answer(**probabilities)
    assert (
        run_job(verifier.verify_answer(None, parse_question(question), answer)).answer == expected
    )


def test_verify_answer_supported_candidate_wins_and_keeps_total_probability(make_verifier):
    verifier = make_verifier(red=-1, blue=-5)
    question = parse_question("What color is the cup?")
    answer = run_job(verifier.verify_answer(None, question, make_open_answer(blue=0.4, red=0.1)))
    assert verifier.scorer.statements == [f"the color of the cup is {c}" for c in ("blue", "red")]
    assert answer.answer == "red"
    assert sum(map(math.exp, answer.candidates.values())) == pytest.approx(0.5)
    assert answer.confidence == pytest.approx(math.exp(answer.candidates["red"]))


def test_verify_answer_either_or_scores_statement_of_each_option(make_verifier):
    verifier = make_verifier(indoors=-4, outdoors=-1)
    question = parse_question("Is it indoors or outdoors?")
    unverified = make_open_answer(indoors=0.6, outdoors=0.4)
    assert run_job(verifier.verify_answer(None, question, unverified)).answer == "outdoors"
    assert verifier.scorer.statements == ["it is indoors", "it is outdoors"]


@pytest.mark.parametrize(
    ("question", "choices"), [("Is it hot?", ["yes", "no"]), ("How many cups?", ["1", "2"])]
)
def test_verify_answer_choices_that_name_no_object_are_unchanged(make_verifier, question, choices):
    answer = rank_choices(question, choices, [-1.0, -2.0])
    parsed = parse_question(question, choices)
    assert run_job(make_verifier().verify_answer(None, parsed, answer)) == answer


def test_verify_answer_many_choices_rescores_only_most_likely(make_verifier):
    choices = ["tea", "milk", "coffee", "soup", "juice"]
    verifier = make_verifier(tea=-6, milk=-6, coffee=0, soup=-6)
    answer = rank_choices("", choices, [-1.0, -2.0, -3.0, -4.0, -9.0])
    answer = run_job(verifier.verify_answer(None, parse_question("What is it?", choices), answer))
    assert answer.answer == next(iter(answer.log_likelihoods)) == "coffee"
    assert answer.log_likelihoods["juice"] == -9


@pytest.mark.parametrize(("evidence", "expected"), [(1, "yes"), (-9, "no")])
def test_verify_answer_uncertain_yes_no_follows_image(make_verifier, evidence, expected):
    question = parse_question("This is my garden. Is there a dog?")
    verifier = make_verifier(dog=evidence)
    for log_odds in -0.1, 0.1:
        answer = run_job(verifier.verify_answer(None, question, answer_by_log_odds("", log_odds)))
        assert answer.answer == expected
    assert verifier.scorer.statements[0] == "there is a dog"


@pytest.mark.parametrize(("log_odds", "evidence", "expected"), [(-2, -4, "0"), (2, 0, "3")])
def test_verify_count_absent_object_gives_zero(make_verifier, log_odds, evidence, expected):
    question = build_presence_question("orange cats")
    assert question.text == "Is there an orange cat?"
    presence = answer_by_log_odds(question.text, log_odds)
    job = make_verifier(cat=evidence).verify_count(None, question, Answer("", "3", 0.5), presence)
    assert run_job(job).answer == expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Are there any dogs in the picture?", "there are any dogs"),
        ("Is this a hotel?", "this is a hotel"),
        ("Is the man smiling?", "the man smiling"),
        ("is", "is"),
    ],
)
def test_build_statement_returns_caption_form(question, expected):
    assert build_statement(question) == expected


@given(st.floats(0.001, 0.999))
def test_scale_confidence_matches_scipy(confidence):
    expected = expit(0.7 * logit(confidence) - 0.3)
    assert PlattScaling(0.7, -0.3).scale_confidence(confidence) == pytest.approx(expected, abs=1e-6)


def test_calibrate_answer_prefers_scaling_of_its_answer():
    count = QuestionType.COUNT
    calibration = {count: PlattScaling(1, -2), (count, "1"): PlattScaling(1, 2)}
    for question_type, text, log_odds in (
        (count, "1", 2),
        (count, "2", -2),
        (QuestionType.OPEN, "1", 0),
    ):
        answer = calibrate_answer(Answer("", text, 0.5), question_type, calibration)
        assert answer.confidence == pytest.approx(expit(log_odds))


def test_calibrations_preserve_order_and_range():
    for scaling in *PNP_CALIBRATION.values(), *BLIP_VQA_CALIBRATION.values():
        scaled = [scaling.scale_confidence(value) for value in (0, 0.3, 0.9, 1)]
        assert 0 < scaled[0] < scaled[1] < scaled[2] < scaled[3] < 1
