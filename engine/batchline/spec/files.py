"""A model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from batchline.checks import SettingError


class ModelFiles:
    def __init__(self, model: str) -> None:
        self.model = str(model)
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

    def find(self, name: str) -> Path | None:
        if self._folder is None:
            return self._download(name)
        path = self._config if self._config and name == "config.json" else self._folder / name
        return path if path.is_file() else None

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            hint = "" if self._folder else " (check the id, and that the hub can be reached)"
            raise self.error(f"{name} was not found{hint}")
        return path

    def read_text(self, name: str) -> str:
        """UTF-8, or what Windows editors save: a byte-order mark, or UTF-16."""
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
        """Those that exist, for transformers: in plain UTF-8, with no hub or code within reach."""
        with TemporaryDirectory() as folder:
            for name in filter(self.find, names):
                Path(folder, name).write_bytes(self.read_text(name).encode())
            yield Path(folder)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """transformers and tokenizers refuse a bad file with errors of many kinds."""
        try:
            yield
        except SettingError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            raise self.error(f"{name}: {type(error).__name__}: {cause}") from error

    def _download(self, name: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub.errors import EntryNotFoundError

        try:
            # Asked first, so that sweep points need no network.
            cached = hub.try_to_load_from_cache(self.model, name)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            return Path(hub.hf_hub_download(self.model, name))
        except EntryNotFoundError:
            return None
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
            raise self.error(
                f"it is not a folder, and the hub did not give {name} ({cause})"
            ) from None
