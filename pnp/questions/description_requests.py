"""Detects requests for a description of the entire image."""

import re

from pnp.questions.grammar import AUXILIARY, IMAGE, INTERROGATIVE

_SCENE_QUESTION = re.compile(
    r"what(?:(?: is|'s) (?:going on|happening)| (?:do you|can you|you|you can) see)"
    rf"(?: here| in {IMAGE})?"
    rf"|what(?:(?: is|'s)(?: shown| depicted)?| can be seen) in {IMAGE}"
    rf"|what does {IMAGE} (?:show|depict)"
    rf"|what(?: is|'s) {IMAGE} (?:about|showing)"
)
# "The caption" is text in the image.
_DESCRIPTION_KEYWORD = re.compile(
    r"\b(?:describe|explain|summari[sz]e|illustrate|analy[sz]e|examine|tell me about|alt[ -]text"
    r"|(?<!the )(?:caption|description|summary|explanation|depiction|interpretation)"
    r"|account of|narrative)\b"
)
_QUESTION_OPENING = re.compile(
    r"(?!(?:can|could|would|will|how would) you |what(?: is|'s| would be) a (?:good|short|brief) )"
    rf"(?:{AUXILIARY}|{INTERROGATIVE})\b"
)
_STYLE_PHRASE = re.compile(
    r"\b(?:(?:in|use) (?:a few|a single|\w+) (?:words?|sentences?)|one[ -]sentence|going on"
    r"|in \w+ detail|for a blind person|using language)\b"
)
# Any other word names a part of the image, as in "Describe the man's shirt".
_GENERIC_WORD = re.compile(
    r"\b(?:write|give|provide|generate|create|suggest|offer|share|present|relay|render|can|could"
    r"|would|will|how|be|is|s|what|you|me|please|an?|the|this|that|my|it|of|for|in|to|and|but|as"
    r"|much|more|possible|short|brief(?:ly)?|detail(?:ed|s)?|great|full|good|simple|concise(?:ly)?"
    r"|succinct|clear|compact|terse|informative|image|picture|photo(?:graph)?|pic|scene|contents?"
    r"|visual|key|features|everything|given|provided|attached|following|subsequent|above|below"
    r"|whole|entire|presented|shown|depicted|representing|seen?|perceive|happening|here)\b"
)


def is_scene_question(clause: str) -> bool:
    """Returns whether lowercase `clause` is like "what is happening", which a phrase can answer."""
    return bool(_SCENE_QUESTION.fullmatch(clause))


def is_description_request(clause: str) -> bool:
    """Returns whether lowercase `clause` requests a description, and names no part of the image."""
    if is_scene_question(clause):
        return True
    if _QUESTION_OPENING.match(clause):
        return False
    remainder, keyword_count = _DESCRIPTION_KEYWORD.subn("", clause)
    if not keyword_count:
        return False
    return not any(map(str.isalnum, _GENERIC_WORD.sub("", _STYLE_PHRASE.sub("", remainder))))
