"""What stands in a model where its rows were, so that whatever needs them says so."""

from types import SimpleNamespace
from typing import Any, NoReturn

from _modelkit.design.model import Model


class Absent:
    """Any use of it raises a ValueError with this message."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *args: Any, **keywords: Any) -> NoReturn:
        raise ValueError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # pickle, copy and NumPy ask what an object can do
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return "<not kept>"

    __array__ = __array_ufunc__ = __array_function__ = __bool__ = __len__ = __iter__ = _refuse
    __getitem__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = _refuse


NO_ROWS: Any = Absent(
    "This needs the fitted rows, which these results no longer hold. Use the original results, or "
    "save them with save(path, rows=True). predict(new_rows) and summary() work without them."
)


def label_without_rows(model: Model, response: Any, columns: list[str], k_constant: int) -> None:
    """In place of statsmodels' constructor, which needs rows. It too removes them as None."""
    model.__dict__.update(endog=None, exog=None)
    model.k_constant = k_constant
    model.data = SimpleNamespace(ynames=response, xnames=columns, row_labels=NO_ROWS)
