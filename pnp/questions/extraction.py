"""Finds the question in a prompt, among instructions and courtesy phrases."""

import re
from collections.abc import Sequence

from pnp.questions.description_requests import is_description_request
from pnp.questions.grammar import AUXILIARY, IMAGE, INTERROGATIVE, QUESTION_START, REQUEST_VERB
from pnp.questions.indirect_questions import INDIRECT_PREFIX, rewrite_indirect_question
from pnp.questions.markup import remove_markup

# The words of instructions about an answer's format. None can start a question.
_FORMAT_WORD = (
    r"(?:the|this|that|my|your|a|an|following|next|below|above|questions?|response|with|in|to"
    r"|answers?(?! (?:the|yes)\b)"
    r"|using|as|by|only|just|either|one|two|three|\d+|single|few|short|brief|simple|full|complete"
    r"|words?|phrases?|sentences?|numbers?|digits?|integer|numeral|yes|no|true|false|or|and|less"
    r"|fewer|(?:if |when )?possible|briefly|concisely|directly|accurately|truthfully|please"
    r"|english|about|based|on|given|image|picture|photo|option's|options?|letter|from|choices|for|me)\b"
)
_FORMAT_WORDS = rf"(?:[ /,'\"-]{{1,3}}{_FORMAT_WORD}){{1,20}}['\"]?"
_FORMAT_KEYWORD = r"\b(?:answer|response|question|word|phrase|sentence|yes|only|just)s?\b"
# Distinguishes an instruction ("Use simple words") from context ("Use the clock").
_INSTRUCTION_KEYWORD = (
    r"\b(?:answer|respon[sd]e?|reply|output|question|word|phrase|sentence|yes|no|only|just|option"
    r"|choice|format|json|lowercase|digit|numeral|brief|short|concise|step|reason|explanation"
    r"|careful|assistant|ai|model|expert|helpful|image|english|unknown|(?:un)?sure|know|guess"
    r"|detail)(?:s|ly|ing)?\b"
)
_FORMAT_PHRASE = (
    r"(?:(?:in|with|using) (?:just |only )?(?:one|1|a single|a few) (?:words?|sentence)"
    r"(?: or (?:phrase|less))?|(?:one|single)[ -]word (?:only|answer)|briefly)"
)
_BINARY_FORMAT = r"(?:yes(?: or |/)no|y/n|true(?: or |/)false)"
_COURTESY = r"(?:please|pls|thanks?(?: you)?(?: (?:so|very) much| a lot| in advance)?)"
_INTRODUCTION = (
    r"(?:(?:hi|hello|hey)(?: there)?|good (?:morning|afternoon|evening)|excuse me|ok|okay|alright"
    r"|sorry|um|just curious"
    rf"|(?:so|now|then)(?! {AUXILIARY}\b)"
    rf"|kindly|carefully|{_COURTESY}|{_FORMAT_PHRASE}|{_BINARY_FORMAT}(?: question)?"
    r"|(?:(?:i have|here is|here's) an? )?(?:quick )?question|my question is"
    r"|(?:(?:take a (?:\w+ )?look|look(?:ing)?)(?: \w+ly)? at|based on|according to|given|regarding"
    r"|using|use|examine|analy[sz]e|consider|study|observe|inspect|(?:judging )?(?:from|by))"
    rf" {IMAGE}(?: \w+ly)?(?:,? and| to)?"
    rf"|(?:in|for|about) {IMAGE}(?=[,:]| {AUXILIARY} there| how many)"
    rf"|(?:answer|respond|reply)(?:{_FORMAT_WORDS})?"
    r"|what is the answer to the following question\??"
    # "Would you describe him as tall?" is a yes/no question.
    r"|(?:can|could|would|will) you(?= (?:please|kindly|briefly|describe(?!.{1,80} as (?!much))"
    r"|caption|count|answer|summari[sz]e|provide|generate|look at|(?:give|write) me)\b))"
)
_PREFIX = re.compile(rf"{_INTRODUCTION}(?:[,:;]? (?:- )?|[.!:]*$)")
_REQUEST_START = re.compile(rf"[\"']?(?:{QUESTION_START}|{INDIRECT_PREFIX})")
# The predicate of a question such as "Good morning is written on what?".
_QUESTION_PREDICATE = re.compile(
    rf"{AUXILIARY} (?!(?:it|this|that|there|you|the) ).*\b{INTERROGATIVE}\b"
)
# The lookbehinds keep "Is the answer yes?" and "Does it say thank you?" complete.
_SUFFIX = re.compile(
    r"(?:(?P<delimiter>(?:,| -) | (?=[(\[]))"
    r"|(?<!\bsay)(?<!\bsays)(?<!\bsaying)(?<!\bread)(?<!\bword)(?<!\bto)"
    r"(?<!\bthe)(?<!\ba)(?<!\bor)(?<!\bfor)(?<!\bspell) (?!true))"
    rf"[(\[]?(?:(?:please |just )?(?:answer|respond|reply)(?= (?:with|in|using|only|yes|briefly"
    rf"|th(?:e|is) question \w))(?:{_FORMAT_WORDS})|{_FORMAT_PHRASE}|{_BINARY_FORMAT}|{_COURTESY})"
    r"[)\]]?$"
)
# Before a question mark, other suffixes need a delimiter: "Is it written in one word?" has none.
_UNDELIMITED_SUFFIX = re.compile(r" (?:please|pls|yes(?: or |/)no|y/n)")
_SUFFIX_KEYWORD = re.compile(r"answer|respond|reply|word|sentence|briefly|yes|y/n|true|pl[es]|than")
_MAX_SUFFIX_LENGTH = 120
_MAX_SUFFIX_COUNT = 3
_INSTRUCTION = re.compile(
    r"(?:please |just |only |always |try to ){0,4}(?:"
    r"(?:answer|respond|reply|output|return|keep|be|explain|limit|make sure|avoid|do not|don't"
    r"|let's think|format)\b"
    r"|(?:give|provide|use|say|write|think|choose|select|pick|you(?: are|'re) an?"
    rf"|you (?:must|should|will)|i will)\b.*{_INSTRUCTION_KEYWORD}"
    r"|your (?:answer|response|task)\b|the (?:answer|response|output) (?:should|must)"
    r"|(?:if|when)\b.{0,120}\b(?:say|answer|respond|reply|output|guess)\b|no (?:explanation|punct)"
    r"|a chat between|the assistant |below is an instruction|act as |here(?: is|'s) an? (?:image"
    r"|picture|photo)\.?$|have a (?:good|nice|great) day)"
)
# A sentence that consists only of words about the prompt, such as "I need a short answer".
_META_SENTENCE = re.compile(
    rf"(?!(?:is|are|will) )(?=.*(?:{_FORMAT_KEYWORD}|\b(?:attached|uploaded|given)\b))"
    rf"(?:(?:{_FORMAT_WORD}|(?:answer|answering|is|are|be|will|can|could|you|i|we|need|want|have"
    r"|here|task|visual|very|more|than|attached|uploaded|of|it)\b)\W{0,3}+)++"
)
_SYMBOLS = re.compile(r"\W+")
_DIRECT_QUESTION = re.compile(
    rf"(?:^|, )(?!do not|when (?:the|you|unsure|in)\b)(?:{INTERROGATIVE}|{AUXILIARY})\b"
)
_REQUEST_EVIDENCE = re.compile(rf"\?|\b{INTERROGATIVE}\b|^{QUESTION_START}")
_CONTENT_REQUEST = re.compile(rf"{REQUEST_VERB} (?!.*{_FORMAT_KEYWORD})")
_STATEMENT_START = re.compile(r"(?:this|these|it|i|we|he|she|they|there|my)\b")
# `validate_text` replaces newlines, so only these words end a question without a question mark.
_INSTRUCTION_OPENING = (
    r"(?:(?<!\byou )please (?:try to )?(?:answer|respond|reply)|your answer (?:should|must)"
    r"|(?:give|provide|explain) (?:your|a (?:very )?(?:brief|short)) answer|keep it (?:short|brief)"
    r"|a short answer (?:to the question )?is|let's think"
    r"|when the provided information|only output)\b"
)
_SENTENCE_BOUNDARY = re.compile(
    rf"\n|(?<=[.?!]) |(?<=[.?!][\"')]) |(?<!\bwith) (?={_INSTRUCTION_OPENING}[^?]*$)"
)
_ENCLOSED_TEXT = re.compile(
    r"\"+([^\"]+|[^\"]+\"[^\"]+\"(?:[^\"]*[?.])?)\"+|'(.+)'|\(([^()]+)\)|\[([^\[\]]+)\]|_{1,2}([^_]+)_{1,2}"
)
_OPTION_LIST = re.compile(r"\s(?:(?:options|choices) ?:\s?(?:\(?a[.):] )?|\(?a[.):] )")
_MISSING_APOSTROPHE = re.compile(r"^(what|where)s\b")
_END_PUNCTUATION = " ?.!,:;"


def extract_sentences(prompt: str, choices: Sequence[str] = ()) -> list[str]:
    """Returns the lowercase sentences of the question in `prompt`, with its context first.

    The last sentence has no final punctuation. The list is empty if `prompt` has only markup,
    instructions or courtesy phrases.

    Args:
        choices: If not empty, a list of options that follows the question is removed.
    """
    text = remove_markup(prompt).strip()
    # Quotes can enclose several sentences, so they are removed before splitting.
    text = _remove_delimiters(_remove_prefixes(text) if text.endswith('"') else text)
    if choices:
        text = _remove_option_list(text, choices)
    sentences = [part for part in map(str.strip, _SENTENCE_BOUNDARY.split(text)) if part]
    cleaned_sentences = list(filter(None, map(_clean_sentence, sentences)))
    # "True or false?" and "Analyze this image" are requests if nothing follows them.
    if cleaned_sentences or not (choices or "?" in text or is_description_request(text)):
        sentences = cleaned_sentences
    if len(sentences) > 1:
        sentences = _move_context_first(_remove_instructions(sentences))
    if sentences:
        sentences[-1] = sentences[-1].rstrip(_END_PUNCTUATION)
    return sentences


def _remove_option_list(text: str, choices: Sequence[str]) -> str:
    """Truncates `text` at a list's first label. "What is in cup (a) here?" has no list."""
    choice_texts = tuple(choice.lower() for choice in choices if len(choice) > 1)
    for label in _OPTION_LIST.finditer(text):
        question = text[: label.start()]
        is_new_sentence = label[0].startswith("\n") or question.endswith(("?", ".", ":"))
        if is_new_sentence or text.startswith(choice_texts, label.end()):
            return question
    return text


def _clean_sentence(sentence: str) -> str:
    """Removes the introduction and the closing phrases, and rewrites an indirect question."""
    sentence = _remove_delimiters(_remove_prefixes(_remove_delimiters(sentence)))
    body = sentence.rstrip(_END_PUNCTUATION)
    punctuation = sentence[len(body) :].strip()[:1]
    for _ in range(_MAX_SUFFIX_COUNT):
        start = max(0, len(body) - _MAX_SUFFIX_LENGTH)
        if not (_SUFFIX_KEYWORD.search(body, start) and (suffix := _SUFFIX.search(body, start))):
            break
        if punctuation == "?" and not (
            suffix["delimiter"] or _UNDELIMITED_SUFFIX.fullmatch(suffix[0])
        ):
            break
        body = body[: suffix.start()].rstrip(_END_PUNCTUATION)
    body = rewrite_indirect_question(_MISSING_APOSTROPHE.sub(r"\1's", body))
    return body and body + punctuation


def _remove_prefixes(sentence: str) -> str:
    """Removes introductory phrases, if punctuation, a question or nothing follows them.

    That condition keeps the first word of "Hello Kitty is on what?".
    """
    start = index = 0
    while prefix := _PREFIX.match(sentence, index):
        index = prefix.end()
        is_delimited = ":" in prefix[0] or prefix[0].endswith((", ", "? "))
        if index == len(sentence) or is_delimited or _is_request_start(sentence, index):
            start = index
    return sentence[start:]


def _is_request_start(sentence: str, index: int) -> bool:
    is_predicate = _QUESTION_PREDICATE.match(sentence, index)
    return not is_predicate and bool(_REQUEST_START.match(sentence, index))


def _remove_delimiters(text: str) -> str:
    """Removes the quotes, brackets or underscores that enclose all of `text`."""
    if text[:1] in "\"'([_" and (match := _ENCLOSED_TEXT.fullmatch(text.rstrip(_END_PUNCTUATION))):
        return "".join(filter(None, match.groups())).strip()
    return text


def _remove_instructions(sentences: list[str]) -> list[str]:
    """Removes instructions, except one such as "Give its breed" that is the only request."""
    kept = [sentence for sentence in sentences if not _is_instruction(sentence)]
    # In "What is it? Describe in detail.", the request is about the answer, not the image.
    if len(kept) > 1 and kept[-2].endswith("?") and _is_description_command(kept[-1]):
        kept.pop()
    if not any(map(_REQUEST_EVIDENCE.search, kept)):
        kept += list(filter(_CONTENT_REQUEST.match, sentences))[:1]
    return kept or sentences[:1]


def _is_description_command(sentence: str) -> bool:
    return not sentence.startswith("what") and is_description_request(sentence)


def _is_instruction(sentence: str) -> bool:
    if _META_SENTENCE.fullmatch(sentence) or _SYMBOLS.fullmatch(sentence):
        return True
    if sentence.endswith("?"):
        return bool(_PREFIX.fullmatch(sentence[:-1]))
    return bool(_INSTRUCTION.match(sentence)) and not _DIRECT_QUESTION.search(sentence)


def _move_context_first(sentences: list[str]) -> list[str]:
    """Moves the statements that follow a question mark to the start."""
    end = len(sentences)
    while end and _STATEMENT_START.match(sentences[end - 1]):
        end -= 1
    if not end or not sentences[end - 1].endswith("?"):
        return sentences
    context = [sentence.rstrip(_END_PUNCTUATION) + "." for sentence in sentences[end:]]
    return context + sentences[:end]
