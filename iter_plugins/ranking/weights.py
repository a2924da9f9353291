"""The ranker's weights, and the small JSON file that holds them."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.system.files import replacing

WEIGHTS_VERSION = 1
SHIPPED = Path(__file__).with_name("weights.json")
LEARNT_FILE = "ranker.json"
"""In an index's folder: the weights that `learn` has adopted."""
RankerChoice = str | os.PathLike[str]
"""Either "auto", "blend", or the path of a weights file."""


class Weights(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: int = WEIGHTS_VERSION
    weights: dict[str, float]
    """The weight of each signal. A missing signal counts 0, and an unknown one is ignored."""
    previous: Weights | None = None
    """What a rollback returns to."""

    @model_validator(mode="after")
    def _has_a_blend(self) -> Self:
        if self.version <= WEIGHTS_VERSION and not self.weights.get("blend", 0) > 0:
            raise ValueError('the weight of "blend" must be above 0')
        return self

    def relative(self, signal: str) -> float:
        """Return the signal's weight as a multiple of the blend's."""
        return self.weights.get(signal, 0) / self.weights["blend"]

    @classmethod
    def read(cls, path: Path) -> Weights:
        """Load a weights file. Raises InputError if it is invalid, StorageError if too new."""
        try:
            found = cls.model_validate_json(path.read_text("utf-8-sig"))
        except (OSError, UnicodeDecodeError, ValidationError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise InputError(
                f'Cannot read the ranker {path}: {cause}. Give "auto", "blend", or a file that '
                "`iter-plugins learn --ranker` wrote."
            ) from None
        if found.version > WEIGHTS_VERSION:
            raise StorageError(f"{path} was written by a newer release. Upgrade iter-plugins.")
        return found

    def write(self, path: Path) -> None:
        """Write the weights as JSON, replacing the file in one step."""
        with replacing(path) as unfinished:
            unfinished.write_text(self.model_dump_json(indent=2, exclude_none=True) + "\n")


@cache
def shipped() -> Weights:
    """Return the default weights, which come with the package."""
    return Weights.read(SHIPPED)


def weights_for(ranker: RankerChoice, index_folder: Path | None) -> Weights | None:
    """Return the weights that `ranker` names, or None if the blend alone is to rank.

    "auto" takes the weights learnt for the index if there are any, and else the shipped ones.
    """
    if not isinstance(ranker, str | os.PathLike):
        raise InputError(f'ranker takes "auto", "blend" or the path of a file, not {ranker!r}.')
    if ranker == "blend":
        return None
    if ranker != "auto":
        return Weights.read(Path(ranker).expanduser())
    if index_folder and (index_folder / LEARNT_FILE).exists():
        return Weights.read(index_folder / LEARNT_FILE)
    return shipped()
