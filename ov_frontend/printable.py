"""Makes text from a file or a user safe to display."""


def escape_control_characters(text: str) -> str:
    """Escape every unprintable character, so that none can move a cursor or break an XML document."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
