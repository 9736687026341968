"""Exports the format-1 fixtures, which are real checkpoints, and loads the results."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax.traverse_util import flatten_dict
from huggingface_hub import ModelCard
from safetensors.numpy import load_file, save_file

import answerme_jax
from answerme_jax import InputError
from answerme_jax.cli.main import main
from answerme_jax.core.questions.types import Question
from answerme_jax.core.sharding import Partitioning
from answerme_jax.evaluation.predict import predict
from answerme_jax.model.checkpoint import CheckpointMetadata, find_checkpoint, restore_item
from answerme_jax.model.network import AnswerMeNetwork
from answerme_jax.model.student_directory import write_run_questions
from answerme_jax.training.optimizer import OptimizerConfig
from answerme_jax.training.trainer import Trainer
from tests.conftest import CHECKOUT
from tests.core.pretrained.test_hub import connected_hub, hub  # noqa: F401 (fixtures)
from tests.serve.conftest import start_server  # noqa: F401 (fixture)
from tests.support.fake_model import read_json_lines
from tests.support.server import post_question

FIXTURES = CHECKOUT / "tests/compatibility/format_1"
IMAGE = FIXTURES / "images/0.png"
RUN = "runs/tiny-67467e17"
HUB_NAME = "some/t5"  # The only repository of the `hub` fixture.


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "student"
    shutil.copytree(FIXTURES / "student", directory, symlinks=True)
    write_run_questions(directory / RUN, ["What color?"])
    (directory / RUN / "checkpoint_8/calibration.json").write_text('{"slope": 0.5, "intercept": 1}')
    return directory


@pytest.fixture(scope="module")
def model_directory(student):
    directory = student.with_name("exported")
    assert main(["export", str(student), f"--out={directory}"]) == 0
    return directory


@pytest.fixture
def export_copy(model_directory, tmp_path):
    return shutil.copytree(model_directory, tmp_path / "copy")


def test_export_writes_checkpoint_variables_without_optimizer(student, model_directory):
    paths = sorted(model_directory.iterdir())
    names = ["README.md", "config.json", "model.safetensors", "tokenizer.json"]
    assert [path.name for path in paths] == names
    assert len({path.stat().st_mode for path in paths}) == 1
    with ocp.StandardCheckpointer() as checkpointer:
        item = student / RUN / "checkpoint_8/variables"
        shapes = jax.tree.map(
            lambda leaf: np.zeros(leaf.shape, leaf.dtype),
            checkpointer.metadata(item).item_metadata.tree,
        )
        expected = flatten_dict(checkpointer.restore(item, shapes), sep=".")
    np.testing.assert_equal(load_file(model_directory / "model.safetensors"), expected)


def test_export_of_student_writes_card_with_questions_and_agreement(model_directory):
    card = ModelCard.load(model_directory / "README.md")
    assert card.data.pipeline_tag == "visual-question-answering"
    assert "\n    What color?\n" in card.text
    assert "On 2 questions about 2 held-out images" in card.text


@pytest.mark.slow
def test_exported_student_answers_like_its_run(student, model_directory):
    original, exported = map(answerme_jax.load, [student, model_directory])
    assert exported.settings == original.settings
    expected = original.ask(IMAGE, "What color?", ["red", "blue"])
    actual = exported.ask(IMAGE, "WHICH COLOUR", ["red", "blue"])
    assert actual.confidence == expected.confidence
    assert exported.calibration == (0.5, 1)
    assert (actual.question, actual.log_likelihoods) == ("WHICH COLOUR", expected.log_likelihoods)
    for model in original, exported:
        with pytest.raises(InputError, match=r"not taught 'Why\?'.* only 'What color\?'"):
            model.ask(IMAGE, "Why?")
        with pytest.raises(InputError, match="1 image per question; got 2"):
            model.ask((IMAGE, IMAGE), "What color?")


@pytest.mark.slow
def test_predict_and_serve_report_untaught_question(model_directory, tmp_path, start_server):  # noqa: F811
    model = answerme_jax.load(model_directory)
    questions = ["Why?", "Question: Which colour in this photo? Answer:"]
    rows = [Question(index, IMAGE, text) for index, text in enumerate(questions)]
    predict(model, rows, tmp_path / "answers.jsonl")
    failed, answered = read_json_lines(tmp_path / "answers.jsonl")
    assert "not taught 'Why?'" in failed["error"]
    assert (answered["question"], answered.get("error")) == (questions[1], None)
    response = post_question(start_server(model), IMAGE.read_bytes(), "Why?")
    assert (response.status_code, response.json()["detail"]) == (422, failed["error"])


def test_load_by_hub_name_downloads_once(connected_hub, model_directory):  # noqa: F811
    expected = answerme_jax.load(model_directory).settings
    assert answerme_jax.load(HUB_NAME).settings == expected
    connected_hub.request_paths.clear()
    assert answerme_jax.load(HUB_NAME).questions == ("What color?",)
    with pytest.raises(InputError, match="unknown model 'tests/missing'"):
        answerme_jax.load("tests/missing")
    assert not connected_hub.request_paths
    with pytest.raises(InputError, match="cannot download no/such"):
        answerme_jax.load("no/such")


@pytest.mark.slow
def test_export_and_ask_without_train_extra_succeed(hub, tmp_path):  # noqa: F811
    program = f"""
import sys
from answerme_jax.core.errors import _MODULES_BY_EXTRA
sys.modules.update(dict.fromkeys([*_MODULES_BY_EXTRA["train"], "optax", "torch"]))
from answerme_jax.cli.main import main
assert main(["export", "{FIXTURES / "run"}", "--out=exported"]) == 0
assert main(["ask", "{IMAGE}", "What color?", "--model=exported"]) == 0
assert main(["ask", "{IMAGE}", "Why?", "--model={HUB_NAME}"]) == 2
"""
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (0, ["exported", "red"]), result.stderr
    assert "not taught 'Why?'" in result.stderr


def test_restore_item_of_export_has_train_state_shardings(model_directory):
    """These are the calls with which `train --init` reads its initial checkpoint."""
    checkpoint = find_checkpoint(str(model_directory))
    network = AnswerMeNetwork(CheckpointMetadata.read(checkpoint).config)
    shapes = Trainer(network, OptimizerConfig(), Partitioning()).get_state_shapes().variables
    variables = restore_item(checkpoint / "variables", shapes)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, variables, shapes))
    actual = flatten_dict(jax.device_get(variables), sep=".")
    np.testing.assert_equal(actual, load_file(model_directory / "model.safetensors"))


def test_export_over_earlier_export_replaces_only_unedited_card(export_copy, capsys):
    command = ["export", str(FIXTURES / "run"), f"--out={export_copy}"]
    card_path = export_copy / "README.md"
    assert main(command) == 0
    assert "step 60 " in card_path.read_text()
    assert "questions" not in json.loads((export_copy / "config.json").read_text())
    card_path.write_text(edited_card := card_path.read_text() + "License: MIT\n")
    assert main(command) == 0
    assert card_path.read_text() == edited_card
    assert "has been edited" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("run", "out", "expected"),
    [
        (FIXTURES / "run", ".", "contains unrelated files, such as notes.txt"),
        (FIXTURES / "run", "notes.txt", "notes.txt is not a directory"),
        ("missing", "exported", "missing contains no Answer-Me checkpoint"),
    ],
)
def test_export_with_invalid_path_writes_nothing(run, out, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("notes")
    assert main(["export", str(run), f"--out={out}"]) == 2
    assert expected in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("notes.txt")]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "t5"}, "has model_type 't5'"),
        ({"format_version": 2}, "requires a newer answerme-jax"),
        ({"model": {}}, "config.json is invalid"),
        ({"questions": "Why?"}, "must be a list of strings"),
    ],
)
def test_load_with_invalid_config_names_cause(export_copy, changes, expected):
    path = export_copy / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=expected):
        answerme_jax.load(export_copy)


def test_load_with_damaged_files_names_cause(export_copy):
    path = export_copy / "model.safetensors"
    tensors = load_file(path)
    del tensors["params.order.weight"]
    save_file(tensors, path)
    with pytest.raises(InputError, match=r"missing tensors: params\.order\.weight"):
        answerme_jax.load(export_copy)
    (export_copy / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="invalid vocabulary file"):
        answerme_jax.load(export_copy)
    path.unlink()
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        answerme_jax.load(export_copy)


@pytest.mark.parametrize("calibration", [{"slope": 1}, {"slope": "high", "intercept": 0}, [1, 0]])
def test_load_with_invalid_calibration_is_rejected(export_copy, calibration):
    path = export_copy / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"calibration": calibration}))
    with pytest.raises(InputError, match="calibration must have a numeric slope and intercept"):
        answerme_jax.load(export_copy)
