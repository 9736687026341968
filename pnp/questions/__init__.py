"""The stages of `pnp.question_parsing.parse_question`, on lowercase text.

`markup.py` removes templates, `extraction.py` removes instructions, `indirect_questions.py`
rewrites requests as direct questions, and `validation.py` rejects what is not an English question.
`description_requests.py` detects requests for a caption.
"""
