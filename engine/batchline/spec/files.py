"""A model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from batchline.checks import SettingError

if TYPE_CHECKING:
    from batchline.spec.hub import HubCommit


class ModelFiles:
    """Finds a model's files. From the hub, all are of `commit`, or else of the one last fetched."""

    def __init__(self, model: str, commit: str | None = None) -> None:
        self.model = str(model)
        self._asked_commit = commit
        self._folder: Path | None = None  # None for a hub id
        self._config: Path | None = None  # a bare config.json serves where no weights are read
        path = Path(model).expanduser()
        if path.is_dir():
            self._folder = path
        elif path.is_file():
            self._folder = path.parent
            self._config = path
        elif self.model.startswith((".", "/", "~")) or self.model.count("/") > 1:
            raise self.error("there is no such folder")

    def error(self, cause: str) -> SettingError:
        return SettingError(f"model {self.model!r}: {cause}")

    def move_to_newest(self) -> None:
        """Read from the hub's newest commit from now on, as transformers would."""
        if self._folder is None:
            with self._asking_the_hub("config.json"):
                self._hub.move_to_newest()

    def commit(self) -> str | None:
        """Return the hub commit that the files come from, or None for a folder."""
        if self._folder is not None:
            return None
        self.find("config.json")  # settles it, if nothing has been fetched yet
        return self._hub.commit

    def find(self, name: str) -> Path | None:
        """Return None only if the model lacks the file. A hub that fails is an error."""
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise self.error(f"it names {name}, which is outside its folder")
        if self._folder is None:
            with self._asking_the_hub(name):
                return self._hub.find(name)
        path = self._config if self._config and name == "config.json" else self._folder / name
        return path if path.is_file() else None

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            hint = "" if self._folder else " (check the id, and that HF_HUB_OFFLINE is not set)"
            raise self.error(f"{name} was not found{hint}")
        return path

    def read_text(self, name: str) -> str:
        """Read a file in UTF-8, or as Windows saves it: with a byte-order mark, or in UTF-16."""
        content = self.require(name).read_bytes()
        try:
            return content.decode(json.detect_encoding(content))
        except UnicodeDecodeError as error:
            raise self.error(f"{name} is not Unicode text: {error}") from None

    def read_json(self, name: str, required: bool = False) -> dict[str, Any]:
        if not required and self.find(name) is None:
            return {}
        text = self.read_text(name)
        try:
            content = json.loads(text)
        except ValueError as error:
            raise self.error(f"{name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise self.error(f"{name} must hold a JSON object")
        return content

    @contextmanager
    def clean_copy(self, *names: str) -> Iterator[Path]:
        """Yield a folder with these files in plain UTF-8, and no hub or code for transformers."""
        with TemporaryDirectory() as folder:
            for name in filter(self.find, names):
                Path(folder, name).write_bytes(self.read_text(name).encode())
            yield Path(folder)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turn whatever transformers or tokenizers raise into an error that names the file."""
        try:
            yield
        except SettingError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            raise self.error(f"{name}: {type(error).__name__}: {cause}") from error

    @cached_property
    def _hub(self) -> "HubCommit":
        from batchline.spec.hub import HubCommit  # a folder is spared the client's import

        return HubCommit(self.model, self._asked_commit)

    @contextmanager
    def _asking_the_hub(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            raise self.error(
                f"it is not a folder, and the hub did not give {name} "
                f"({type(error).__name__}: {first_line}). "
                "If the whole model is cached, HF_HUB_OFFLINE=1 runs it without the hub"
            ) from None
