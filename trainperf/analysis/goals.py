"""The direction of a quality metric, in words. A goal is `max`, `min`, or None where it is unknown."""

ASK_FOR_GOAL = "Give recipe.goal=min or recipe.goal=max."
_DIRECTIONS = {"max": "higher is better", "min": "lower is better", None: "direction unknown"}


def named_with_direction(metric: str | None, goal: str | None) -> str:
    return f"{metric} ({_DIRECTIONS[goal]})"


def direction_sentence(metric: str | None, goal: str | None) -> str:
    if goal is None:
        return f"{metric}: it is unknown whether higher or lower is better. {ASK_FOR_GOAL}"
    return f"{metric}: {_DIRECTIONS[goal]}."
