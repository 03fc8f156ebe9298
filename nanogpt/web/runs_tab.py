"""The Runs tab: the runs on this disk and on the Hub, to open, fork, delete and compare."""

import functools
from typing import Any, NamedTuple

import gradio as gr

from nanogpt import api
from nanogpt.api import Run
from nanogpt.errors import UserError
from nanogpt.export.chart import line_chart
from nanogpt.hub import catalog
from nanogpt.hub.catalog import Summary
from nanogpt.runner.comparison import LIST_HEADER, Comparison, list_row
from nanogpt.runner.manage import Deletion, OnlyOnHub
from nanogpt.store.status import for_visitors
from nanogpt.web import markup, wording
from nanogpt.web.access import authorized_user, require_authorized
from nanogpt.web.new_run_form import hub_name
from nanogpt.web.refresh import CONCURRENT, DIRECT, Changes, keep_fresh
from nanogpt.web.state import AppState

_FIRST_COMPARED = 4
_WITH_HUB = "Delete its Hub repo too"


class Question(NamedTuple):
    """What the owner is being asked to agree to."""

    run: str
    deletion: Deletion | None  # None until the tick, for a run that is only on the Hub


def build_runs_tab(app: AppState, tabs: gr.Tabs, tab: gr.Tab) -> None:
    listing = gr.HTML(elem_id="runs")
    with gr.Column(visible=False) as for_owner:
        chosen = gr.Dropdown(label="Run or Hub repo", info="Pick one, or type OWNER/NAME.", allow_custom_value=True)
        with gr.Row():
            open_button = gr.Button("Open", variant="primary", min_width=80)
            fork_button, delete_button = gr.Button("Fork…", min_width=80), gr.Button("Delete…", min_width=80)
        news = gr.HTML(elem_id="runs-news")
        with gr.Column(visible=False, variant="panel") as forking:
            about = "A copy with the optimizer and the place in the data, which then goes its own way."
            fork_name = gr.Textbox(label="What to call the fork", info=about, max_length=64, max_lines=1)
            with gr.Row():
                fork_yes = gr.Button("Create the fork", variant="primary", min_width=120)
                fork_no = gr.Button("Cancel", min_width=120)
        with gr.Column(visible=False, variant="panel") as deleting:
            with_hub, asked = gr.Checkbox(label=_WITH_HUB), gr.State()
            with gr.Row():
                delete_yes = gr.Button("Delete it", variant="stop", min_width=120)
                delete_no = gr.Button("Keep it", min_width=120)
        compared = gr.Dropdown(label="Compare", multiselect=True, allow_custom_value=True)
        comparison = gr.HTML(elem_id="comparison")
    parts = [news, forking, deleting, with_hub, asked, delete_yes, tabs]

    def at_rest(message: str = "") -> Changes:
        return {news: message, forking: gr.update(visible=False), deleting: gr.update(visible=False), asked: None}

    def show(profile: gr.OAuthProfile | None, to_compare: list[str] | None) -> Changes:
        if not authorized_user(profile):
            return {listing: _table(_shown_to_visitors(app.run)), for_owner: gr.update(visible=False)}
        found = app.run_list.read()
        step_of = {run.run: run.step for run in found.runs}
        steps = tuple((name, step_of.get(name)) for name in to_compare or ())
        names, readable = [run.run for run in found.runs], [run.run for run in found.runs if not run.problem]
        problems = [f"{run.run}: {text}" for run in found.runs if (text := run.problem or run.warning)]
        problems += [f"Runs that are only on the Hub are not listed. {found.hub_problem}"] * bool(found.hub_problem)
        return {
            comparison: compare(steps, found.hub_problem) if steps else "",
            listing: _table(found.runs) + "".join(markup.note(wording.for_page(each), "warning") for each in problems),
            for_owner: gr.update(visible=True),
            chosen: gr.update(choices=names, value=app.run.name if app.run.name in names else None),
            compared: gr.update(choices=readable, value=readable[:_FIRST_COMPARED]),
        }

    @functools.lru_cache(maxsize=8)
    def compare(steps: tuple[tuple[str, int | None], ...], hub_problem: str | None) -> str:
        """It may read from the Hub, so it is worked out again only when a run has moved or an outage has ended."""
        try:
            return _comparison(api.compare([_checked(name) for name, _ in steps]))
        except (UserError, OSError) as error:
            return markup.error(error)

    @markup.toasting
    def on_open(name: str | None, profile: gr.OAuthProfile | None) -> Changes:
        who = require_authorized(profile)
        try:
            with app.working():
                run = Run.open(_checked(name))
                if name and "/" in name:  # the disk's copy may be behind
                    run.fetch(**app.request_defaults(run, who) | {"overrides": {}})
                app.select(run)
        except (UserError, OSError) as error:
            return at_rest(markup.error(error))
        return at_rest() | {tabs: gr.Tabs(selected="train")}

    @markup.toasting
    def on_fork(name: str | None, new: str | None, profile: gr.OAuthProfile | None) -> Changes:
        who = require_authorized(profile)
        try:
            if not (new := (new or "").strip()):
                raise UserError("Fill in “What to call the fork”.")
            with app.working():
                child = Run.open(_checked(name)).fork(new)
        except (UserError, OSError) as error:
            return {news: markup.error(error)}
        try:
            app.open(child, who)  # on a Space this gives it a repo of its own, which outlasts a restart
        except UserError as error:
            return at_rest(markup.note(f"“{new}” is on this disk.") + markup.error(error))
        return at_rest() | {tabs: gr.Tabs(selected="train")}

    def ask(name: str | None, *, has_hub_too: bool) -> Changes:
        """Shows what would be deleted, and keeps that on the server for the button that agrees to it."""
        try:
            run = Run(_checked(name, is_repo_allowed=False))
            deletion = run.deletion(with_hub=has_hub_too)
            question = markup.note(deletion.question, "warning")
        except OnlyOnHub as error:
            deletion, question = None, markup.note(f"{error} To delete that repo, tick “{_WITH_HUB}”.", "warning")
        except (UserError, OSError) as error:
            return at_rest(markup.error(error))
        return at_rest(question) | {
            deleting: gr.update(visible=True),
            with_hub: gr.update(value=has_hub_too, visible=deletion is None or deletion.has_repo),
            asked: Question(run.name, deletion),
            delete_yes: gr.update(interactive=deletion is not None),
        }

    @markup.toasting
    def on_ask(name: str | None, profile: gr.OAuthProfile | None) -> Changes:
        require_authorized(profile)
        return ask(name, has_hub_too=False)

    @markup.toasting
    def on_tick(name: str | None, has_hub_too: bool, profile: gr.OAuthProfile | None) -> Changes:
        require_authorized(profile)
        return ask(name, has_hub_too=has_hub_too)

    @markup.toasting
    def on_delete(question: Question | None, has_hub_too: bool, profile: gr.OAuthProfile | None) -> Changes:
        require_authorized(profile)
        if (deletion := question.deletion if question else None) is None:
            return at_rest()
        try:
            if Run(deletion.name).deletion(with_hub=has_hub_too) != deletion:  # the run or the tick has changed
                return ask(deletion.name, has_hub_too=has_hub_too)
            _delete(app, deletion)
        except (UserError, OSError) as error:
            return at_rest(markup.error(error))
        return at_rest(markup.note(deletion.report))

    def on_choose(name: str | None, question: Question | None) -> Any:
        """Takes back a question about another run. Other news stays: a deletion changes the choice too."""
        return at_rest() if question and question.run != (name or "").strip() else gr.skip()

    def on_select(profile: gr.OAuthProfile | None) -> None:
        if authorized_user(profile):
            app.run_list.expire()
            compare.cache_clear()

    again = keep_fresh(show, [listing, for_owner, chosen, compared, comparison], [compared], tab=tab)
    tab.select(on_select, **DIRECT).then(**again)
    compared.change(**again)
    chosen.change(on_choose, [chosen, asked], parts, trigger_mode="always_last", **DIRECT)
    gr.on([tab.select, fork_no.click, delete_no.click], lambda: at_rest(), None, parts, **DIRECT)
    fork_button.click(lambda: at_rest() | {forking: gr.update(visible=True)}, None, parts, **DIRECT)
    waiting: dict[str, Any] = {"js": f"() => {markup.note('One moment…')!r}", "outputs": news}
    open_button.click(None, **waiting).then(on_open, chosen, parts, **CONCURRENT)
    gr.on([fork_yes.click, fork_name.submit], None, **waiting).then(on_fork, [chosen, fork_name], parts, **CONCURRENT)
    delete_button.click(on_ask, chosen, parts, **CONCURRENT)
    with_hub.input(on_tick, [chosen, with_hub], parts, trigger_mode="always_last", **CONCURRENT)
    delete_yes.click(on_delete, [asked, with_hub], parts, **CONCURRENT).then(**again)


def _checked(name: str | None, *, is_repo_allowed: bool = True) -> str:
    if not (name := (name or "").strip()):
        raise UserError("Pick a run under “Run or Hub repo” first.")
    if "/" in name and not is_repo_allowed:
        raise UserError("To delete a run, pick its name under “Run or Hub repo”.")
    return hub_name(name) if "/" in name else name


def _delete(app: AppState, deletion: Deletion) -> None:
    offered = app.public_playground.run
    deletion.carry_out()
    app.note_deletion(deletion.name)
    if offered and offered.name == deletion.name:
        app.public_playground.close()
    if app.run.name == deletion.name:
        others = api.list_runs(with_hub=False).runs
        app.select(Run(others[0].run) if others else app.default_run)


def _shown_to_visitors(run: Run) -> list[Summary]:
    """The run on the Train tab, with no private repo's name and no path."""
    shown = [each for each in catalog.list_runs(with_hub=False).runs if each.run == run.name]
    if shown and not shown[0].problem:
        return [shown[0].model_copy(update={"hub_repo": for_visitors(run.files, run.status()).hub_repo})]
    return shown


def _table(runs: list[Summary]) -> str:
    if not runs:
        return markup.note("No runs yet. Press Start, or make one under New run.")
    paused = {"state": "paused"}  # a quota is the account's, and no state of a run
    runs = [run.model_copy(update=paused) if run.state == "out_of_quota" else run for run in runs]
    return markup.table(LIST_HEADER, map(list_row, runs))


def _comparison(found: Comparison) -> str:
    """Validation where a run has a curve of it, and training until then."""
    curves = {}
    for run in found.runs:
        kind = "validation" if len(run.curves["validation"]) > 2 else "training"
        curves[f"{run.run}, {kind}"] = run.curves[kind]
    header, *rows = found.table()
    chart = line_chart("Bits per byte", curves) if any(curves.values()) else ""
    return markup.note(found.verdict()) + chart + markup.table(header, rows)
