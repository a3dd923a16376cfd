"""The basal subtype in four cancer studies, from the R package glmmPen."""

import os
from pathlib import Path

import pandas as pd

_URL = (
    "https://raw.githubusercontent.com/hheiling/glmmPen/"
    "c7911363cc26d62d81277be2ffa7e38367941c79/data/basal.RData"
)
_SHA256 = "b1999afa78ec937d986e1a9f400e38ada76f68561a665d79fe840a56cce2c35a"


def load_basal(path: str | os.PathLike[str] | None = None) -> pd.DataFrame:
    """Load 938 tumours with 50 gene pairs and the basal subtype (Rashid et al. 2020).

    It needs pooch and rdata, which the `data` extra installs.

    Parameters
    ----------
    path : path-like, optional
        A local copy of glmmPen's ``basal.RData``. By default the file is downloaded once from
        glmmPen's repository, checked against its SHA-256, and kept in the user's cache.

    Returns
    -------
    pandas.DataFrame
        `basal` (0 or 1), `study`, and a 0/1 column for each pair under glmmPen's name, such as
        `SLC2A1_AGR2`. ``attrs["predictors"]`` names those columns.
    """
    import rdata

    if path is None:
        import pooch

        path = pooch.retrieve(_URL, f"sha256:{_SHA256}", "basal.RData", pooch.os_cache("hetglmm"))
    objects = rdata.read_rda(Path(path).expanduser(), default_encoding="ascii")
    if "basal" not in objects:
        raise ValueError(f"{path} is not glmmPen's basal.RData: it has no object 'basal'.")
    basal = objects["basal"]
    # glmmPen stores the indicators centred and scaled.
    table = (basal["X"].to_pandas() > 0).astype(int).reset_index(drop=True)
    table.columns = names = [str(name) for name in table.columns]
    table.insert(0, "study", [str(study) for study in basal["group"]])
    table.insert(0, "basal", basal["y"].astype(int))
    table.attrs = {"predictors": tuple(names)}
    return table
