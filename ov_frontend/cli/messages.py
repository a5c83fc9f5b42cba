"""Formats error messages for the terminal."""

from ov_frontend.printable import escape_control_characters


def format_error_line(error: BaseException) -> str:
    """Return `error` as one line, escaping any control characters that came from a file or its name."""
    message = " ".join(str(error).split()) or "out of memory"
    return "error: " + escape_control_characters(message)
