"""Merges the teacher's answers into an editable CSV table, keeping the user's changes."""

import codecs
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from answerme_jax.core.filesystem import write_atomically
from answerme_jax.core.hashing import hash_json
from answerme_jax.core.progress import log_message, show_progress
from answerme_jax.core.questions.csv_records import unescape_cell
from answerme_jax.core.questions.image_directory import DirectoryQuestions
from answerme_jax.core.questions.readers import read_questions
from answerme_jax.core.questions.records import RawRecord, read_records
from answerme_jax.core.questions.types import Question
from answerme_jax.distillation.history import History
from answerme_jax.distillation.pseudo_labels import (
    find_by_suffix,
    get_relative_path,
    needs_unescaping,
    parse_label,
)
from answerme_jax.distillation.teacher import TeacherAnswer
from answerme_jax.evaluation.prediction_files import CsvFormat

TABLE_FILE = "model-labelled.csv"
_BACKUP_FILE = "model-labelled.previous.csv"
_COLUMNS = ("question_id", "image", "question", "answer", "confidence", "choices")


class TableRow(NamedTuple):
    """A row of the table.

    Attributes:
        label: It has the current path of the image, and the `image` field as `image_name`.
        name: The image's present or former name in the image directory, or "" if it has none.
    """

    label: Question
    name: str

    @property
    def key(self) -> str:
        return hash_label_key(self.name, self.label)


def hash_label_key(image_name: str, question: Question) -> str:
    """Returns the identity of a row, which unlike its id is independent of the other questions."""
    return hash_json([image_name, question.question.split(), sorted(question.choices)])


def update_table(
    path: Path, questions: DirectoryQuestions, answers: Sequence[TeacherAnswer], history: History
) -> list[Question]:
    """Adds the new `answers` to the table and to `history`, and returns the current labels.

    A row that the user has corrected or deleted stays so, unless its image's pixels have changed.
    The rows of a removed image or question stay in the table, but are not returned.
    """
    answers_by_key = {
        hash_label_key(answer.question.image_name, answer.question): answer
        for answer in answers
        if answer.record["answer"].strip()
    }
    digests = {
        key: history.get_pixel_digest(answer.question)
        for key, answer in show_progress(answers_by_key.items(), desc="Comparing", unit="row")
    }
    is_new_table = not path.exists()
    rows = [] if is_new_table else read_table(path, questions)
    previous_digests = {} if is_new_table else history.labeled_digests
    changed_keys = {
        key for key in digests if previous_digests.get(key, digests[key]) != digests[key]
    }
    missing_keys = digests.keys() - previous_digests.keys() - {row.key for row in rows}
    if is_new_table or changed_keys or missing_keys:
        _write_table(path, rows, answers_by_key, changed_keys | missing_keys)
        rows = read_table(path, questions) if answers_by_key else []
    history.labeled_digests |= digests
    if changed_keys:
        log_message(f"{path}: replaced {len(changed_keys):,} label(s) whose image has changed")

    obsolete_keys = history.labeled_digests.keys() - digests.keys()
    return [row.label for row in rows if row.label.answers and row.key not in obsolete_keys]


def read_table(path: Path, questions: DirectoryQuestions) -> list[TableRow]:
    """Returns every row. Its `image` field is stale after a move, so its id takes precedence."""
    images_by_name = {question.image_name: Path(str(question.image)) for question in questions}
    names_by_path = {image.resolve(): name for name, image in images_by_name.items()}
    is_escaped = needs_unescaping(path)

    def find_name(row: Question) -> str:
        if not isinstance(row.image, Path):
            return ""
        question_id = unescape_cell(str(row.question_id)) if is_escaped else str(row.question_id)
        for name in (question_id[: match.start()] for match in re.finditer("#", question_id)):
            if images_by_name.get(name, Path(name)).name == row.image.name:
                return name
        if row.image.is_file():  # A row that the user added may name any image.
            return names_by_path.get(row.image.resolve(), "")
        return find_by_suffix(row.image, images_by_name.__contains__) or ""

    rows = []
    for row in read_questions(path):
        name = find_name(row)
        label = replace(parse_label(row, is_escaped), image=images_by_name.get(name, row.image))
        rows.append(TableRow(label, name))
    return rows


def _write_table(
    path: Path, rows: list[TableRow], answers_by_key: dict[str, TeacherAnswer], new_keys: set[str]
) -> None:
    """Writes `rows` with their current ids and paths, followed by the answers in `new_keys`."""
    unwritten_answers = dict(answers_by_key)
    used_ids = {answer.question.question_id for answer in answers_by_key.values()}
    unescape: Callable[[str], str] = unescape_cell if rows and needs_unescaping(path) else str
    records = []
    for row, (_, cells) in zip(rows, read_records(path, _COLUMNS) if rows else (), strict=True):
        if row.key in new_keys:
            continue
        record: RawRecord = {name: unescape(cell) for name, cell in cells.items() if name}
        with suppress(KeyError, ValueError):
            record["confidence"] = float(record["confidence"])
        if row.name:
            record["image"] = get_relative_path(row.label, path.parent)
        if answer := unwritten_answers.pop(row.key, None):
            record["question_id"] = answer.question.question_id
        elif record.get("question_id"):
            while record["question_id"] in used_ids:  # Another question now has this id.
                record["question_id"] += "-old"
            used_ids.add(record["question_id"])
        records.append(record)
    records += [
        _format_answer(answer, path.parent)
        for key, answer in unwritten_answers.items()
        if key in new_keys
    ]

    columns = dict.fromkeys([*_COLUMNS, *(name for record in records for name in record)])
    file_format = CsvFormat(",", tuple(columns))
    header = file_format.header
    if len(columns) > len(_COLUMNS):  # The names of the user's columns may need quotes.
        header = codecs.BOM_UTF8 + file_format.encode_cells(columns)
    if path.exists():
        write_atomically(path.with_name(_BACKUP_FILE), path.read_bytes())
    if records:
        write_atomically(path, [header, *map(file_format.encode, records)])


def _format_answer(answer: TeacherAnswer, directory: Path) -> RawRecord:
    question = answer.question
    return {
        "question_id": question.question_id,
        "image": get_relative_path(question, directory),
        "question": question.question,
        "answer": answer.record["answer"],
        "confidence": round(answer.record["confidence"], 3),
        "choices": json.dumps(question.choices, ensure_ascii=False) if question.choices else "",
    }
