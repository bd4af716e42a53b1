"""The files of one commit on the Hugging Face hub, through its cache."""

from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)
from huggingface_hub.file_download import repo_folder_name


class HubCommit:
    """The files of one commit: by default the last fetched, so a warm cache needs no network."""

    def __init__(self, repo: str, commit: str | None) -> None:
        self._repo = repo
        self._cache = Path(
            constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model")
        )
        ref = self._cache / "refs/main"
        self.commit = commit or (ref.read_text().strip() if ref.is_file() else None)

    def move_to_newest(self) -> None:
        """Ask the hub for its newest commit. If it does not answer, the cached one serves."""
        self.commit = None
        self._download("config.json")

    def find(self, name: str) -> Path | None:
        """Return None for a file that the commit lacks, and raise if that cannot be known."""
        if self.commit:
            cached = hub.try_to_load_from_cache(self._repo, name, revision=self.commit)
            if isinstance(cached, str):
                return Path(cached)
            if cached is not None:  # an earlier 404
                return None
            if (listed := self._listed_names()) is not None:
                return self._download(name) if name in listed else None
            if constants.HF_HUB_OFFLINE:  # as in transformers, the cache is then the whole model
                return None
        return self._download(name)

    def _listed_names(self) -> set[str] | None:
        """Return the commit's file names, which recent versions of `hf download` leave behind."""
        with suppress(Exception):
            return {
                file.path for file in hub.get_cached_repo_tree(self._repo, revision=self.commit)
            }
        return None

    def _download(self, name: str) -> Path | None:
        try:
            path = Path(hub.hf_hub_download(self._repo, name, revision=self.commit))
        except (RemoteEntryNotFoundError, LocalEntryNotFoundError) as error:
            if not _is_not_found(error) and not _is_not_found(error.__cause__):
                raise error.__cause__ or error from None
            self._record_absence(name)
            return None
        commit = path.parents[name.count("/")].name
        if self.commit not in (None, commit):
            raise OSError(f"asked for commit {self.commit}, it answered with {commit}")
        self.commit = commit
        return path

    def _record_absence(self, name: str) -> None:
        """Cache a 404. The client does so only if it names its commit, which a mirror's may not."""
        if self.commit:
            marker = self._cache / ".no_exist" / self.commit / name
            with suppress(OSError):  # the cache may be read-only
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()


def _is_not_found(error: BaseException | None) -> bool:
    return isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND
