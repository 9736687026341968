import numpy as np
import pytest
from scipy.special import expit, logsumexp, softmax

from answerme_jax.core.runtime.scheduler import run_job
from answerme_jax.core.t5.generation import DecodedText, TextGenerator
from pnp.question_parsing import classify_question
from pnp.reader import answer_strategies


def mock_beams(monkeypatch, beams):
    """Makes beam search return `beams`, tuples of `(text, probability[, truncated])`."""
    hypotheses = [DecodedText(*beam) for beam in beams]
    monkeypatch.setattr(TextGenerator, "decode_beams", lambda *_: make_job(hypotheses))


def make_job(result):
    yield from ()
    return result


def read_rounds(reader, question, rounds, choices=()):
    read_round = reader.start_reading(classify_question(question, choices), choices)
    return [run_job(read_round(captions)) for captions in rounds]


def test_choices_are_ranked_by_plain_t5_log_likelihood(reader, compute_log_probs):
    question, captions = "what color?", ["a red cup"]
    choices = ["two dog", "red", "blue", "None", "007", "red"]
    expected = {}
    for choice in choices:
        tokens = reader.generator.tokenize(choice)
        log_probs = compute_log_probs(question, captions, tokens)
        expected[choice] = float(log_probs[np.arange(len(tokens)), tokens].sum())
    ranking = sorted(expected, key=expected.get, reverse=True)

    answer = reader.answer(question, captions, choices)
    assert answer.log_likelihoods == pytest.approx(expected, abs=1e-4)
    assert list(answer.log_likelihoods) == ranking
    assert answer.answer == ranking[0]
    assert answer.confidence == pytest.approx(softmax(list(expected.values())).max(), rel=1e-4)


@pytest.mark.slow
def test_yes_no_question_is_calibrated_by_question_only_log_odds(reader, compute_log_probs):
    question = "Is the cup red?"
    encode = reader.generator.tokenizer.encode

    def compute_log_odds(captions):
        log_probs = compute_log_probs(question, captions)[0]
        yes_tokens = [encode("yes")[-1], encode("Yes")[-1]]
        no_tokens = [encode("no")[-1], encode("No")[-1]]
        return logsumexp(log_probs[yes_tokens]) - logsumexp(log_probs[no_tokens])

    margin = compute_log_odds(["a red cup"]) - compute_log_odds([]) - reader.template.yes_bias
    answer = reader.answer(question, ["a red cup"])
    assert answer.answer == ("yes" if margin > 0 else "no")
    assert answer.confidence == pytest.approx(expit(abs(margin)), abs=1e-4)


def test_either_or_question_compares_yes_no_question_of_each_option(reader):
    questions = ["Is it a cat or a dog?", "Is it a dog or a cat?"]
    choices = ["cat", "dog"]

    def compute_log_odds(option):
        candidates = reader.answer(f"Is it a {option}?", ["a red cup"]).candidates
        return candidates["yes"] - candidates["no"]

    margin = compute_log_odds("cat") - compute_log_odds("dog")
    expected = "cat" if margin > 0 else "dog"
    for question in questions:
        answer = reader.answer(question, ["a red cup"], choices)
        assert answer.answer == next(iter(answer.log_likelihoods)) == expected
        assert answer.confidence == pytest.approx(expit(abs(margin)), abs=1e-4)


@pytest.mark.parametrize("generated", ["cat", "dog", "red cup"])
def test_either_or_question_without_choices_reranks_only_options(reader, monkeypatch, generated):
    mock_beams(monkeypatch, [(generated, 0.5)])
    question = "Is it a cat or a dog?"
    rounds = [["a cup"], ["a dog"]]
    ranked = [answer.answer for answer in read_rounds(reader, question, rounds, ["cat", "dog"])]
    answers = read_rounds(reader, question, rounds)
    expected = [generated] * 2 if generated == "red cup" else ranked
    assert [answer.answer for answer in answers] == expected
    assert all(answer.log_likelihoods is None for answer in answers)


@pytest.mark.parametrize(
    ("captions", "generated", "expected_answer", "expected_confidence"),
    [
        # "3" and "three" together outweigh "2". The confidence is relative to all counts.
        (["some cats"], "a few", "3", 0.4 / 0.7),
        (["some cats"], "two cats", "3", 0.4 / 0.7),
        (["some cats"], "25", "25", 0.5),
        (["a cat", "the cat", "a cat on a table", "a table"], "25", "1", 0.75),
    ],
)
def test_count_question_returns_expected_number(
    reader, monkeypatch, captions, generated, expected_answer, expected_confidence
):
    generator = reader.generator
    probabilities = np.full(generator.network.config.vocab_size, 1e-12)
    for word, probability in {"2": 0.3, "3": 0.2, "three": 0.2, "many": 0.3}.items():
        probabilities[generator.tokenizer.encode(word)[-1]] = probability
    monkeypatch.setattr(
        TextGenerator, "score_first_tokens", lambda _, __, ids: make_job(np.log(probabilities[ids]))
    )
    mock_beams(monkeypatch, [(generated, 0.5)])
    answer = reader.answer("How many cats are there?", captions)
    assert answer.answer == expected_answer
    assert answer.confidence == pytest.approx(expected_confidence)


def test_question_echo_is_decoded_again_without_its_words(reader, monkeypatch):
    echo = reader.answer("what?", ["a red cup"]).answer
    monkeypatch.setattr(answer_strategies, "is_question_echo", lambda _, answer: answer == echo)
    replacement = reader.answer("what?", ["a red cup"]).answer
    assert echo
    assert set(echo.split()).isdisjoint(replacement.split())


def test_beams_with_same_normalized_answer_sum_probabilities(reader, monkeypatch):
    mock_beams(monkeypatch, [("a fork", 0.3), ("tea", 0.25), ("Some tea.", 0.125), ("", 0.32)])
    answer = reader.answer("what?", ["a cup"])
    assert (answer.answer, answer.confidence) == ("tea", 0.375)


@pytest.mark.parametrize(
    ("beams", "expected"),
    [
        ([("red cup", 0.5, True)], ("red cup", True)),
        ([("cup on the red", 0.5, True)], ("cup", False)),  # The short answer ends before "on".
        ([("cup", 0.5, True), ("a cup", 0.25, False)], ("cup", False)),
        ([("dog", 0.25, True), ("cup", 0.5, False)], ("cup", False)),
    ],
)
def test_beam_at_length_limit_flags_only_incomplete_answers(reader, monkeypatch, beams, expected):
    mock_beams(monkeypatch, beams)
    answer = reader.answer("what?", ["a cup"])
    assert (answer.answer, answer.truncated) == expected
