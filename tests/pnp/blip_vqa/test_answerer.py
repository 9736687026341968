import json
import shutil

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

import answerme_jax
from answerme_jax import Query
from answerme_jax.cli.main import main
from answerme_jax.core.answerer import Explainer
from answerme_jax.core.errors import InputError
from answerme_jax.core.nn.quantization import QuantizedWeight
from answerme_jax.core.pretrained.hub import ModelFiles
from answerme_jax.loading import BLIP_VQA_PRESETS
from pnp.blip_vqa.answerer import join_word_parts
from tests.support.tiny_models import write_blip

QUESTION = "What is in the cup?"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return write_blip(tmp_path_factory.mktemp("vqa") / "vqa", vqa=True)


@pytest.fixture(scope="module")
def model(model_directory):
    return answerme_jax.load(model_directory, dtype="float32")


@pytest.fixture
def forbid_downloads(monkeypatch):
    monkeypatch.setattr(ModelFiles, "fetch", lambda *_: pytest.fail("fetched a file"))


@pytest.mark.slow
def test_ask_many_inexact_matches_ask(model_directory):
    model = answerme_jax.load(model_directory, dtype="float32", exact=False)
    images = np.random.default_rng(0).integers(0, 256, (3, 48, 48, 3), np.uint8)
    questions = [QUESTION, "Is there a dog?", "How many are there?", "What is on the table?"]
    choices = ["red", "a blue cat", "two", "yes", "no"]
    queries = [Query(image, question) for image in images for question in questions * 2]
    queries += [Query(image, QUESTION, choices) for image in [*images, *images]]
    answers = list(model.ask_many(queries))
    for query, answer in zip(queries, answers, strict=True):
        expected = model.ask(*query)
        assert (answer.question, answer.answer) == (query.question, expected.answer)
        assert answer.confidence == pytest.approx(expected.confidence, rel=1e-4, abs=0)
    assert len({answer.confidence for answer in answers}) >= 15


def test_load_inexact_quantizes_only_image_encoding(model, model_directory):
    inexact = answerme_jax.load(model_directory, dtype="float32", exact=False)
    params = flatten_dict(inexact.blip.params)
    quantized = [path for path, value in params.items() if isinstance(value, QuantizedWeight)]
    assert {path[2:4] for path in quantized if path[0] != "vision"} == {
        ("cross_attention", "key"),
        ("cross_attention", "value"),
    }
    assert {path[0] for path in quantized} == {"vision", "text"}
    assert (model.settings["exact"], inexact.settings["exact"]) == (True, False)


def test_settings_depend_on_weights_and_not_on_path(model, model_directory, tmp_path, monkeypatch):
    copy = shutil.copytree(model_directory, tmp_path / "copy")
    monkeypatch.setitem(BLIP_VQA_PRESETS, "blip-vqa", str(copy))
    assert answerme_jax.load("blip-vqa", dtype="float32", spread=True).settings == model.settings
    other = write_blip(tmp_path / "other", seed=1, vqa=True)
    assert answerme_jax.load(other, dtype="float32").settings != model.settings


@pytest.mark.parametrize(
    "question", ["WHAT IS IN THE CUP?", "what is in the cup", f"Question: {QUESTION} Answer:"]
)
def test_ask_question_variant_gets_plain_answer(model, coffee, question):
    answer, expected = model.ask(coffee, question), model.ask(coffee, QUESTION)
    assert (answer.answer, answer.confidence) == (expected.answer, expected.confidence)
    assert answer.question == question


@pytest.mark.parametrize("question", ["What is happening?", "What is in the picture?"])
def test_ask_question_about_entire_scene_is_answered(model, coffee, question):
    assert model.ask(coffee, question).question == question


def test_ask_newline_gets_same_answer_as_space(model, coffee):
    question = "what is in the cup\nbe the dog"
    assert model.ask(coffee, question) == model.ask(coffee, question.replace("\n", " "))


def test_ask_question_of_maximum_length_is_answered(model, coffee):
    context = "The dog is on the table. " * 79 + "What is in the red cup on"
    assert len(context) == 2000
    assert model.ask(coffee, context).question == context


@pytest.mark.parametrize(
    ("image_count", "question", "choices", "expected_message"),
    [
        (1, "Describe the picture", None, "--model base"),
        (1, " ", None, "question is empty"),
        (1, "这是什么", None, "English"),
        (1, "Is there a \N{SNOWMAN} in the cup?", None, "cannot represent"),
        (1, QUESTION, ["red", "\N{SNOWMAN}"], "cannot represent"),
        (1, QUESTION, ["red", "cat " * 40], "the limit is 39"),
        (2, QUESTION, None, "exactly one image"),
    ],
)
def test_ask_many_invalid_query_raises_after_earlier_answers(
    model, coffee, image_count, question, choices, expected_message
):
    answers = model.ask_many(
        [(coffee, QUESTION), Query((coffee,) * image_count, question, choices)]
    )
    assert next(answers).question == QUESTION
    with pytest.raises(InputError, match=expected_message):
        next(answers)


@pytest.mark.parametrize(
    ("decoded", "expected"),
    [
        ("t - shirt", "t-shirt"),
        ("10 : 30", "10:30"),
        ("$ 1, 000. 50", "$1,000.50"),
        ("man ' s", "man's"),
        ("red, white", "red, white"),
    ],
)
def test_join_word_parts_removes_only_spaces_inside_words(decoded, expected):
    assert join_word_parts(decoded) == expected


@pytest.mark.slow
def test_ask_command_with_heatmap_writes_one_file_per_question(
    model, model_directory, coffee, tmp_path, capsys
):
    assert isinstance(model, Explainer)
    questions, choices = [QUESTION, "a photo of"], ["Red", "a cat"]
    options = [f"--model={model_directory}", "--dtype=float32", f"--heatmap={tmp_path / 'map.png'}"]
    assert main(["ask", str(coffee), *questions, *options, "--choices=Red,a cat", "--json"]) == 0
    for question, line in zip(questions, capsys.readouterr().out.splitlines(), strict=True):
        expected = model.ask(coffee, question, choices).log_likelihoods
        assert json.loads(line)["log_likelihoods"] == pytest.approx(expected, rel=1e-4)
    first, second = (Image.open(tmp_path / name) for name in ("map.png", "map-2.png"))
    assert first.tobytes() != second.tobytes()


@pytest.mark.parametrize("name", ["blip-vqa", "Salesforce/blip-vqa-base"])
@pytest.mark.parametrize("option", ["--captions=3", "--reader=t5", "--relevance={image}"])
def test_ask_command_pnp_option_is_rejected_before_download(
    forbid_downloads, coffee, capsys, name, option
):
    assert main(["ask", str(coffee), QUESTION, "--model", name, option.format(image=coffee)]) == 2
    assert "PNP-VQA" in capsys.readouterr().err


def test_load_invalid_dtype_is_rejected_before_download(forbid_downloads):
    with pytest.raises(InputError, match="dtype must be"):
        answerme_jax.load("blip-vqa", dtype="float16")


def test_load_other_blip_architecture_is_rejected(tiny_options):
    with pytest.raises(InputError, match="BlipForQuestionAnswering"):
        answerme_jax.load(tiny_options["captioner"])


def test_load_inexact_answer_me_is_rejected(tmp_path):
    with pytest.raises(InputError, match="always exact"):
        answerme_jax.load(tmp_path, exact=False)
