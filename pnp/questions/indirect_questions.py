"""Rewrites requests such as "tell me where the dog is" as direct questions."""

import re

from pnp.questions.grammar import AUXILIARY, INTERROGATIVE, PREPOSITION

_REQUEST = (
    r"(?:(?:can|could|would|will) (?:you|someone|anyone) (?:please )?)?"
    r"(?:tell (?:me|us)|let me know)(?: please)?"
    r"|i(?: want| need| would like|'d like) to know|i(?: wonder| was wondering|'m wondering)"
)
INDIRECT_PREFIX = (
    rf"(?:{_REQUEST}|do you know|(?:(?:can|could) you )?"
    r"(?:tell|say|state|determine|check|identify|count|find out|decide|explain|specify|confirm))"
)
_INDIRECT_QUESTION = re.compile(
    rf"{INDIRECT_PREFIX}[,:]? (?:(?:whether or not|whether|if) (?P<statement>.+)"
    rf"|(?P<clause>{INTERROGATIVE}\b.*))"
    rf"|(?:{_REQUEST})[,:]? (?:(?P<question>{AUXILIARY} .+)|(?P<noun_phrase>the .+))"
)
_COUNT_REQUEST = re.compile(
    r"(?:count (?:the (?:total )?number of|all of the|all the|all|the)"
    rf"|count(?= (?!{INTERROGATIVE}|of\b)\w+s\b)"
    r"|(?:give(?: me)?|state) the (?:total )?number of(?! (?:the|this|that) )) (?P<noun>.+?)"
    rf"(?:(?: that| which)?(?: are)? (?P<location>{PREPOSITION} .+)| you (?:can )?see| here)?"
)
# "has" and "do" are omitted, since they are more often main verbs, which do not invert.
_INVERTING_VERB = r"(?:is|are|was|were|am|can|could|will|would|should|might)"
_CAN_AS_NOUN = r"can (?:is|was|has)\b"  # As in "the trash can is full".
_PRONOUN = r"(?:he|she|it|they|you|i|we)"
_SUBJECT_WORD = rf"(?:(?={_CAN_AS_NOUN})|(?!(?:{AUXILIARY}|{_PRONOUN}|that|who|which)\b))\S+"
# "has" before a participle is an auxiliary verb, which takes no "does".
_NO_PARTICIPLE = r"(?! (?:been|\w{3,}ed)\b)"
_SUBJECT_START = r"(?:the|this|that|these|those|there|he|she|it|they|you|i|we|my|his|her|their)\b"
_WH_CLAUSE = re.compile(
    rf"(?P<wh_phrase>who|where|when|why|(?:what|which|whose|how)(?: (?!{AUXILIARY}\b)\S+){{0,5}}?)"
    rf"(?<!\bof)(?<!\bin)(?<!\bon)(?<!\bat)(?<!\bwith) (?P<statement>{_SUBJECT_START}.+)"
)
_SUBJECT = rf"(?P<subject>{_PRONOUN}|(?!{_PRONOUN} )\S+(?: {_SUBJECT_WORD}){{0,8}}?)"
_AUXILIARY_STATEMENT = re.compile(
    rf"{_SUBJECT} (?!{_CAN_AS_NOUN})(?P<verb>{_INVERTING_VERB})(?P<rest>(?: .*)?)"
)
_PLURAL_STATEMENT = re.compile(
    rf"(?:(?:you|i|we|they) (?!have\b)|(?:you|i|we|they|(?:the|these|those) \w+) have\b"
    rf"{_NO_PARTICIPLE}).*"
)
_SINGULAR_STATEMENT = re.compile(
    rf"(?P<subject>he|she|it|(?:the|this|that|my) \w+) (?P<verb>has{_NO_PARTICIPLE}|says|shows"
    r"|reads|means|looks|contains|holds|wears|indicates)(?P<rest>(?: .*)?)"
)
_CONTRACTED_VERB = re.compile(r"^(there|it|he|she|that)'s\b")


def rewrite_indirect_question(sentence: str) -> str:
    """Returns the direct question that lowercase `sentence` requests, or else `sentence`."""
    if match := _COUNT_REQUEST.fullmatch(sentence):
        return f"how many {match['noun']} are {match['location'] or 'there'}"
    match = _INDIRECT_QUESTION.fullmatch(sentence)
    if not match:
        return sentence
    if statement := match["statement"]:
        return _invert_statement(statement) or f"is it true that {statement}"
    if noun_phrase := match["noun_phrase"]:
        return f"what is {noun_phrase}"
    clause = _WH_CLAUSE.fullmatch(match["clause"] or "")
    if clause and (inverted := _invert_statement(clause["statement"])):
        return f"{clause['wh_phrase']} {inverted}"
    return match["clause"] or match["question"]


def _invert_statement(statement: str) -> str:
    """Returns "is it red" for "it is red", or "" if the verb is not recognized."""
    statement = _CONTRACTED_VERB.sub(r"\1 is", statement)
    if match := _SINGULAR_STATEMENT.fullmatch(statement):
        verb = "have" if match["verb"] == "has" else match["verb"].removesuffix("s")
        return f"does {match['subject']} {verb}{match['rest']}"
    if match := _AUXILIARY_STATEMENT.fullmatch(statement):
        return f"{match['verb']} {match['subject']}{match['rest']}"
    return f"do {statement}" if _PLURAL_STATEMENT.fullmatch(statement) else ""
