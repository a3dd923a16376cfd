"""Text that the summary and the plots of a validation share."""

import pandas as pd


def with_interval(row: pd.Series, decimals: int = 3) -> str:
    """`0.812 (0.701 to 0.923)`, in powers of ten if the numbers are of extreme size."""
    values = row.filter(["estimate", "ci_lower", "ci_upper"]).dropna()
    size = values.abs().max()
    spec = f"z.{decimals}e" if size >= 1e5 or 1e-12 < size < 0.1**decimals else f"z.{decimals}f"
    texts = [format(value, spec) for value in values]
    return "{} ({} to {})".format(*texts) if len(texts) == 3 else "".join(texts)


def capitalised(label: str) -> str:
    """The label at the start of a sentence. `str.capitalize` would spoil AUC."""
    return label[:1].upper() + label[1:]
