import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import answerme_jax
from answerme_jax import Answer
from answerme_jax.cli.main import main
from pnp import PnpVqa

RUN_WITHOUT_JAX = (
    "import sys, runpy; sys.modules['jax'] = None; "
    "runpy.run_module('answerme_jax', run_name='__main__')"
)


class EchoModel:
    """An `Explainer` that answers with the question, and truncates the answer to `long?`."""

    patch_grid_size = 2

    def ask(self, image, question, choices):
        return Answer(question, question, 1.0, truncated=question == "long?")

    def ask_many(self, queries):
        return (self.ask(*query) for query in queries)

    def compute_relevance(self, image, question):
        return np.full((2, 2), 0.25)

    def score_captions(self, answer):
        return []


@pytest.fixture
def echo_model(monkeypatch):
    monkeypatch.setattr("answerme_jax.cli.ask.load_model", lambda _: EchoModel())


@pytest.fixture
def run_ask(tiny_options, coffee, capsys):
    """Returns a function that runs `answerme ask` with tiny models and returns its output lines."""

    def run_ask(*arguments):
        options = [f"--{name}={value}" for name, value in tiny_options.items()]
        assert main(["ask", str(coffee), *options, "--captions=3", *map(str, arguments)]) == 0
        return capsys.readouterr().out.splitlines()

    return run_ask


def set_stdin(monkeypatch, content):
    stdin = io.TextIOWrapper(io.BytesIO(content), encoding="cp1252", newline="\n")
    monkeypatch.setattr(sys, "stdin", stdin)


@pytest.mark.slow
def test_ask_answers_match_library(run_ask, tiny_options, coffee):
    model = answerme_jax.load(**tiny_options, captions=3, seed=5)
    expected = [model.ask(coffee, question) for question in ("what?", "who?")]
    assert run_ask("what?", "--seed", 5, "who?") == [answer.answer for answer in expected]
    [line] = run_ask("what?", "--seed=5", "--json")
    assert json.loads(line) == expected[0].to_json()
    assert {"question", "answer", "confidence", "captions"} <= json.loads(line).keys()


def test_ask_without_question_arguments_reads_stdin(run_ask, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("what?\r\n\n who?"))
    assert [json.loads(line)["question"] for line in run_ask("--json")] == ["what?", "who?"]


def test_ask_with_choices_prints_most_likely_choice(run_ask, tiny_options, coffee):
    model = answerme_jax.load(**tiny_options, captions=3)
    expected = model.ask(coffee, "what?", ["red cup", "007"]).log_likelihoods
    assert expected["red cup"] != expected["007"]
    [line] = run_ask("what?", "--choices", "red cup, 007", "--json")
    assert json.loads(line)["log_likelihoods"] == pytest.approx(expected)
    for choices in "red cup, 007", "007,red cup":
        assert run_ask("what?", "--choices", choices) == [max(expected, key=expected.get)]


def test_ask_with_relevance_samples_patches_in_bright_region(run_ask, tmp_path, monkeypatch):
    # The tiny model has a 6 x 6 grid. The region has 24 patches, since a caption uses at least 20.
    is_bright = np.zeros((6, 6), bool)
    is_bright[:, 2:] = True
    Image.fromarray(is_bright).resize((60, 60)).convert("L").save(tmp_path / "map.png")
    answers = []
    original_ask = PnpVqa.ask

    def record_answer(*args, **kwargs):
        answers.append(original_ask(*args, **kwargs))
        return answers[-1]

    monkeypatch.setattr(PnpVqa, "ask", record_answer)
    run_ask("what?", "--relevance", tmp_path / "map.png")
    run_ask("what?")
    with_map, without_map = (np.concatenate(answer.patches) for answer in answers)
    assert set(with_map) == set(np.flatnonzero(is_bright))
    assert not is_bright.flat[without_map].all()


@pytest.mark.parametrize("patches", ["guided", "all"])
def test_ask_with_heatmap_writes_one_file_per_question(run_ask, tmp_path, patches):
    run_ask("what?", "who?", "--heatmap", tmp_path / "map.png", "--patches", patches)
    first, second = (Image.open(tmp_path / name) for name in ("map.png", "map-2.png"))
    assert first.size == second.size == (600, 400)
    assert first.tobytes() != second.tobytes()


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp"])
def test_ask_heatmap_overwrites_only_heatmaps(echo_model, coffee, tmp_path, suffix):
    command = ["ask", str(coffee), "a?", "b?", "--heatmap", str(tmp_path / f"map{suffix}")]
    second_path = tmp_path / f"map-2{suffix}"
    assert main(command) == 0
    assert second_path.exists()
    assert main(command) == 0

    Image.new("RGB", (4, 4)).save(second_path)
    content = second_path.read_bytes()
    assert main(command) == 2
    assert second_path.read_bytes() == content


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["missing.jpg", "what?"], "missing.jpg: No such file"),
        (["truncated.jpg", "what?"], "truncated.jpg: corrupt"),
        ([".", "what?"], "answerme predict"),
        (["what?", "cup.jpg"], "pass IMAGE first"),
        (["missing.jpg", "x" * 2000], "missing.jpg: No such file"),
        (["cup.jpg", "What", "is", "this?"], 'in quotes: "What is this?"'),
        (["cup.jpg", "what?", " "], "question is empty"),
        (["cup.jpg", "x" * 2001], "limit is 2,000"),
        (["cup.jpg", "what?", "--model", "huge"], "unknown model 'huge'"),
        (["cup.jpg", "what?", "--captions", "-1"], "captions must be"),
        (["cup.jpg", "what?", "--seed", "-1"], "seed must be"),
        (["cup.jpg", "what?", "--patches", "some"], "--patches"),
        (["cup.jpg", "what?", "--choices", "a,,b"], "choice is empty"),
        (["cup.jpg", "what?", "--second-image", "cup.jpg"], "takes one image"),
        (["cup.jpg", "what?", "--model=.", "--relevance=cup.jpg"], "--relevance requires PNP-VQA"),
        (["cup.jpg", "what?", "--heatmap", "cup.jpg"], "also an input"),
        (["cup.jpg", "what?", "--heatmap", "map.gif"], "--heatmap must end in"),
        (["cup.jpg", "what?", "--heatmap", "missing/map.png"], "directory missing does not exist"),
    ],
)
@pytest.mark.slow
def test_ask_invalid_input_prints_one_line_without_jax(
    tmp_path, coffee, arguments, expected_message
):
    shutil.copy(coffee, tmp_path / "cup.jpg")
    (tmp_path / "truncated.jpg").write_bytes(coffee.read_bytes()[:5000])
    command = [sys.executable, "-c", RUN_WITHOUT_JAX, "ask", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert expected_message in line


def test_ask_stdin_with_byte_order_marks_strips_them(echo_model, coffee, monkeypatch, capsys):
    set_stdin(monkeypatch, "\ufeffcafé?\r\n\ufeff\nwho?\rwhy?".encode())
    assert main(["ask", str(coffee)]) == 0
    assert capsys.readouterr().out == "café?\nwho?\nwhy?\n"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [("who?".encode("utf-16-le"), "UTF-16"), (b"{\\rtf1", "RTF"), (b"a" * 2**24, "limit")],
    ids=["utf-16", "rtf", "long_line"],
)
def test_ask_invalid_stdin_is_rejected_before_loading(
    coffee, monkeypatch, capsys, content, expected_message
):
    monkeypatch.setattr("answerme_jax.cli.ask.load_model", lambda _: pytest.fail("loaded"))
    set_stdin(monkeypatch, content)
    assert main(["ask", str(coffee)]) == 2
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "expected"), [("ascii", b"caf\\xe9 \\u732b?"), ("cp1252", b"caf\xe9 \\u732b?")]
)
def test_ask_unencodable_answer_is_escaped(echo_model, coffee, monkeypatch, encoding, expected):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    monkeypatch.setattr(sys, "stdout", stdout)
    assert main(["ask", str(coffee), "café 猫?"]) == 0
    assert stdout.buffer.getvalue().splitlines() == [expected]


def test_ask_truncated_answer_is_reported_on_stderr(echo_model, coffee, capsys):
    assert main(["ask", str(coffee), "short?", "long?"]) == 0
    output = capsys.readouterr()
    assert output.out == "short?\nlong?\n"
    [line] = output.err.splitlines()
    assert "'long?' was truncated" in line


@pytest.mark.parametrize("relevance", [np.eye(2) / 2, None])
def test_ask_heatmap_model_without_captions_uses_relevance_of_answer(
    monkeypatch, coffee, tmp_path, capsys, relevance
):
    class HeatmapModel:
        def ask(self, image, question, choices):
            return Answer(question, "coffee", 0.5, relevance=relevance)

    monkeypatch.setattr("answerme_jax.cli.ask.load_model", lambda _: HeatmapModel())
    status = main(["ask", str(coffee), "what?", "--json", f"--heatmap={tmp_path / 'h.png'}"])
    expected = {"question": "what?", "answer": "coffee", "confidence": 0.5}
    assert json.loads(capsys.readouterr().out) == expected
    assert (status, (tmp_path / "h.png").exists()) == (
        (2, False) if relevance is None else (0, True)
    )


@pytest.mark.parametrize("choices", ["tea|coffee", "tea coffee", "tea,tea"])
def test_ask_single_choice_is_reported_on_stderr(echo_model, coffee, capsys, choices):
    assert main(["ask", str(coffee), "what?", "--choices", "tea,coffee"]) == 0
    assert capsys.readouterr().err == ""
    assert main(["ask", str(coffee), "what?", "--choices", choices]) == 0
    assert "only one choice" in capsys.readouterr().err
