import jax
import pytest

from answerme_jax import InputError
from answerme_jax.core.answerer import Answer
from answerme_jax.core.runtime.replicas import Replicas


class EchoModel:
    def ask_many(self, queries, batch_size):
        for _, question in queries:
            if question == "fail":
                raise OSError("unreadable")
            yield Answer(question, question, 1.0)


@pytest.fixture
def replicas():
    return Replicas(lambda _: EchoModel(), [jax.local_devices()[:1]] * 2, batch_size=2)


@pytest.mark.parametrize("is_source_error", [False, True])
@pytest.mark.parametrize("query_count", [0, 1, 4, 7])
def test_ask_many_error_follows_earlier_answers(replicas, query_count, is_source_error):
    questions = list(map(str, range(query_count)))

    def iterate_queries():
        yield from ((b"image", question) for question in questions)
        if is_source_error:
            raise OSError("unreadable")
        yield b"image", "fail"

    answers = replicas.ask_many(iterate_queries())
    assert [next(answers).answer for _ in questions] == questions
    with pytest.raises(OSError, match="unreadable"):
        next(answers)


def test_ask_many_negative_batch_size_raises_input_error(replicas):
    with pytest.raises(InputError, match="batch_size"):
        list(replicas.ask_many([(b"image", "0")], -1))
