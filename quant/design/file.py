"""Saving and loading the JSON files of a build directory."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Literal, Self

import pydantic

from binsum.quant.design.ports import Record
from binsum.support.errors import BinsumError

NEWEST_FORMAT = 2


class JsonFile(Record):
    """The root record of a JSON file. A damaged file or a newer format raises ``BinsumError``."""

    format: Literal[1, 2] = 1

    @pydantic.model_validator(mode="after")
    def _update_format(self) -> Self:
        vars(self)["format"] = self._get_required_format()
        return self

    def _get_required_format(self) -> int:
        """Return the oldest format that has all keys of this file."""
        return self.format

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True) + "\n"

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            return cls.parse_json(Path(path).read_bytes(), path)
        except OSError as error:
            raise BinsumError(f"Cannot read {path}: {error.strerror}.") from None

    @classmethod
    def parse_json(cls, content: bytes, path: str | Path) -> Self:
        try:
            # Some editors prepend a byte order mark, which is not valid JSON.
            return cls.model_validate_json(content.removeprefix(BOM_UTF8), strict=True)
        except BinsumError as error:
            raise BinsumError(f"{path} is damaged: {error} Compile the model again.") from None
        except pydantic.ValidationError as error:
            errors = {details["loc"]: details for details in error.errors()}
            file_format = errors["format",]["input"] if ("format",) in errors else None
            if isinstance(file_format, int) and file_format > NEWEST_FORMAT:
                raise BinsumError(
                    f"{path} has format {file_format}, and this binsum reads formats up to "
                    f"{NEWEST_FORMAT}. Upgrade binsum."
                ) from None
            location, details = next(iter(errors.items()))
            suffix = f" at {'.'.join(map(str, location))}" if location else ""
            raise BinsumError(
                f"{path} is damaged{suffix}: {details['msg']}. Compile the model again."
            ) from None
