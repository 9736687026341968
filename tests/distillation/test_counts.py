import pytest

from answerme_jax.core.questions.types import Question
from answerme_jax.distillation.counts import unify_counts


def make_label(question, answer, choices=()):
    return Question(1, None, question, answers=(answer,), choices=choices)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (make_label("How many dogs are there?", "one"), "1"),
        (make_label("Question: HOW MANY DOGS? Answer:", "None"), "0"),
        (make_label("How many dogs are there?", "1,000"), "1,000"),
        (make_label("How many dogs are there?", "many"), "many"),
        (make_label("How many dogs are there?", "one", ("one", "several")), "one"),
        (make_label("Which animal is this?", "none"), "none"),
        (make_label("狗", "one"), "one"),
    ],
)
def test_unify_counts_converts_number_words_only_beside_digits(label, expected):
    assert unify_counts([label, make_label("How many cats?", "2")])[0].answers == (expected,)
    assert unify_counts([label, make_label("Which bus is it?", "2")])[0] == label
