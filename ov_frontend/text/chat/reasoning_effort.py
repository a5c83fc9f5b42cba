"""Converts `reasoning_effort` to the variables with which chat templates control reasoning."""

from typing import Any

from op_table.errors import InputError

EFFORT_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def build_effort_variables(effort: Any, template_source: str, known_levels: tuple[str, ...]) -> dict[str, Any]:
    """Return the template's variables for `effort`, which is rounded to the nearest of `known_levels`, if any."""
    if effort is None:
        return {}
    if effort not in EFFORT_LEVELS:
        raise InputError(f"reasoning_effort must be one of {', '.join(EFFORT_LEVELS)}, not {effort!r}")
    is_enabled = effort != "none"
    candidates = [level for level in known_levels if _get_rank(level) or not is_enabled]
    level = min(reversed(candidates), key=lambda level: abs(_get_rank(level) - _get_rank(effort)), default=effort)
    variables: dict[str, Any] = {
        "enable_thinking" if "enable_thinking" in template_source else "thinking": is_enabled,
        "disable_reasoning": not is_enabled,
        "thinking_mode": "enabled" if is_enabled else "disabled",
        **dict.fromkeys(("reasoning_effort", "reasoning_strength", "thinking_effort"), level),
        **({} if is_enabled else {"thinking_budget": 0}),
    }
    return {name: value for name, value in variables.items() if name in template_source}


def _get_rank(level: str) -> int:
    return EFFORT_LEVELS.index("none" if level == "no_think" else level)
