"""An adapter's folder, and where the weights of its base model are. This needs no PEFT."""

import json
import re
from pathlib import Path
from typing import NamedTuple, Self

from nanogpt.config.settings import REPO_ID
from nanogpt.errors import Remedy, UserError
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.model.spec import ADAPTER_CONFIG, Config

BASE_FOLDER = "base"  # in a run's folder; also the name that its adapter gives a base that is kept there
BASE_FILES = ("config.json", "generation_config.json", "model*.safetensors*")
_DEEPEST = 3  # RUN/milestones/step-N/best


class Base(NamedTuple):
    """A Hub repo at a commit, or `BASE_FOLDER` with the digest of its files. Never a path."""

    name: str
    revision: str

    @classmethod
    def of(cls, adapter_folder: Path) -> Self:
        config = read_adapter(adapter_folder) or {}
        name, revision = config.get("base_model_name_or_path"), config.get("revision")
        if not re.fullmatch(f"({BASE_FOLDER}|{REPO_ID})@[0-9a-f]{{32,64}}", f"{name}@{revision}"):
            raise UserError("This adapter's base is neither a Hub model at a commit, nor kept in its run.")
        return cls(str(name), str(revision))

    @property
    def is_kept(self) -> bool:
        return self.name == BASE_FOLDER

    def as_config(self) -> Config:
        return {"base_model_name_or_path": self.name, "revision": self.revision}

    def kept_in(self, run_folder: Path) -> Path:
        return run_folder / f"{BASE_FOLDER}-{self.revision}"

    def locate(self, adapter_folder: Path, *, offline: bool = False) -> Path:
        """The folder of its weights: the run's own copy, or else the Hub's, downloaded unless `offline`."""
        for folder in map(self.kept_in, adapter_folder.absolute().parents[:_DEEPEST]):
            if folder.is_dir() and _is_self_contained(folder):
                return folder
        if self.is_kept:
            raise self.missing()
        with hub_errors(f"the base model {self.name}"):
            options = {"revision": self.revision, "allow_patterns": list(BASE_FILES), "local_files_only": offline}
            return Path(hub().snapshot_download(self.name, **options))  # type: ignore[call-overload]

    def missing(self) -> UserError:
        return UserError(
            "This run is an adapter on a local model, and its copy of that model is missing or has changed. The run "
            "is untouched.",
            Remedy(
                "Copy $base into its folder from where it was made, or train it once with its first $init_from.",
                base=str(self.kept_in(Path())),
            ),
        )


def read_adapter(folder: Path) -> Config | None:
    """The contents of adapter_config.json, or None for a whole model."""
    path = folder / ADAPTER_CONFIG
    return json.loads(path.read_bytes()) if path.exists() else None


def is_bare_adapter(folder: Path) -> bool:
    """Whether it holds an adapter, and not the weights of a whole model."""
    return (folder / ADAPTER_CONFIG).exists() and not any(folder.glob("model*.safetensors"))


def _is_self_contained(folder: Path) -> bool:
    """A run from elsewhere must not lead a read to another file of this machine."""
    files, index = list(folder.iterdir()), folder / "model.safetensors.index.json"
    if folder.is_symlink() or not all(f.is_file() and not f.is_symlink() for f in files):
        return False
    shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else []
    return {*shards} <= {file.name for file in files} and all(any(map(f.match, BASE_FILES)) for f in files)
