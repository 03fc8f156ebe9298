"""Which of a run's two copies goes on: the disk's or the Hub's."""

from enum import Enum, auto
from typing import Literal

from nanogpt.errors import Remedy, UserError
from nanogpt.store.record import Record, descends

Side = Literal["local", "hub"]


class Choice(Enum):
    SAME = auto()
    PUSH = auto()  # the disk's is ahead
    PULL = auto()  # the Hub's is ahead
    ASK = auto()  # either would lose work, so the user must choose
    KEEP_LOCAL = auto()  # the Hub's is set aside
    KEEP_HUB = auto()  # the disk's is set aside


def choose(
    local: Record | None, on_hub: Record | None, keep: Side | None = None, *, hub_is_sound: bool = True
) -> Choice:
    """`keep` decides only where taking the later copy is not possible."""
    if local is None or on_hub is None:
        return Choice.PUSH if local else Choice.PULL if on_hub else Choice.SAME
    if descends(local.lineage, on_hub.lineage):
        return Choice.SAME if local.lineage == on_hub.lineage else Choice.PUSH
    if hub_is_sound and descends(on_hub.lineage, local.lineage):
        return Choice.PULL
    if keep == "local":
        return Choice.KEEP_LOCAL
    return Choice.KEEP_HUB if keep == "hub" and hub_is_sound else Choice.ASK


class Diverged(UserError):
    def __init__(self, repo: str, local: Record, on_hub: Record) -> None:
        super().__init__(
            f"The copy on this disk (step {local.step:,}) and the one in {repo} (step {on_hub.step:,}) were trained "
            "apart. Both are untouched.",
            Remedy("Choose one, with $keep_local or $keep_hub."),
        )


def require_not_behind(repo: str, local: Record, on_hub: Record | None) -> None:
    if on_hub and choose(local, on_hub) not in (Choice.SAME, Choice.PUSH):
        raise Diverged(repo, local, on_hub)
