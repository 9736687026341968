"""Detects input that is not an English question. Ambiguous input is accepted."""

import re

from pnp.questions.grammar import (
    AUXILIARY,
    IMAGE,
    INTERROGATIVE,
    PREPOSITION,
    QUESTION_START,
    REQUEST_VERB,
)


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ENGLISH_WORDS = _parse_words(
    "the a an this that these those there here it its he she they you i we me my his her their "
    "is are was were am be been do does did has have had can could will would should of in on at "
    "to for from with by about or and not any some many much mean means say says name translate "
    "read describe picture english called"
)
# For each language: words that identify it, and words that also occur in English or in names.
_FOREIGN_WORDS = {
    language: (_parse_words(distinctive), _parse_words(ambiguous))
    for language, (distinctive, ambiguous) in {
        "Spanish": (
            "qué cuál cual cuáles cuántos cuántas cuantos cuantas cuánto dónde donde quién quien "
            "cómo cuándo está están esto estos imagen tiene hace haciendo puedes perro",
            "que es el la los las un una unos de del en hay son esta este eso se por para con y "
            "al lo como hombre mujer gato foto personas a me no has describe dime",
        ),
        "French": (
            "quel quelle quels quelles combien où quoi pourquoi qu qui sont couleur décris "
            "décrivez cette dans chien homme",
            "que est ce c le la les l un une des de du d il elle ils y t sur et ou comment fait "
            "voit avec femme a on me",
        ),
        "German": (
            "ist sind wie wieviele viele welche welcher welches welchen wer warum gibt farbe bild "
            "beschreibe beschreiben eine einen macht siehst sieht trägt",
            "wo wann der die das dem den ein es auf im und oder hat mann frau hund du sie er zu "
            "mit was in an am her will",
        ),
        "Portuguese": (
            "qual quais quantos quantas onde quem está estão há isso isto imagem descreva você "
            "não fazendo cachorro homem",
            "que quê o os um uma é são de da na no em tem cor esta este essa esse como por com "
            "existe foto gato a as do me",
        ),
        "Italian": (
            "cosa quale quali quanti quante perché sono questo questa immagine colore descrivi "
            "nell nella facendo uomo",
            "che chi dove qual è c ci cos il lo la l le gli un una di del della nel sul sta si "
            "trova come foto cane gatto a in i me",
        ),
        "Dutch": (
            "hoeveel welke welk waar waarom wie zijn het een dit deze kleur afbeelding beschrijf "
            "heeft doet staat",
            "wat hoe er de dat op van en te zie je zit foto hond vrouw is in of was we me had",
        ),
    }.items()
}
_WORD = re.compile(r"[^\W\d_]+")
_QUOTATION = re.compile(r"\"[^\"]*\"")
_ENGLISH_INTERROGATIVE = re.compile(rf"\b{INTERROGATIVE}s?\b")
_ARITHMETIC = re.compile(r"\d ?[-+*/=<>\xd7] ?\d")
_NON_LATIN_LETTER = re.compile(r"[^\W\d_a-z\xaa-\u024f\u1e00-\u1eff]")
_URL_OR_PATH = re.compile(r"(?:\w+://|www\.|data:)\S+|\S+\.(?:com|org|net|jpe?g|png|webp|gif)")
# Keyboard runs, repetitions, and words that English spelling excludes.
_GIBBERISH_WORD = re.compile(
    r"asd|sdf|dfg|fgh|hjk|jkl|qwe|uiop|zxc|xcv|vbn|xyz|(.)\1\1|^(..+)\2\2|[^aeiouy]{6}"
    r"|^[^aeiouy]{4,}$|q[^ua]|j[^aeiou]"
)
_MISSPELLED_INTERROGATIVE = (
    r"(?:[a-z]?what[a-z]{0,3}|wh?at|wht|wha|waht|whta|hwat|wut|wh?ic?h|whic|wh?ere?|wher|hw|hwo"
    r"|howmany|si|iz|ar|r|dose|deos|doe|isnt|arent|doesnt|[a-z]+ (?:many|colou?r (?:is|are)))"
)
_QUESTION_EVIDENCE = re.compile(
    rf"(?:^|[.,:;!] |\bplease |^in {IMAGE} )(?:{QUESTION_START}|(?:may|must|shall)\b)"
    # An imperative or an ellipsis, such as "point to the dog" or "price of the pizza".
    rf"|^(?!thanks )\w+ (?:(?:{PREPOSITION}|of|for|to) )?(?:the|this|these|an?|me|all) "
    r"|^i (?:need|want) |\b(?:ca|wo)n't\b|, right$"
    rf"|^(?:{_MISSPELLED_INTERROGATIVE}|any(?:one|body|thing)?|if)\b"
    rf"|\b{AUXILIARY} (?:it|he|she|they|there|you|i|we|this|these|those)\b"
    rf"|\b(?:and|to) {REQUEST_VERB} (?:the|this|me)\b|\b(?:or|whether|know|blank)\b|__"
    # An elliptical question, such as "brand of the bus".
    r"|^(?:the )?(?:\w+ )?(?:colou?r|number|name|brand|type|kind|breed|count|time|age|shape|size"
    r"|description)s?(?: of\b| on\b|$)"
    # An incomplete statement, such as "these boats are in a".
    r"|\b(?:an?|the|of|by|as|for|from|to|with|in|is|are|called|named)$"
)
# Extraction removes these from the question, so they are searched for in the prompt.
_REQUEST_MARKER = re.compile(r"[?\uff1f]|yes(?: or |/)no|true(?: or |/)false|please", re.IGNORECASE)


def find_rejection_reason(question: str, prompt: str, has_choices: bool) -> str | None:
    """Returns the requirement that `question` violates, or None if it is valid.

    Args:
        question: The lowercase question, without final punctuation.
        prompt: The input that `question` was extracted from.
        has_choices: If true, statements and phrases are valid.
    """
    if not question:
        return "must ask about the image, in addition to markup, instructions or a greeting"
    if _URL_OR_PATH.fullmatch(question):
        return "must be a question about the image, not a URL or a path"
    if _ENGLISH_INTERROGATIVE.search(question):
        return None
    words = _WORD.findall(_QUOTATION.sub("", question)) or _WORD.findall(question)
    if language := _detect_foreign_language(words):
        return f"must be in English, not {language}"
    if _is_gibberish(words) and not _ARITHMETIC.search(question):
        return "must contain English words"
    if has_choices or _REQUEST_MARKER.search(prompt) or _QUESTION_EVIDENCE.search(question):
        return None
    return "must ask about the image (if it does, end it with '?')"


def _detect_foreign_language(words: list[str]) -> str | None:
    """Returns the name of the language of `words`, or None if they may be English."""
    vocabulary = set(words)
    english_words = vocabulary & _ENGLISH_WORDS
    foreign_words = vocabulary - _ENGLISH_WORDS
    best_language, best_score = None, 1
    for language, (distinctive, ambiguous) in _FOREIGN_WORDS.items():
        score = 2 * len(foreign_words & distinctive) + len(foreign_words & ambiguous)
        # One English word outweighs a foreign name, as in "is cafe de la paix open".
        score -= 2 * len(english_words - ambiguous)
        if score > best_score:
            best_language, best_score = language, score
    letters = "".join(words)
    if best_language or letters.isascii() or english_words - {"a", "i"}:
        return best_language
    is_non_latin = 2 * len(_NON_LATIN_LETTER.findall(letters)) > len(letters)
    is_accented = len(words) > 2 and sum(not word.isascii() for word in words) > 1
    return "another language" if is_non_latin or is_accented else None


def _is_gibberish(words: list[str]) -> bool:
    """Returns whether `words` has no English function word, and at least half are not words."""
    if not _ENGLISH_WORDS.isdisjoint(words):
        return False
    return 2 * sum(bool(_GIBBERISH_WORD.search(word[:30])) for word in words) >= len(words)
