import json

import pytest

from answerme_jax.cli.main import main
from answerme_jax.core.metrics import METRICS
from tests.support.fake_model import write_json_lines


@pytest.fixture
def run_score(tmp_path, capsys):
    """Returns a function that runs `answerme score` on references and answers by question id.

    A list of references is written as JSON Lines. The function returns the parsed summary with
    `--json`, and otherwise the printed text.
    """

    def run_score(references, answers, *options):
        path = tmp_path / "references.json"
        if isinstance(references, list):
            write_json_lines(path, references)
        else:
            path.write_text(json.dumps(references))
        lines = [
            {"question_id": key} | (value if isinstance(value, dict) else {"answer": value})
            for key, value in answers.items()
        ]
        predictions = write_json_lines(tmp_path / "predictions.jsonl", lines)
        status = main(["score", str(predictions), str(path), *map(str, options)])
        output = capsys.readouterr()
        if status:
            assert (status, output.out) == (2, "")
            return output.err
        return json.loads(output.out) if "--json" in options else output.out + output.err

    return run_score


def make_vqa_annotation(question_id, answer_type, answers, **extra_fields):
    return {
        "question_id": question_id,
        "image_id": 1,
        "answer_type": answer_type,
        "answers": [{"answer": answer, **extra_fields} for answer in answers],
    }


def make_gqa_record(answer, balanced=True):
    return {"imageId": "n1", "answer": answer, "isBalanced": balanced}


def test_score_vqa_annotations_reports_accuracy_per_answer_type(run_score):
    annotations = [
        make_vqa_annotation(10, "yes/no", ["yes"] * 10),
        make_vqa_annotation(11, "number", ["2"] * 2 + ["3"] * 8),
        make_vqa_annotation(12, "number", ["1"] * 10),
        make_vqa_annotation(13, "other", ["red"] * 10),
    ]
    answers = {"10": "yes", 11: "Two.", 12: {"error": "broken"}, 99: "unknown id"}
    summary = run_score({"annotations": annotations}, answers, "--json")
    assert [summary[key] for key in ("metric", "count", "missing", "unknown")] == ["vqa", 4, 2, 1]
    assert summary["interval"][0] < summary["accuracy"] == pytest.approx(40)
    assert summary["scores"]["accuracy/number"]["value"] == pytest.approx(30)
    assert "accuracy/yes/no  100.00" in run_score({"annotations": annotations}, answers)


def test_score_okvqa_reports_which_answers_are_stemmed(run_score):
    references = {
        "annotations": [make_vqa_annotation(5, "other", ["surf"] * 10, raw_answer="surfing")]
    }
    summary = run_score(references, {5: "surfing"}, "--json")
    assert (summary["accuracy"], summary["stemmed"]) == (
        0,
        {"predictions": False, "references": True},
    )
    output = run_score(references, {5: "surfing"}, "--metric", "okvqa-stemmed")
    assert "100.00" in output
    assert "Stemmed: predictions and references" in output


def test_score_gqa_scores_balanced_questions_and_submits_all(run_score, tmp_path):
    references = {
        "007": make_gqa_record("man"),
        "08": make_gqa_record("man"),
        "9": make_gqa_record("no", balanced=False),
    }
    submission_path = tmp_path / "submission.json"
    summary = run_score(
        references, {"007": "man", "08": "woman"}, "--json", "--submission", submission_path
    )
    assert (summary["accuracy"], summary["count"], summary["unscored"]) == (50, 2, 1)
    assert json.loads(submission_path.read_text()) == [
        {"questionId": key, "prediction": answer}
        for key, answer in [("007", "man"), ("08", "woman"), ("9", "")]
    ]
    assert (
        run_score(references, {"08": "man"}, "--json", "--against", submission_path)["against"][
            "accuracy"
        ]
        == 50
    )


def test_score_unlabeled_split_writes_submission_with_integer_ids(run_score, tmp_path):
    references = {"questions": [{"question_id": i, "image_id": 1, "question": "?"} for i in (1, 2)]}
    assert "annotations file" in run_score(references, {"1": "yes"})
    assert "1 with no prediction" in run_score(
        references, {"1": "yes"}, "--submission", tmp_path / "s.json"
    )
    assert json.loads((tmp_path / "s.json").read_text()) == [
        {"question_id": 1, "answer": "yes"},
        {"question_id": 2, "answer": ""},
    ]


def test_score_nlvr2_reports_consistency_and_writes_submission(run_score, tmp_path):
    answers = {"dev-1-0-0": "true", "dev-1-1-0": "false", "dev-1-0-1": "true", "dev-1-1-1": "true"}
    references = [{"identifier": key, "sentence": "s", "label": "True"} for key in answers]
    summary = run_score(references, answers, "--json", "--submission", tmp_path / "s.csv")
    assert (summary["accuracy"], summary["scores"]["consistency"]["value"]) == (75, 50)
    assert (tmp_path / "s.csv").read_text().split()[:2] == ["dev-1-0-0,True", "dev-1-1-0,False"]
    assert (
        run_score(references, answers, "--json", "--against", tmp_path / "s.csv")["difference"] == 0
    )


def test_score_snli_ve_accepts_label_synonyms(run_score):
    references = [
        {"Flickr30K_ID": "1", "pairID": label, "sentence2": "s", "gold_label": label}
        for label in ("entailment", "contradiction", "neutral", "-")
    ]
    answers = {"entailment": "true", "contradiction": "contradiction", "neutral": "false"}
    assert run_score(references, answers, "--json")["accuracy"] == 50


def test_score_against_baseline_reports_paired_difference(run_score, tmp_path):
    references = [{"answer": "yes"}] * 100
    baseline = [{"question_id": i, "answer": "yes" if i <= 50 else "no"} for i in range(1, 101)]
    answers = {i: "Yes" if i <= 60 else "no" for i in range(1, 101)}
    against = write_json_lines(tmp_path / "baseline.jsonl", baseline)
    summary = run_score(references, answers, "--json", "--against", against)
    assert summary["difference"] == pytest.approx(10)
    assert summary["difference_interval"][0] > 0  # Although the unpaired intervals overlap.
    assert summary["interval"][0] < summary["against"]["interval"][1]
    low, high = summary["difference_interval"]
    assert f"+10.00 (+{low:.2f} to +{high:.2f})" in run_score(
        references, answers, "--against", against
    )


@pytest.mark.parametrize("is_baseline_truncated", [True, False])
def test_score_against_truncated_copy_has_no_difference(run_score, tmp_path, is_baseline_truncated):
    references = [{"answer": "yes", "answer_type": "early" if i < 4 else "late"} for i in range(10)]
    complete = {i: "yes" if i > 1 else "no" for i in range(1, 11)}
    truncated = {i: complete[i] for i in range(1, 5)}
    answers, baseline = (complete, truncated) if is_baseline_truncated else (truncated, complete)
    rows = [{"question_id": i, "answer": answer} for i, answer in baseline.items()]
    against = write_json_lines(tmp_path / "baseline.jsonl", rows)

    summary = run_score(references, answers, "--json", "--against", against)
    assert (summary["difference"], summary["compared"]) == (0, 4)
    assert summary["compared_accuracy"] == {"predictions": 75, "against": 75}
    assert {name: d["count"] for name, d in summary["differences"].items()} == {
        "accuracy": 4,
        "accuracy/early": 4,
    }
    missing = [0, 6] if is_baseline_truncated else [6, 0]
    assert [summary["missing"], summary["against"]["missing"]] == missing
    text = run_score(references, answers, "--against", against)
    assert "{} in PREDICTIONS, {} in the --against file".format(*missing) in text
    assert "4 of 10 questions that both files answer" in text


def test_score_against_incomplete_submission_has_no_difference(run_score, tmp_path):
    references = [{"answer": "yes"}] * 3
    path = tmp_path / "submission.json"
    assert "incomplete: 2 of 3 questions" in run_score(references, {1: "yes"}, "--submission", path)
    summary = run_score(references, dict.fromkeys([1, 2, 3], "yes"), "--json", "--against", path)
    assert (summary["difference"], summary["against"]["missing"]) == (0, 2)
    assert "answers no question" in run_score(references, {2: "yes"}, "--against", path)


def test_score_hit_rate_excludes_yes_no_questions(run_score):
    answers = {i: {"answer": "x", "captions": ["a man with no hat"]} for i in (1, 2, 3, 4)}
    references = [{"answer": answer} for answer in ("man", "dog", "No", "yes")]
    scores = run_score(references, answers, "--json", "--metric", "hit_rate")["scores"]
    assert (scores["hit_rate"]["value"], scores["hit_rate"]["count"]) == (50, 2)
    assert scores["accuracy"]["count"] == 4
    assert "only yes/no" in run_score(references[2:], answers, "--metric", "hit_rate")


@pytest.mark.parametrize(
    ("prediction", "accuracy"),
    [
        ({"answer": "tea", "prediction": "soup"}, 0),
        ({"answer": "tea", "prediction": None}, 0),
        ({"answer": "soup", "prediction": "tea"}, 100),
        ({"answer": "['tea']"}, 100),
        ({"answer": ["tea"]}, 100),
        ({"answer": "['tea' 'milk']", "prediction": "np.str_('tea')"}, 100),
        ({"answer": "['tea']", "stamp": "v2:a:b"}, 0),
    ],
)
def test_score_prediction_columns_give_expected_accuracy(run_score, prediction, accuracy):
    assert run_score([{"answer": "tea"}], {1: prediction}, "--json")["accuracy"] == accuracy


def test_score_hit_rate_matches_complete_words_in_captions(run_score):
    answers = {
        1: {"answer": "", "captions": ["a hat", "A man"]},
        2: {"answer": "", "captions": ["a hat", "woman"]},
    }
    summary = run_score([{"answer": "man"}] * 2, answers, "--json", "--metric", "hit_rate")
    assert summary["scores"]["hit_rate"]["value"] == 50


@pytest.mark.parametrize(
    ("answers", "options", "expected_message"),
    [
        ({"a": "x"}, ["--metric", "f2"], "unknown metric 'f2'"),
        ({"a": "x"}, ["--metric", "vqa"], "row 1: VQA accuracy needs several"),
        ({"a": "x"}, ["--metric", "hit_rate"], "needs `captions`"),
        ({"a": "x"}, ["--submission", "s.json"], "requires integer ids"),
        ({"a": "x"}, ["--submission", "predictions.jsonl"], "also an input"),
        ({"b": "x"}, [], "none of its ids"),
        ({"a": {"answers": []}}, [], "row 1: no `answer`"),
        ({"a": "['x' 'y']"}, [], "row 1: `answer` is a list of 2 items"),
        ({1: "x", "1": "y"}, [], "row 2: duplicate id 1"),
    ],
)
def test_score_invalid_input_names_cause(
    run_score, tmp_path, monkeypatch, answers, options, expected_message
):
    monkeypatch.chdir(tmp_path)
    assert expected_message in run_score([{"question_id": "a", "answer": "x"}], answers, *options)


def test_score_help_lists_every_metric(capsys):
    with pytest.raises(SystemExit):
        main(["score", "--help"])
    output = capsys.readouterr().out
    assert [name for name in METRICS if name not in output] == []


@pytest.mark.parametrize(("count", "expected"), [(1, "1 question,"), (1000, "1,000 questions,")])
def test_score_question_count_agrees_with_noun(run_score, count, expected):
    references = [{"question_id": index, "answer": "yes"} for index in range(count)]
    assert expected in run_score(references, {0: "yes"})
