"""The largest formulas and designs that are read. docs/limits.md states them for users."""

FORMULA_LENGTH = 500_000
NESTING = 50  # of brackets, and of operators between terms other than + and -
EXPRESSION_DEPTH = 100  # Python's own parser and compiler recurse for each level
CROSSED_TERMS = 100_000
CATEGORICALS_IN_A_TERM = 8  # finding a full-rank coding takes six times as long for each one more
LEVELS = 2_000
BASIS_COLUMNS = 500
COLUMNS = 30_000  # a ridge has the covariance of its effects as a full square
CELLS = 1_000_000_000
REPEATED_ROWS = 50_000_000
PREDICTED_CELLS = 200_000_000  # rows times times, in one answer
EFRON_EVENTS = 10_000_000  # Efron's rule takes a step for each, however few the rows


def refuse_over(limit: int, count: float, what: str, remedy: str) -> None:
    """Stop before any work is done on `count` of `what`."""
    if count > limit:
        shown = f"{count:,.0f}" if count < 1e18 else "over 10^18"
        raise ValueError(f"That is {shown} {what}, but the limit is {limit:,}. {remedy}")
