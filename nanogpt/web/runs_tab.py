"""The Runs tab: the runs on this disk and on the Hub, to open, fork, delete and compare."""

import functools
from typing import Any

import gradio as gr

from nanogpt import api
from nanogpt.api import Run
from nanogpt.api.values import LIST_HEADER, Comparison, Deletion, OnlyOnHub, Summary, line_chart, list_row
from nanogpt.errors import Problem, UserError
from nanogpt.web import markup
from nanogpt.web.access import authorized_user, for_owner
from nanogpt.web.new_run_form import hub_name
from nanogpt.web.refresh import CONCURRENT, DIRECT, Changes, keep_fresh
from nanogpt.web.state import AppState

_FIRST_COMPARED = 4
_WITH_HUB = "Delete its Hub repo too"
# The run that the owner is asked about, and what would go. Of one that is only on the Hub, nothing until the tick.
Question = tuple[str, Deletion | None]


def build_runs_tab(app: AppState, tabs: gr.Tabs, tab: gr.Tab) -> None:
    listing = gr.HTML(elem_id="runs")
    with gr.Column(visible=False) as panel:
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
            return {listing: _table(_shown_to_visitors(app.run)), panel: gr.update(visible=False)}
        found = app.run_list.read()
        step_of = {run.run: run.step for run in found.runs}
        steps = tuple((name, step_of.get(name)) for name in to_compare or ())
        names, readable = [run.run for run in found.runs], [run.run for run in found.runs if not run.problem]
        problems = [Problem(text).after(f"{run.run}:") for run in found.runs if (text := run.problem or run.warning)]
        if found.hub_problem:
            problems.append(Problem(found.hub_problem).after("Runs that are only on the Hub are not listed."))
        return {
            comparison: compare(steps, found.hub_problem) if steps else "",
            listing: _table(found.runs) + "".join(map(markup.warning, problems)),
            panel: gr.update(visible=True),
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

    def on_open(who: str, name: str | None) -> Changes:
        try:
            with app.working():
                run = Run.open(_checked(name))
                if name and "/" in name:  # the disk's copy may be behind
                    run.fetch(**app.request(run, who) | {"overrides": {}})
                app.select(run)
        except (UserError, OSError) as error:
            return at_rest(markup.error(error))
        return at_rest() | {tabs: gr.Tabs(selected="train")}

    def on_fork(who: str, name: str | None, new: str | None) -> Changes:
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

    def on_ask(_: str, name: str | None, has_hub_too: bool = False) -> Changes:
        """Shows what would be deleted, and keeps that on the server for the button that agrees to it."""
        try:
            run = Run(_checked(name, is_repo_allowed=False))
            deletion = run.deletion(with_hub=has_hub_too)
            question = markup.warning(deletion.question)
        except OnlyOnHub as error:
            deletion, question = None, markup.warning(f"{error} To delete that repo, tick “{_WITH_HUB}”.")
        except (UserError, OSError) as error:
            return at_rest(markup.error(error))
        return at_rest(question) | {
            deleting: gr.update(visible=True),
            with_hub: gr.update(value=has_hub_too, visible=deletion is None or deletion.has_repo),
            asked: (run.name, deletion),
            delete_yes: gr.update(interactive=deletion is not None),
        }

    def on_delete(who: str, question: Question | None, has_hub_too: bool) -> Changes:
        if not (question and (deletion := question[1])):
            return at_rest()
        try:
            if Run(deletion.name).deletion(with_hub=has_hub_too) != deletion:  # the run or the tick has changed
                return on_ask(who, deletion.name, has_hub_too)
            _delete(app, deletion)
        except (UserError, OSError) as error:
            return at_rest(markup.error(error))
        return at_rest(markup.note(deletion.report))

    def on_choose(name: str | None, question: Question | None) -> Any:
        """Takes back a question about another run. Other news stays: a deletion changes the choice too."""
        return at_rest() if question and question[0] != (name or "").strip() else gr.skip()

    def on_select(profile: gr.OAuthProfile | None) -> None:
        if authorized_user(profile):
            app.run_list.expire()
            compare.cache_clear()

    again = keep_fresh(show, [listing, panel, chosen, compared, comparison], [compared], tab=tab)
    tab.select(on_select, **DIRECT).then(**again)
    compared.change(**again)
    chosen.change(on_choose, [chosen, asked], parts, trigger_mode="always_last", **DIRECT)
    gr.on([tab.select, fork_no.click, delete_no.click], lambda: at_rest(), None, parts, **DIRECT)
    fork_button.click(lambda: at_rest() | {forking: gr.update(visible=True)}, None, parts, **DIRECT)
    waiting: dict[str, Any] = {"js": f"() => {markup.note('One moment…')!r}", "outputs": news}
    open_button.click(None, **waiting).then(for_owner(on_open), chosen, parts, **CONCURRENT)
    forked = gr.on([fork_yes.click, fork_name.submit], None, **waiting)
    forked.then(for_owner(on_fork), [chosen, fork_name], parts, **CONCURRENT)
    delete_button.click(for_owner(on_ask), chosen, parts, **CONCURRENT)
    with_hub.input(for_owner(on_ask), [chosen, with_hub], parts, trigger_mode="always_last", **CONCURRENT)
    delete_yes.click(for_owner(on_delete), [asked, with_hub], parts, **CONCURRENT).then(**again)


def _checked(name: str | None, *, is_repo_allowed: bool = True) -> str:
    if not (name := (name or "").strip()):
        raise UserError("Pick a run under “Run or Hub repo” first.")
    if "/" in name and not is_repo_allowed:
        raise UserError("To delete a run, pick its name under “Run or Hub repo”.")
    return hub_name(name) if "/" in name else name


def _delete(app: AppState, deletion: Deletion) -> None:
    offered = app.public_playground.run
    deletion.carry_out()
    app.seen.add(deletion.name)
    app.run_list.expire()
    if offered and offered.name == deletion.name:
        app.public_playground.close()
    if app.run.name == deletion.name:
        others = api.list_runs(with_hub=False).runs
        app.select(Run(others[0].run) if others else app.default_run)


def _shown_to_visitors(run: Run) -> list[Summary]:
    """The run on the Train tab, with no private repo's name and no path."""
    shown = [each for each in api.list_runs(with_hub=False).runs if each.run == run.name]
    if shown and not shown[0].problem:
        return [shown[0].model_copy(update={"hub_repo": run.for_visitors(run.status()).hub_repo})]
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
