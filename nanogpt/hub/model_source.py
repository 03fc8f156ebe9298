"""Where the files are of a model that the user names: a run, a folder, a Hub model, or an adapter on one."""

import functools
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from nanogpt.config.settings import HUB_PREFIX, REPO_ID, Settings
from nanogpt.data.tokenizer import CONFIG as TOKENIZER_CONFIG
from nanogpt.data.tokenizer import Tokenizer, hf_tokenizer
from nanogpt.errors import Unreachable, UserError
from nanogpt.hub import catalog
from nanogpt.hub.pull import with_withheld
from nanogpt.hub.remote import inspect
from nanogpt.model.adapter import BASE_FILES, BASE_FOLDER, Base, is_bare_adapter, read_adapter
from nanogpt.model.folder import load_merged
from nanogpt.model.spec import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Config
from nanogpt.store import checkpoint, inventory
from nanogpt.store.checkpoint import MANIFEST, RECORD, Checkpoint
from nanogpt.store.run import RunFolder


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are."""

    name: str
    home: Path | None
    revision: str | None = None  # of a Hub model

    @functools.cached_property
    def _downloaded(self) -> Path:
        """Named after the commit. It is looked up once, so that the model which is checked is the one pinned."""
        from nanogpt.model import hf

        repo = self.name.removeprefix(HUB_PREFIX)
        folder = hf.download(repo, self.revision, [*BASE_FILES, "README.md"])
        if not any(folder.glob("model*.safetensors")):  # perhaps an adapter
            hf.download(repo, folder.name, [MANIFEST, RECORD, ADAPTER_CONFIG, ADAPTER_WEIGHTS])
        return folder

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with resolve(self.name, self.home) as source:
            if isinstance(source, Path):
                yield source
            elif _is_lora_run(self._downloaded) and _has_own_base(self._downloaded):  # that is in its private repo
                with checkpoint.snapshot(catalog.open_run(source, self.home)) as newest:
                    yield newest.folder
            else:
                yield self._downloaded

    def pin(self, run: RunFolder, expected: Base | None = None) -> Base:
        with resolve(self.name, self.home) as source, self.folder() as folder:
            if is_bare_adapter(folder):
                return keep_base(run, self.merged(folder).save_pretrained, expected)
            if isinstance(source, Path):
                return keep_base(run, functools.partial(link_base, folder), expected)
            return Base(source, folder.name)

    def settings(self) -> Settings | None:
        """Those of the run that it is, if it is one."""
        with resolve(self.name, self.home) as source, suppress(UserError):
            if isinstance(source, Path):
                return Checkpoint.read(source).record.settings
            if (remote := inspect(source)) and remote.record:
                return with_withheld(remote.record, remote).settings
        return None

    def config_and_tokenizer(self, source: str) -> tuple[Config, Tokenizer]:
        """`source` is what its name resolves to. Someone else's adapter takes from its base whichever it lacks."""
        from nanogpt.model import hf

        try:
            return hf.text_config(hf.pretrained_config(source)), hf_tokenizer(source)
        except UserError as error:
            folder = None
            if not isinstance(error, Unreachable):
                with suppress(UserError):
                    folder = hf.download(source, patterns=[ADAPTER_CONFIG, TOKENIZER_CONFIG])
            if not (folder and (folder / ADAPTER_CONFIG).exists()):
                raise
            with self.folder() as whole:
                if not is_bare_adapter(whole) or _is_lora_run(whole):
                    raise
        base = self._base_of(folder)
        with resolve(base.name, base.home) as found:
            config, has_own = hf.pretrained_config(str(found), base.revision), (folder / TOKENIZER_CONFIG).exists()
            return config, hf_tokenizer(source) if has_own else hf_tokenizer(str(found), base.revision)

    def merged(self, adapter: Path) -> Any:
        """A LoRA run, or someone else's adapter, as one `transformers` model."""
        if _is_lora_run(adapter):
            return load_merged(adapter)
        from nanogpt.model import hf, lora

        base = self._base_of(adapter)
        with base.folder() as folder:
            if (folder / ADAPTER_CONFIG).exists():  # `transformers` would follow it to any path
                raise UserError(f"The base of {self.name} is an adapter too. Merge that one first.")
            return lora.merged_foreign(hf.load(folder, base.name), adapter, self.name)

    def _base_of(self, adapter: Path) -> "ModelSource":
        """That of someone else's adapter. Only an adapter in a folder that the user named may name another folder."""
        config: Config = {}
        with suppress(ValueError, TypeError):
            config = dict(read_adapter(adapter) or {})
        name, revision = str(config.get("base_model_name_or_path")), config.get("revision")
        if Path(self.name).expanduser().is_dir() and Path(name).is_dir():
            return ModelSource(str(Path(name).absolute()), self.home)
        if not re.fullmatch(REPO_ID, name) or not re.fullmatch(r"\w[\w.-]*", str(revision)):
            raise UserError(
                f"{self.name} is an adapter whose base, {name[:200]!r}, is no Hub model or folder that it may name. "
                f"Download it, and set base_model_name_or_path in its {ADAPTER_CONFIG} to where the base is."
            )
        return ModelSource(HUB_PREFIX + name, self.home, str(revision) if revision else None)

    def licence(self) -> str | None:
        """As its model card gives it."""
        with self.folder() as folder, suppress(OSError, ValueError, yaml.YAMLError):
            if (folder / MANIFEST).exists():
                return Checkpoint.read(folder).record.base_licence
            card = metadata_load(folder / "README.md") or {}
            licence = card.get("license_name") or card.get("license")
            return licence[:200] if isinstance(licence, str) else None
        return None


def _is_lora_run(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and (folder / ADAPTER_CONFIG).exists()


def _has_own_base(lora_run: Path) -> bool:
    return inventory.base_part(Checkpoint.read(lora_run)) is not None


@contextmanager
def resolve(name: str, home: Path | None) -> Iterator[Path | str]:
    run = next((run for run in checkpoint.local_runs(home) if run.name == name), None)
    if run:
        with checkpoint.snapshot(run) as newest:
            yield newest.folder
    elif name.startswith(HUB_PREFIX) and Path(name.removeprefix(HUB_PREFIX)).exists():
        raise UserError(f"{name} cannot be told from a folder of this machine. Choose another model.")
    elif Path(name).expanduser().is_dir():
        yield Path(name).expanduser()
    elif re.fullmatch(REPO_ID, name.removeprefix(HUB_PREFIX)):
        yield name.removeprefix(HUB_PREFIX)
    elif catalog.repo_named(name, home):
        with checkpoint.snapshot(catalog.open_run(name, home)) as newest:
            yield newest.folder
    else:
        raise UserError(f"{name} is no run, no folder, and no Hub model of the form OWNER/NAME.")


def keep_base(run: RunFolder, write: Callable[[Path], object], expected: Base | None = None) -> Base:
    """Keep in the run the base that `write` puts into a folder: a local one, or else the Hub's that is `expected`."""
    with checkpoint.scratch(run, "save") as staging:
        write(staging)
        base = expected if expected and not expected.is_kept else Base(BASE_FOLDER, inventory.digest_of(staging))
        if expected and base != expected:
            raise expected.missing()
        shutil.rmtree(base.kept_in(run.folder), ignore_errors=True)
        staging.rename(base.kept_in(run.folder))
    return base


def link_base(source: Path, target: Path) -> None:
    """Without any symbolic links, of which a folder in the Hub's cache is made."""
    for path in (path for pattern in BASE_FILES for path in source.glob(pattern)):
        if path.suffix == ".json":  # these get edited in place, which a hard link would share
            shutil.copyfile(path, target / path.name)
        else:
            checkpoint.link_files({path.name: path.resolve()}, target)
