"""Measures a student's accuracy against true answers, beside an image-blind baseline.

    python -m benchmarks.student IMAGES QUESTIONS.jsonl --out DIR [--steps N]

QUESTIONS.jsonl has questions of the forms "Is there a dog?" and "How many dogs are there?", with
true answers, about other images than those in IMAGES. Only its wording is used for teaching.

`blip-vqa` is asked whether each object is in each of IMAGES. About 90% of those answers are "no",
which would waste most of a CPU's train steps. So the student gets the images with an object and
equally many without it, each with the teacher's count too. The baseline answers each question with
the teacher's most frequent answer. Run the command again to resume.
"""

import json
import resource
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # For `python benchmarks/NAME.py`.

import answerme_jax
from answerme_jax.core.filesystem import write_atomically
from answerme_jax.core.metrics.vqa import normalize_answer
from answerme_jax.core.questions.readers import read_questions
from benchmarks.timing import get_peak_memory_gib, make_parser, measure_seconds, run_in_subprocess
from pnp.question_parsing import build_presence_question, parse_question


def group_by_object(questions):
    """Returns the counting questions of each presence question."""
    groups = defaultdict(list)
    for text in sorted(set(questions)):
        if counted_phrase := parse_question(text).counted_phrase:
            groups[build_presence_question(counted_phrase).text].append(text)
        else:
            groups.setdefault(text, [])
    return groups


def read_lines(path):
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


def write_lines(path, rows):
    write_atomically(path, "".join(f"{json.dumps(row)}\n" for row in rows))


def label_images(image_paths, groups, label_directory):
    """Writes one file per image, with the teacher's answers and which of them to train on."""
    teacher = None
    yes_surplus = Counter()  # Among the selected answers to each presence question.

    def ask_teacher(image, questions):
        nonlocal teacher
        teacher = teacher or answerme_jax.load("blip-vqa")
        answers = teacher.ask_many((image, question) for question in questions)
        return {answer.question: answer.answer for answer in answers}

    for image in image_paths:
        path = label_directory / f"{image.name}.jsonl"
        if not path.exists():
            answers = ask_teacher(image, groups)
            selected = [text for text in groups if answers[text] == "yes" or yes_surplus[text] > 0]
            counts = ask_teacher(image, [count for text in selected for count in groups[text]])
            row = {"image": str(image.absolute())}
            write_lines(
                path,
                (
                    row | {"question": text, "answer": answer, "selected": is_selected}
                    for text, answer in (answers | counts).items()
                    for is_selected in [text in selected or text in counts]
                ),
            )
        for row in read_lines(path):
            if row["selected"] and row["question"] in groups:
                yes_surplus[row["question"]] += 1 if row["answer"] == "yes" else -1


def compute_majority_answers(labels, groups):
    """A count is 0 unless its object is present in most images."""
    counts = defaultdict(Counter)
    for row in labels:
        counts[row["question"]][normalize_answer(row["answer"])] += 1
    answers = {text: counter.most_common(1)[0][0] for text, counter in counts.items()}
    absent_objects = [text for text in groups if answers[text] != "yes"]
    return answers | {count: "0" for text in absent_objects for count in groups[text]}


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "answerme_jax", *map(str, arguments)], check=True)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, help="default: that of `answerme teach`")
    args = parser.parse_args()
    rows = list(read_questions(args.questions))
    groups = group_by_object(row.question for row in rows)
    label_directory = args.out / "teacher"
    run_in_subprocess(label_images, sorted(args.images.iterdir()), groups, label_directory)

    labels = [row for path in sorted(label_directory.glob("*.jsonl")) for row in read_lines(path)]
    majority_answers = compute_majority_answers(labels, groups)
    labels_path, baseline_path = args.out / "model-labelled.jsonl", args.out / "baseline.jsonl"
    questions = {row.question for row in rows}
    selected_labels = [row for row in labels if row.pop("selected")]
    write_lines(labels_path, [row for row in selected_labels if row["question"] in questions])
    write_lines(
        baseline_path,
        ({"question_id": r.question_id, "answer": majority_answers[r.question]} for r in rows),
    )
    student = args.out / "student"
    predictions_path = args.out / f"student-{args.steps or 'default'}.jsonl"
    step_arguments = ["--steps", args.steps] if args.steps else []
    teach_arguments = ["teach", "--labels", labels_path, "--out", student, *step_arguments]
    print(f"teach: {measure_seconds(run_command, *teach_arguments):.0f} s")
    print(f"peak memory: {get_peak_memory_gib(resource.RUSAGE_CHILDREN):.1f} GiB", flush=True)
    run_command("predict", args.questions, "--model", student, "--out", predictions_path)
    run_command("score", predictions_path, args.questions, "--against", baseline_path)


if __name__ == "__main__":
    main()
