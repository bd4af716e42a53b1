"""The settings of a quality measurement, apart from its code so that they load no torch."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from batchline.checks import SettingError
from batchline_lab.section import Section


class Quality(Section):
    measure: bool = False
    path: str | None = None
    context: PositiveInt = 768
    decodes: Annotated[int, Field(ge=8)] = 256

    def read_text(self) -> str:
        if self.path is None:
            return files("batchline_lab.workloads").joinpath("passages.txt").read_text("utf-8")
        try:
            return Path(self.path).expanduser().read_text("utf-8")
        except OSError as error:
            raise SettingError(f"quality.path={self.path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise SettingError(f"quality.path={self.path} is not UTF-8 text") from None
