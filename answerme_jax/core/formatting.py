"""Text formatting for messages and reports."""


def format_count(count: int, noun: str) -> str:
    """Returns text such as "1 image" or "2,000 images". `noun` must have a regular plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
