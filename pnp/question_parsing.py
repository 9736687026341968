"""Classifies and rewrites English questions with regular expressions."""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from answerme_jax.core.answerer import MAX_QUESTION_CHARACTERS
from answerme_jax.core.errors import InputError, quote_input
from pnp.questions.description_requests import is_description_request
from pnp.questions.either_or import EitherOr, parse_either_or
from pnp.questions.extraction import extract_sentences
from pnp.questions.grammar import AUXILIARY, IMAGE, INTERROGATIVE, PREPOSITION, QUESTION_START
from pnp.questions.inflection import is_plural_noun
from pnp.questions.inflection import singularize_phrase as singularize_phrase
from pnp.questions.validation import find_rejection_reason

_BE = r"(?P<be>is|are|was|were)"
_SUBJECT = r"(?P<subject>(?:the|this|that|these|those|his|her|their) .+?|he|she|they|it)"
# A noun phrase extends to the first word that can start its predicate.
_NOUN_PHRASE = (
    rf"(?P<noun>.+?)(?= (?:{AUXILIARY}|{PREPOSITION}|shown|pictured|visible|total|there)\b|$)"
)
_FILLER_PHRASE = re.compile(
    r"( (shown|seen|pictured|depicted))?( (in|of) (the|this) (picture|photo|photograph|image|scene)"
    r"| here| or not$)\b|^(can|could|do) you (guess|tell|name|know|identify)( me)? "
)
_COUNT_QUESTION = re.compile(
    rf"(?:how many|(?:what is the )?(?:total )?number of(?! (?:the|this|that) )) {_NOUN_PHRASE}"
)
_COUNTED_PHRASE_PREFIX = re.compile(r"^(?:(?:of|the|these|those|total|different) )+")
_COLOR_QUESTION = re.compile(
    r"\b(?:what|which) (?:(?:main|primary|dominant|two|three) )?colou?rs?\b(?!-)"
    r"|^(?:(?:what(?: is| are| was|'s)|name|identify|describe) )?(?:the )?"
    r"(?:(?:main|primary|(?:pre)?dominant) )?colou?rs?(?: (?:of|on|in)\b|$)"
    r"|^what(?: is|'s) the \w+(?:'s)? colou?r$"
)
# "Are there any cats or dogs?" asks whether either is present, not which.
_EXISTENCE_QUESTION = re.compile(
    r"(?:is there|are there|do you see) (?:any|either|\w+ or (?:more|fewer))\b"
)
_QUESTION_START = re.compile(QUESTION_START)
_INTRODUCTORY_CLAUSE = re.compile(
    rf"in {IMAGE} (?={QUESTION_START})|(?!{QUESTION_START})[^,:]+[,:] (?={QUESTION_START})"
)
_FIRST_PERSON_PRONOUN = re.compile(r"(?<![\w.'-])i(?![\w-]|\.\w)")
# LAVIS's `blip_question` processor deletes these characters, and keeps "?", "," and "'".
_PUBLISHED_DELETIONS = str.maketrans("", "", '.!"()*#:;~')

# Pairs of a question pattern and a caption prefix template. The first match applies.
_PREFIX_RULES = [
    (re.compile(pattern), template)
    for pattern, template in [
        (rf"what colou?rs? {_BE} (?P<noun>.+)", r"the color of \g<noun> is"),
        (rf"what {_BE} the colou?rs? of (?P<noun>.+)", r"the color of \g<noun> is"),
        (rf"what colou?r(?: of)? {_NOUN_PHRASE}", r"the color of the \g<noun> is"),
        (_COUNT_QUESTION.pattern, "there are"),
        (rf"what {_BE} {_SUBJECT} doing", r"\g<subject> \g<be>"),
        (
            rf"(?:what|where|who)\b.*? {_BE} {_SUBJECT} (?P<predicate>"
            rf"\w+ing(?: \w+){{0,2}}|made (?:of|from)|used for|called|for|{PREPOSITION})$",
            r"\g<subject> \g<be> \g<predicate>",
        ),
        (
            rf"(?:what|which|name the) (?:kind|type|sort|breed|species|style)s? of {_NOUN_PHRASE}",
            r"this \g<noun> is a",
        ),
        (rf"(?:what|where|who|how) {_BE} {_SUBJECT}$", r"\g<subject> \g<be>"),
        (rf"(?:what|which) (?!of )(?P<noun>\w+(?: \w+)?) {AUXILIARY}\b", r"the \g<noun> is"),
        (rf"{_BE} (?P<subject>he|she|they|it|(?:the|these|those) \w+)\b", r"\g<subject> \g<be>"),
        (rf"{_BE} (?P<subject>this|that|there)\b", r"\g<subject> \g<be>"),
    ]
]


class QuestionType(StrEnum):
    """The kind of answer that a question requests."""

    DESCRIPTION = "description"
    YES_NO = "yes_no"
    COUNT = "count"
    COLOR = "color"
    EITHER_OR = "either_or"
    CHOICE = "choice"
    OPEN = "open"


class ParsedQuestion(NamedTuple):
    """A question in canonical form.

    Attributes:
        text: The question and its context, without prompt wrappers. It is lowercase except for the
            first letter and "I", and ends with "?".
        either_or: Set for EITHER_OR, and for a CHOICE question that names its two choices.
        counted_noun: The result of `extract_counted_noun`; "" for a non-counting question.
        counted_phrase: The counted noun with its modifiers, such as "brown dogs" or "slices of
            pizza". It is also "" if the question names no noun ("How many are there?").
        clause: The lowercase question without its context.
    """

    text: str
    type: QuestionType
    either_or: EitherOr | None = None
    counted_noun: str = ""
    counted_phrase: str = ""
    clause: str = ""


def parse_question(text: str, choices: Sequence[str] = ()) -> ParsedQuestion:
    """Finds the question in `text`, which may be a prompt with instructions, and classifies it.

    Args:
        choices: If not empty, the type is CHOICE, and `text` may be a statement or a phrase.

    Raises:
        InputError: If `text` is not in English, or is not a question.
    """
    sentences = extract_sentences(text, choices)
    question = " ".join(sentences)
    clause = _select_main_clause(sentences)
    reason = find_rejection_reason(question, text, has_choices=bool(choices))
    if reason and not is_description_request(clause):
        raise InputError(f"question {reason}; got {quote_input(text)}")
    parsed = _classify_clause(question, clause, choices)
    either_or = parsed.either_or and {
        option: _format_question(option_question)
        for option, option_question in parsed.either_or.items()
    }
    # The added question mark must not take a question past the limit on its length.
    text = _format_question(question)[-MAX_QUESTION_CHARACTERS:]
    return parsed._replace(text=text, either_or=either_or)


def classify_question(text: str, choices: Sequence[str] = ()) -> ParsedQuestion:
    """Classifies `text` without rewriting or rejecting it."""
    return _classify_clause(text, " ".join(text.lower().strip(" ?.!").split()), choices)


def _classify_clause(question: str, clause: str, choices: Sequence[str]) -> ParsedQuestion:
    """Returns the type of `clause`, the lowercase main clause of `question`."""
    counted_noun = extract_counted_noun(clause) if "many" in clause or "number" in clause else ""
    is_existence_question = not choices and bool(_EXISTENCE_QUESTION.match(clause))
    either_or = None
    if " or " in question.lower() and (choices or not (counted_noun or is_existence_question)):
        either_or = parse_either_or(question, choices)

    if choices:
        question_type = QuestionType.CHOICE
    elif counted_noun:
        question_type = QuestionType.COUNT
    elif either_or:
        question_type = QuestionType.EITHER_OR
    elif is_description_request(clause):
        question_type = QuestionType.DESCRIPTION
    elif is_existence_question or is_yes_no_question(clause):
        question_type = QuestionType.YES_NO
    elif "colo" in clause and _COLOR_QUESTION.search(clause):
        question_type = QuestionType.COLOR
    else:
        question_type = QuestionType.OPEN
    counted_phrase = _extract_counted_phrase(clause) if counted_noun else ""
    return ParsedQuestion(question, question_type, either_or, counted_noun, counted_phrase, clause)


def normalize_published_question(question: str) -> str:
    """Returns `question` as the authors' code passes it to the matcher and the reader.

    Unlike that code, this does not truncate to 50 words, and never returns an empty question.
    """
    return " ".join(question.lower().translate(_PUBLISHED_DELETIONS).split()) or question


def build_caption_prefix(question: str) -> str:
    """Returns the start of a caption that answers `question`, or "" if no rule matches.

    For example, "What is she holding?" gives "she is holding".
    """
    text = _simplify_question(question)
    for pattern, template in _PREFIX_RULES:
        if match := pattern.match(text):
            return match.expand(template)
    return ""


def build_statement(question: str) -> str:
    """Returns what a yes/no question asks, as a caption would say it.

    "Is there a dog?" gives "there is a dog", and "Is the man smiling?" gives "the man smiling".
    """
    text = _simplify_question(question)
    if match := re.fullmatch(rf"{_BE} (there|this|that|it|he|she|they|these|those)( .*)", text):
        return match.expand(r"\2 \1\3")
    return text.partition(" ")[2] or text


def build_presence_question(counted_phrase: str) -> ParsedQuestion:
    """Returns "Is there a brown dog?" for "brown dogs"."""
    phrase = singularize_phrase(counted_phrase)
    return classify_question(
        f"Is there {'an' if phrase[0] in 'aeiou' else 'a'} {phrase}?"
    )._replace(type=QuestionType.YES_NO, either_or=None)


def extract_counted_noun(question: str) -> str:
    """Returns "dogs" for "How many brown dogs are there?", and "" for a non-counting question."""
    match = _COUNT_QUESTION.match(_simplify_question(question))
    return match["noun"].partition(" of ")[0].split()[-1] if match else ""


def is_yes_no_question(question: str) -> bool:
    text = _simplify_question(question)
    # "Can you see what he holds?" and "Is it red or blue?" start with an auxiliary verb too.
    # Other interrogatives start a subordinate clause, as in "Is the man who is sitting happy?".
    is_open_ended = re.search(
        rf"\bor\b|^\w+ (you|anyone|someone) .*\b{INTERROGATIVE}\b|\bhow many\b"
        rf"|([,.?:;]| and| if so) {INTERROGATIVE}\b|\b{INTERROGATIVE}( \w+)?$"
        rf"|\b(what|where|why|how) {AUXILIARY}\b|^\w+ you (please|describe(?!.* as ))",
        text,
    )
    return bool(re.match(rf"{AUXILIARY}\b", text)) and not is_open_ended


def is_question_echo(question: str, answer: str) -> bool:
    """Returns whether `answer` only repeats the queried noun phrase.

    For example, "cake" is an echo of "What kind of cake is this?".
    """
    text = _simplify_question(question)
    match = re.search(rf"\b(?:what|which) (?!of |{AUXILIARY}\b){_NOUN_PHRASE}", text)
    if not match or " or " in text:
        return False
    answer_words = set(answer.split())
    return bool(answer_words) and answer_words <= set(match["noun"].split())


def _select_main_clause(sentences: Sequence[str]) -> str:
    """Returns the text from the last sentence that starts a question, without its introduction."""
    start = 0
    for index, sentence in enumerate(sentences[1:], 1):
        # Without punctuation, the boundary is a line break inside a sentence.
        is_new_sentence = not sentences[index - 1][-1].isalnum()
        if _QUESTION_START.match(sentence) and (
            is_new_sentence or not _QUESTION_START.match(sentences[start])
        ):
            start = index
    clause = " ".join(sentences[start:])
    introduction = _INTRODUCTORY_CLAUSE.match(clause)
    return clause[introduction.end() :] if introduction else clause


def _extract_counted_phrase(question: str) -> str:
    """Returns the counted noun phrase up to its plural head noun, with any "of" complement."""
    match = _COUNT_QUESTION.match(_simplify_question(question))
    if not match or _QUESTION_START.fullmatch(match["noun"]):
        return ""
    words = _COUNTED_PHRASE_PREFIX.sub("", match["noun"]).split()
    end = next((index for index, word in enumerate(words, 1) if is_plural_noun(word)), len(words))
    # A plural can modify another, as in "sports balls".
    if end < len(words) and is_plural_noun(words[end]):
        end += 1
    return " ".join(words if words[end : end + 1] == ["of"] else words[:end])


def _format_question(question: str) -> str:
    text = _FIRST_PERSON_PRONOUN.sub("I", question)
    return f"{text[:1].upper()}{text[1:]}?"


def _simplify_question(question: str) -> str:
    """Lowercases, expands "what's", and removes filler phrases and surrounding punctuation."""
    text = " ".join(question.lower().strip(" ?.!").split())
    text = re.sub(r"^(what|who|where)['\u2019]s", r"\1 is", text)
    return _FILLER_PHRASE.sub("", text)
