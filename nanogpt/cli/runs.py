"""`list`, `compare`, `fork` and `delete`."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

import nanogpt
from nanogpt.cli import options as o
from nanogpt.cli.train import suggest_for
from nanogpt.errors import UserError
from nanogpt.io.terminal import ProgressLine, escape_controls, say, table


def list_runs(
    local: Annotated[bool, Option("--local", help="Do not ask the Hub.")] = False, as_json: o.AsJson = False
) -> None:
    """List the runs on this disk and in your Hub repos, the last trained first."""
    from nanogpt import api
    from nanogpt.runner.comparison import LIST_HEADER, list_row

    with ProgressLine("Looking for runs", visible=not local):
        listing = api.list_runs(with_hub=not local)
    if as_json:
        print(json.dumps({"runs": [run.model_dump() for run in listing.runs], "hub_problem": listing.hub_problem}))
        return
    if listing.runs:
        print(table([LIST_HEADER, *map(list_row, listing.runs)]))
    else:
        say("There are no runs yet. `nanogpt train NAME --data sample` makes one.")
    for run in listing.runs:
        if run.problem or run.warning:
            say(f"{run.run}: {run.problem or run.warning}")
    if listing.hub_problem:
        say(f"Runs that are only on the Hub are not listed. {listing.hub_problem}")


def compare(
    names: Annotated[list[str], Argument(metavar="RUN...", help="Names of runs, or their repos as OWNER/NAME.")],
    as_json: o.AsJson = False,
) -> None:
    """Set runs side by side, with the settings in which they differ."""
    from nanogpt import api

    with ProgressLine("Reading the runs"):
        comparison = api.compare(names)
    print(comparison.model_dump_json() if as_json else f"{table(comparison.table())}\n\n{comparison.verdict()}")


def fork(name: o.RunName, new: Annotated[str, Argument(metavar="NEW", help="The copy's name.")]) -> None:
    """Copy a run, with its optimizer and its place in the data. The copy has no Hub repo."""
    with ProgressLine(f"Copying {name}"):
        copy = nanogpt.Run(name).fork(new)
    say(f"Forked {name} at step {copy.status().step:,}.")
    suggest_for(copy)


def delete(
    name: o.RunName,
    with_hub: Annotated[bool, Option("--with-hub", help="Delete its Hub repo too.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete a run from this disk. It asks first, and leaves the Hub repo."""
    from nanogpt.runner.manage import OnlyOnHub

    try:
        deletion = nanogpt.Run(name).deletion(with_hub=with_hub)
    except OnlyOnHub as error:
        raise UserError(f"{error} To delete that repo, add --with-hub.") from None
    if not (yes or _agrees(deletion.question)):
        raise UserError("Nothing was deleted. Answer y, or pass --yes.")
    deletion.carry_out()
    say(deletion.report)


def _agrees(question: str) -> bool:
    try:
        return typer.confirm(escape_controls(question), err=True)
    except typer.Abort:  # there is no terminal to answer from
        say("")
        return False
