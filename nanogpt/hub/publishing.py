"""Publishes a model to a repo of its own, for people who want to use it and not to train it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from nanogpt.config.settings import REPO_ID
from nanogpt.data.source import FrozenModel
from nanogpt.errors import UserError
from nanogpt.export import release
from nanogpt.export.card_edits import Parts
from nanogpt.export.gguf import why_not_gguf
from nanogpt.hub.repos import Repo
from nanogpt.store import checkpoint, report
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.run import RunFolder

MARK = "nanogpt.json"
_OF_A_NEW_REPO = {".gitattributes", release.CARD}


class _Published(FrozenModel):
    """What was published last. Only a repo that holds this is ever written over."""

    run_id: str = ""
    files: tuple[str, ...] = ()
    card: Parts = {}


@dataclass(frozen=True)
class Publication:
    run: RunFolder
    snapshot: Checkpoint  # with the system prompt in its template
    id: str
    repo: Repo | None  # if it exists
    last: _Published
    is_private: bool

    @classmethod
    def plan(cls, run: RunFolder, snapshot: Checkpoint, id: str, *, private: bool) -> Self:
        if not re.fullmatch(REPO_ID, id):
            raise UserError(f"{id[:100]!r} is not a repo's name. Write it as OWNER/NAME.")
        if not snapshot.record.step:
            raise UserError(f"{run.name} has not been trained yet, so there is nothing to publish.")
        repo, last = Repo.look(id), _Published()
        is_the_runs = id.lower() == str(snapshot.record.settings.hub).lower()
        if is_the_runs or (repo and repo.files.keys() - _OF_A_NEW_REPO):
            try:
                last = _Published.model_validate_json(repo.read(MARK) if repo else b"")
            except ValidationError:
                raise UserError(f"{id} holds something else, and was left alone. Choose another name.") from None
        if repo:
            repo.check_writable()
            if private and not repo.is_private:
                raise UserError(f"{id} is public already. Make it private on the Hub first, or choose another name.")
        return cls(run, snapshot, id, repo, last, repo.is_private if repo else private)

    def facts(self) -> dict[str, str]:
        """What the owner agrees to."""
        record, no_gguf = self.snapshot.record, why_not_gguf(self.snapshot.folder)
        holds = (
            "The weights" + ", GGUF for Ollama" * (not no_gguf) + ", your system prompt" * bool(record.system_prompt)
        )
        facts = {
            "Repo": f"{self.id}, which {'only you' if self.is_private else 'anyone'} can see",
            "Model": f"{self.run.name} at step {record.step:,}",
            "Holds": f"{holds} and a card. None of your rows, and no optimizer.",
            "Take care": "A model can repeat the data that it was trained on to anyone who runs it.",
        }
        if self.last.files:
            facts["Replaces"] = "This run's earlier model" if self.last.run_id == record.id else "Another run's model"
        if record.settings.init_from:
            facts["Base model's licence"] = record.base_licence or "Unknown. See that model's page."
        return facts | ({"No Ollama": no_gguf} if no_gguf else {})

    def carry_out(self) -> str:
        """One commit. Returns the line that runs the model in Ollama, or else the repo's name."""
        record, repo = self.snapshot.record, self.repo
        if repo is None:  # before the export, which takes minutes
            repo = Repo.create(self.id, private=self.is_private)
        with checkpoint.scratch(self.run, "snapshot") as folder:
            release.write_model(self.snapshot.folder, folder / "model", self.id.partition("/")[2], record.system_prompt)
            files: dict[str, Path | bytes] = {path.name: path for path in (folder / "model").iterdir()}
            found = report.read(self.run.folder, record)
            figures = found.figures() if found and found.step == record.step else None
            parts = release.card_parts(self.id, record, figures, has_gguf=release.GGUF in files)
            old_card = repo.read(release.CARD).decode(errors="replace")
            published = _Published(run_id=record.id, files=tuple(sorted(files)), card=parts)
            files[release.CARD] = release.card_text(
                record, parts, old_card * bool(self.last.files), self.last.card
            ).encode()
            files[MARK] = published.model_dump_json(indent=1).encode()
            stale = repo.files.keys() & set(self.last.files) - files.keys()
            repo.commit(files, stale, f"Publish step {record.step}")
        return release.ollama_line(self.id) if release.GGUF in files else self.id
