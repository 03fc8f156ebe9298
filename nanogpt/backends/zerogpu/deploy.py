"""What `deploy` puts on the Hub. All of it comes from the installed package, so it needs no checkout."""

import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, errors, get_token

import nanogpt
from nanogpt import units
from nanogpt.backends.elsewhere.script import package_files
from nanogpt.config.files import SPACE_VARIABLE, from_variables, inherited
from nanogpt.config.settings import REPO_ID, SAMPLE
from nanogpt.data.resolve import is_on_hub
from nanogpt.errors import Unreachable, UserError
from nanogpt.hub.remote import token_expires
from nanogpt.hub.repos import SQUASH_MARK, SQUASH_NOTE, Repo
from nanogpt.io.hub_client import hub, hub_errors, page_of
from nanogpt.plan.plan import new_settings
from nanogpt.store.run import DEFAULT_NAME, RunFolder

HARDWARE = "zero-a10g"  # ZeroGPU's name in the API, whatever the card
EXPIRING_TOKEN = (
    "Your token expires, as those from `hf auth login` do, and the Space would then stop saving runs. Make a write "
    "token at https://huggingface.co/settings/tokens, set HF_TOKEN to it, and deploy with --store-token."
)
_PACKAGE = Path(nanogpt.__file__).parent


def requirements() -> list[str]:
    """What a Space installs. ZeroGPU brings its own gradio, spaces and torch, so none of them is pinned."""
    needed = [line for line in metadata.requires("nanogpt") or () if "extra ==" not in line]
    return [
        "gradio[oauth]" if line.startswith("gradio") else line
        for line in needed
        if not line.startswith(("spaces", "torch"))
    ]


def space_files() -> dict[str, bytes]:
    package = metadata.distribution("nanogpt")
    installed = [Path(str(file.locate())) for file in package.files or () if file.match("share/nanogpt/app.py")]
    app = _PACKAGE.parent / "app.py" if (_PACKAGE.parent / "pyproject.toml").exists() else installed[0]
    front_matter, introduction = re.findall(
        r"\A(---\n.*?\n---\n)(.*?)(?=\n!\[|\Z)", package.metadata["Description"], re.DOTALL
    )[0]
    return {
        "README.md": (front_matter + introduction).encode(),
        "LICENSE": (package.read_text("licenses/LICENSE") or "").encode(),
        "app.py": app.read_bytes(),
        "requirements.txt": "".join(f"{line}\n" for line in requirements()).encode(),
    } | package_files()


@dataclass(frozen=True)
class Deployment:
    space: str
    existing_files: frozenset[str] | None  # None if there is no such Space yet
    files: dict[str, bytes]
    variables: dict[str, str]
    stale_variables: list[str]  # which another Space may have passed on
    model_repo: str
    is_private: bool
    token_expires: bool

    @classmethod
    def plan(cls, space: str, variables: dict[str, str], *, is_private: bool) -> "Deployment":
        """Changes nothing on the Hub."""
        if not re.fullmatch(REPO_ID, space):
            raise UserError(f"{space!r} is not a Space's name. Write it as OWNER/NAME.")
        _check(variables)
        expires = token_expires()
        existing, known = None, {}
        with hub_errors(f"the Space {space}"):
            try:
                existing = frozenset(file.rfilename for file in hub().space_info(space).siblings or ())
                known = {key: variable.value for key, variable in hub().get_space_variables(space).items()}
            except errors.RepositoryNotFoundError:
                pass
        if existing and "nanogpt/__init__.py" not in existing and existing - {".gitattributes", "README.md"}:
            raise UserError(f"The Space {space} holds another app, and was left alone. Choose a new name.")
        stale = [key for key in inherited(known, space) if key not in variables]
        is_copy = "NANOGPT_RUN" in stale
        known = {key: value for key, value in known.items() if key not in stale} | variables
        # Named after the Space, so that two Spaces of one owner do not share a default run's repo.
        owner, name = space.split("/")
        run = known.get("NANOGPT_RUN") or (DEFAULT_NAME if existing and not is_copy else RunFolder.named(name).name)
        model_repo = known.get("NANOGPT_HUB_REPO") or f"{owner}/nanogpt-{run}"
        variables = variables | {"NANOGPT_RUN": run, SPACE_VARIABLE: space}
        stale = [key for key in stale if key not in variables]
        return cls(space, existing, space_files(), variables, stale, model_repo, is_private, expires)

    @property
    def stale_files(self) -> list[str]:
        return sorted(
            name for name in (self.existing_files or set()) - self.files.keys() if name.startswith("nanogpt/")
        )

    def facts(self, store_token: bool | None) -> dict[str, str]:
        new = f"create, {'private' if self.is_private else 'public'}; only you can train or download"
        outside = [name for name in self.files if not name.startswith("nanogpt/")]
        size = units.size(sum(map(len, self.files.values())))
        stale = ", ".join(self.stale_variables)
        secrets = {True: "HF_TOKEN, your token", False: "none", None: "HF_TOKEN, your token, if you agree"}
        return {
            "Space": f"{self.space} ({new if self.existing_files is None else 'update; it restarts'})",
            "Hardware": f"ZeroGPU ({HARDWARE})",
            "Files": f"{', '.join(outside)} and {len(self.files) - len(outside)} in nanogpt/ ({size})",
            "Files removed": ", ".join(self.stale_files) or "none",
            "Variables": ", ".join(f"{key}={value}" for key, value in self.variables.items()),
            "Variables removed": f"{stale} (not known to be set for this Space; --trainers and --hub set them)"
            if stale
            else "none",
            "Model repo": f"{self.model_repo} (created private if it does not exist)",
            "Secret": "none, because your token expires" if self.token_expires else secrets[store_token],
        }

    def apply(self, *, store_token: bool) -> str:
        self._get_hardware()
        if Repo.look(self.model_repo) is None:
            Repo.create(self.model_repo).commit({SQUASH_MARK: SQUASH_NOTE}, [], "Create the run's repo")
        with hub_errors(f"the Space {self.space}"):
            for key in self.stale_variables:  # before SPACE_VARIABLE, which is set last, vouches for what is left
                hub().delete_space_variable(self.space, key)
            for key, value in self.variables.items():
                hub().add_space_variable(self.space, key, value)
            if store_token:
                hub().add_space_secret(self.space, "HF_TOKEN", get_token() or "")
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationAdd(name, content) for name, content in self.files.items()),
                *map(CommitOperationDelete, self.stale_files),
            ]
            message = f"Deploy nanogpt {nanogpt.__version__}"
            hub().create_commit(self.space, operations, commit_message=message, repo_type="space")
        done = f"Deployed. Once it has built, sign in at {page_of('spaces/' + self.space)} and press Start."
        no_token = " No token was stored. Without the secret HF_TOKEN a restart wipes its runs."
        way_out = EXPIRING_TOKEN if self.token_expires else "--store-token adds it."
        return done if store_token else f"{done}{no_token} {way_out}"

    def _get_hardware(self) -> None:
        """First, so that an account that may not host ZeroGPU is left with nothing half made."""
        try:
            with hub_errors(f"a ZeroGPU Space at {self.space}"):
                if self.existing_files is None:
                    options = {"repo_type": "space", "space_sdk": "gradio", "space_hardware": HARDWARE}
                    hub().create_repo(self.space, private=self.is_private, **options)  # type: ignore[arg-type]
                elif hub().get_space_runtime(self.space).requested_hardware != HARDWARE:
                    hub().request_space_hardware(self.space, HARDWARE)  # type: ignore[arg-type]
        except Unreachable:
            raise
        except UserError as error:
            raise UserError(
                f"{error} Nothing was changed. If this account may not host ZeroGPU, see "
                "https://huggingface.co/docs/hub/spaces-zerogpu for those that may, or train with `nanogpt serve`."
            ) from None


def _check(variables: dict[str, str]) -> None:
    new_settings(from_variables(variables))
    RunFolder.named(variables.get("NANOGPT_RUN", DEFAULT_NAME))
    data = variables.get("NANOGPT_DATA", SAMPLE)
    if data != SAMPLE and not is_on_hub(data):
        raise UserError(f"A Space cannot read {data} from this machine. Give a Hub dataset, or upload it on the page.")
