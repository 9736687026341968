import pytest

from answerme_jax.core.questions.image_directory import DirectoryQuestions
from answerme_jax.core.questions.types import Question
from answerme_jax.distillation.label_table import read_table


@pytest.mark.parametrize(
    ("question_id", "field", "expected"),
    [
        ("a.png#1", "../old/sub/a.png", "photos/a.png"),
        ("sub/a.png#1", "../a.png", "photos/sub/a.png"),
        ("'=b.png#1", "../old/=b.png", "photos/=b.png"),
        ("added", "..\\old\\sub\\a.png", "photos/sub/a.png"),
        ("added", "extra/a.png", "extra/a.png"),
        ("a.png#1", "../old/=b.png", "photos/=b.png"),
    ],
)
def test_read_table_after_move_finds_current_image(tmp_path, question_id, field, expected):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra/a.png").touch()
    names = ("=b.png", "a.png", "sub/a.png")
    questions = DirectoryQuestions(tmp_path / "photos", names, (Question(1, None, "Why?"),))
    path = tmp_path / "labels.csv"
    path.write_text(f"question_id,image,question,answer\n{question_id},{field},Why?,no\n")
    assert [row.label.image for row in read_table(path, questions)] == [tmp_path / expected]
