"""Removes chat templates, role labels and Markdown from a prompt."""

import re
import unicodedata

_CHARACTER_REPLACEMENTS = str.maketrans(
    dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d\u201e\xab\xbb", '"')
    | dict.fromkeys("\u2013\u2014", "-")
    | dict.fromkeys("\u200b\u2060\ufeff", "")
    | {"\u2026": "..."}
    | {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}  # Fullwidth forms of ASCII.
)
_MARKUP_CHARACTER = re.compile(r"[<\[*`#:\n\\]|^[>\-\d]|^q[\d.)]|^\w+ en\b|^the question")
_CHAT_ROLE = r"(user|human|system|assistant|model)"
# Pairs of a pattern and its replacement, applied in order.
_MARKUP_RULES = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in [
        (r'\A\{\s?"(?:question|prompt|text)": ?"(.*)"\s?\}\Z', r"\1"),
        # A shell passes a typed "\n" as two characters.
        (r"(?<=[?.:>])(?:\\n)+", "\n"),
        (rf"<(?:\|im_start\||\|start_header_id\||start_of_turn)>{_CHAT_ROLE}\b", r"\n\1:"),
        (rf"<\|{_CHAT_ROLE}\|>", r"\n\1:"),
        (r"\[inst\]", "\nuser:"),
        (r"\[/inst\]|(?<=\n)model:", "\nassistant:"),
        (r"(?:^|(?<=>))(?:answer en |(caption) en$)", r"\1"),  # PaliGemma's task prefixes.
        (r"\b(in|of|on) <image[ _]?\d{0,2}>", r"\1 the image"),
        (
            r"<<sys>>[^<]*<</sys>>|(?:picture \d: )?<img>[^<]*</img>|<img [^<>]*>|<\|[^<>|]+\|>"
            r"|<img><imagehere></img>|\(<image>\./</image>\)|image-\d: ?(?=<)|\A<\w+>|</\w+>\Z"
            r"|</?(?:image|img|s|bos|eos|br|question|prompt|[a-z]+(?:_[a-z]+)+)[ _]?\d{0,2}/?>"
            r"|^ ?<p>|</p>|!\[[^\[\]]*\]\([^()]*\)|\[/?(?:img|image|vqa)\]|```(?:\w+$|text )?|###",
            "\n",
        ),
        # An asterisk between two operands is a multiplication sign.
        (r"`|(?<![\w*)])\*{1,3}(?=[^\s*])|(?<=[^\s*])\*{1,3}(?![\w*(])", ""),
        (r'the question "(.{1,500})" can be answered using the image\.', r"\1\n"),  # InstructBLIP.
        (r"^ ?(?:(?:#{1,6}|[>*-]|(?:q?\d{1,3}|q)[.)]) )+", ""),
    ]
]
_ANSWER_LABEL = r"(?:(?:short|brief|final|one[ -]word|your) )?answer|assistant|response"
_LABEL = re.compile(
    r"(?:^|(?<=[.?!])|(?<=\S\" )|(?<=^\")) ?(?:(?P<user>user|human)|(?P<system>system)"
    r"|(?P<question>(?:question|q) ?\d{0,3}|query|prompt|instruction|input|vqa)"
    rf"|(?P<context>context|hint|image)|(?P<answer>{_ANSWER_LABEL}|ans|gpt|ai|bot)) ?:"
    rf"|(?P<final_answer>\s(?:{_ANSWER_LABEL}|a|model) ?:\s*\Z)",
    re.MULTILINE,
)
# Without "q:", "a:" can be an option's letter.
_ABBREVIATED_ANSWER_LABEL = re.compile(r"(?:^|(?<=[.?!] ))a:", re.MULTILINE)
# In a few-shot prompt on one line, the next question follows an answer without punctuation.
_INLINE_ANSWER = re.compile(r"(\b(?:a|answer): [^:]{1,200}) (?=(?:q|question):)")
_INLINE_ROLE_LABEL = re.compile(r" (?=(?:user|human|assistant):)")


def remove_markup(prompt: str) -> str:
    """Returns the last user turn of `prompt`, lowercase, with single spaces and its newlines."""
    if not prompt.isascii():
        prompt = unicodedata.normalize("NFC", prompt).translate(_CHARACTER_REPLACEMENTS)
    lines = (" ".join(line.split()) for line in prompt.lower().splitlines())
    text = "\n".join(filter(None, lines))
    if not _MARKUP_CHARACTER.search(text):
        return text
    for pattern, replacement in _MARKUP_RULES:
        text = pattern.sub(replacement, text)
    return _select_user_turn(text) if ":" in text else text


def _select_user_turn(text: str) -> str:
    """Returns the last labeled question and its context, without answers or a system prompt."""
    # A conversation's turns may be on one line.
    if "assistant:" in text or text.startswith("system:"):
        text = _INLINE_ROLE_LABEL.sub("\n", text)
    text = _INLINE_ANSWER.sub(r"\1\n", text)
    if "q:" in text or text.rstrip().endswith("\na:"):
        text = _ABBREVIATED_ANSWER_LABEL.sub("\nanswer:", text)
    labels = list(_LABEL.finditer(text))
    boundaries = [label.start() for label in labels] + [len(text)]
    segments = [text[: boundaries[0]]]
    is_answered = False
    for label, end in zip(labels, boundaries[1:], strict=True):
        role, content = label.lastgroup, text[label.end() : end].strip()
        if role in ("answer", "final_answer") and segments[-1].strip():
            is_answered = True
        elif role == "user" or (role == "question" and is_answered and content):
            segments, is_answered = [content], False
        elif role != "system":
            segments.append(content)
    return "\n".join(segments)
