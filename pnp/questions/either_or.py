"""Splits an "A or B?" question into one yes/no question per option."""

import re
from collections.abc import Mapping, Sequence

from pnp.questions.grammar import PREPOSITION

type EitherOr = Mapping[str, str]  # The yes/no question of each of two options.

_ARTICLE = r"(?:an?|the)"
_CLAUSE_END = re.compile(r"(?:^|[,:;?.-] )$")


def parse_either_or(question: str, choices: Sequence[str] = ()) -> EitherOr | None:
    """Returns "Is it a cat?" and "Is it a dog?" for "Is it a cat or dog?".

    Args:
        choices: If not empty, A and B must be these two choices. Otherwise they must be single
            words at the end of the question.

    Returns:
        None if the question does not offer two distinct options.
    """
    if len(choices) not in (0, 2):
        return None
    option = "|".join(map(re.escape, choices)) or r"(?!not\b)\w[\w-]*"
    phrase = rf"((?:{PREPOSITION}) )?({_ARTICLE} )?({option})"
    end = r"(?!\w)" if choices else r"(?=(?: here| in (?:the|this) \w+)?\W*$)"
    match = re.search(rf"(?<![\w-]){phrase},? or {phrase}{end}", question, re.IGNORECASE)
    if not match:
        return None
    preposition, article, first, second_preposition, second_article, second = match.groups("")
    if first.casefold() == second.casefold():
        return None
    if not second_preposition:  # The second option shares the words that it omits.
        second_preposition, second_article = preposition, second_article or article
    start, rest = question[: match.start()], question[match.end() :]
    if _CLAUSE_END.search(start):  # As in "Tea or milk?" and "Which is larger, the cat or the dog?"
        start += "is it "
    questions = {
        first: f"{start}{preposition}{article}{first}{rest}",
        second: f"{start}{second_preposition}{second_article}{second}{rest}",
    }
    return {_find_option(text, choices): questions[text] for text in questions}


def _find_option(text: str, choices: Sequence[str]) -> str:
    """Returns the choice that matched `text`, or else `text` in lowercase."""
    matches = (choice for choice in choices if re.fullmatch(re.escape(choice), text, re.IGNORECASE))
    return next(matches, text.lower())
