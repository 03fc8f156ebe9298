"""The Playground tab: a chat, or a text to continue."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import gradio as gr

from nanogpt.api import Run
from nanogpt.config.sampling import Sampling
from nanogpt.errors import UserError
from nanogpt.store import checkpoint
from nanogpt.web import markup, playground_jobs
from nanogpt.web.access import authorized_user
from nanogpt.web.playground_limits import CLOSED, REPLIES_A_MINUTE, Limits, Service, Stream, VisitorService
from nanogpt.web.playground_switch import build_switch
from nanogpt.web.refresh import CONCURRENT, DIRECT, Changes, keep_fresh
from nanogpt.web.state import AppState
from nanogpt.web.worker import Job

MAX_PROMPT = 2000  # characters
MAX_TOKENS = 500
MAX_SECONDS = 600  # a model of 1.7B parameters is slow on one core
VISITOR_SECONDS = 120
CHAT, CONTINUE = "Chat", "Continue a text"


@dataclass(eq=False)
class Turn:
    run: str
    question: str
    answer: str = ""
    base_answer: str | None = None  # shown, but no part of the conversation


def build_playground_tab(app: AppState, tab: gr.Tab) -> None:
    for_owner = Service(Limits(MAX_PROMPT, MAX_TOKENS, MAX_SECONDS, turns=100))
    for_visitors = VisitorService(Limits(500, 150, VISITOR_SECONDS, turns=4), app.public_playground)

    about, run_name = gr.HTML(elem_id="playground"), gr.Textbox(visible=False)
    with gr.Column(visible=False) as form:
        mode = gr.Radio([CHAT, CONTINUE], value=CONTINUE, label="Mode")
        with gr.Column(visible=False) as chatting:
            transcript, history = gr.HTML(elem_id="chat"), gr.State([])
            message = gr.Textbox(label="Message", max_length=MAX_PROMPT)
            with gr.Row():
                send = gr.Button("Send", variant="primary", min_width=120)
                clear = gr.Button("New chat", min_width=120)
            compare = gr.Checkbox(label="Show the base model's reply too")
            system = gr.Textbox(label="System instructions (optional)", max_length=MAX_PROMPT)
        with gr.Column() as continuing:
            prompt = gr.Textbox("The", label="Prompt", lines=2, max_length=MAX_PROMPT)
            button = gr.Button("Generate", variant="primary")
            output = gr.Textbox(label="Output", lines=8, interactive=False, elem_id="output")
        with gr.Row():
            weights = gr.Radio(["Latest", "Best"], value="Latest", label="Checkpoint")
            tokens = gr.Slider(1, MAX_TOKENS, 150, step=1, label="New tokens", min_width=200)
            seed = gr.Number(0, label="Seed", precision=0, minimum=0, maximum=2**31)
        with gr.Row():
            temperature = gr.Slider(0, 2, 0.8, step=0.05, label="Temperature", min_width=200)
            top_k = gr.Slider(0, 500, 50, step=1, label="Top-k (0 is off)", min_width=200)
            top_p = gr.Slider(0.05, 1, 1, step=0.05, label="Top-p", min_width=200)
    build_switch(app, tab, for_visitors.limits)
    controls = [weights, tokens, temperature, top_k, top_p, seed]

    def served(profile: gr.OAuthProfile | None, wanted: str | None = None) -> tuple[Run, Service]:
        if authorized_user(profile):
            if not checkpoint.folders(app.run.files):
                raise UserError("There is no model yet. Press Start on the Train tab first.")
            return app.run, for_owner
        if (run := app.public_playground.run) is None:
            raise UserError(CLOSED)
        if wanted not in (None, _mode_of(run)):  # continuing raw text brings out an assistant's training data
            raise UserError(f"“{wanted}” is not open to visitors for this model.")
        return run, for_visitors

    @markup.toasting
    def on_generate(profile: gr.OAuthProfile | None, text: str, which: str, *sampling: Any) -> Iterator[str]:
        run, service = served(profile, CONTINUE)
        text, options = _checked(prompt, text, service.limits), _options(service.limits, *sampling)
        job = partial(playground_jobs.generate, run, text, options, best=which == "Best")
        with service.answering(run) as stream, closing(stream(job)) as pieces:
            yield text
            yield from itertools.accumulate(pieces)

    @markup.toasting
    def on_send(
        profile: gr.OAuthProfile | None,
        text: str,
        turns: list[Turn],
        instructions: str,
        with_base: bool,
        which: str,
        *sampling: Any,
    ) -> Iterator[tuple[Any, ...]]:
        run, service = served(profile, CHAT)
        text, options = _checked(message, text, service.limits), _options(service.limits, *sampling)
        if not text.strip():
            raise UserError("Type a message first.")
        turns[:] = [turn for turn in turns if turn.run == run.name][-service.limits.turns :]
        messages = _messages(_checked(system, instructions, service.limits), turns, text)
        job = partial(playground_jobs.chat, run, messages, options, best=which == "Best")
        with service.answering(run) as stream:
            turns.append(turn := Turn(run.name, text, base_answer="" if with_base and service is for_owner else None))
            yield _transcript(turns, is_writing=True), ""
            try:
                with closing(_write(turn, stream, job)) as pieces:
                    for _ in itertools.takewhile(lambda _: turn in turns, pieces):
                        yield _transcript(turns, is_writing=True), gr.skip()
            except UserError:
                if not turn.answer:  # the message goes back into its box
                    del turns[-1:]
                yield _transcript(turns), gr.skip() if turn.answer else text
                raise
        yield _transcript(turns), gr.skip()

    def on_clear(turns: list[Turn]) -> str:
        """In place, which ends a reply. After Gradio's `cancels`, a piece on its way would bring the old chat back."""
        turns.clear()
        return ""

    def on_other_run(name: str, turns: list[Turn]) -> Any:
        return on_clear(turns) if turns and turns[0].run != name else gr.skip()

    def show(profile: gr.OAuthProfile | None) -> Changes:
        try:
            run, service = served(profile)
            trained_for, limits = _mode_of(run), service.limits
            own_prompt = _system_prompt_of(run) if service is for_owner else ""
        except UserError as error:  # it may name a path
            problem = str(error) if authorized_user(profile) else CLOSED
            return {about: markup.note(problem), form: gr.update(visible=False)}
        shared = f"Visitors share {REPLIES_A_MINUTE} replies a minute. " * (service is for_visitors)
        return {
            run_name: run.name,
            mode: gr.update(value=trained_for, visible=service is for_owner),
            about: markup.note(f"Try the run “{run.name}”. {shared}It runs on the CPU, and spends no quota."),
            form: gr.update(visible=True),
            compare: gr.update(visible=service is for_owner),
            tokens: gr.update(maximum=limits.tokens),
            **{box: gr.update(max_length=limits.characters) for box in (prompt, message)},
            system: gr.update(max_length=limits.characters, placeholder=own_prompt),
        }

    def on_mode(chosen: str) -> tuple[Any, Any]:
        return gr.update(visible=chosen == CHAT), gr.update(visible=chosen == CONTINUE)

    keep_fresh(show, [about, run_name, form, compare, tokens, prompt, message, system, mode], tab=tab)
    run_name.change(on_other_run, [run_name, history], transcript, **DIRECT)
    mode.change(on_mode, mode, [chatting, continuing], **DIRECT)
    button.click(on_generate, [prompt, *controls], output, **CONCURRENT)
    inputs, outputs = [message, history, system, compare, *controls], [transcript, message]
    gr.on([send.click, message.submit], on_send, inputs, outputs, **CONCURRENT)
    clear.click(on_clear, history, transcript, **DIRECT)


def _mode_of(run: Run) -> str:
    """What it was trained for."""
    current = checkpoint.latest(run.files)
    return CHAT if current and current.record.task.takes_messages else CONTINUE


def _system_prompt_of(run: Run) -> str:
    """What is sent while the box is empty."""
    current = checkpoint.latest(run.files)
    return (current.record.settings.system_prompt if current else None) or ""


def _write(turn: Turn, stream: Stream, job: Job) -> Generator[None, None, None]:
    """Fill in the turn's answers, and yield after each piece."""
    for piece in stream(partial(job, of_base=False)):
        turn.answer += piece
        yield
    if turn.base_answer is not None:
        for piece in stream(partial(job, of_base=True)):
            turn.base_answer += piece
            yield


def _checked(box: gr.Textbox, text: str | None, limits: Limits) -> str:
    if len(text or "") > limits.characters:
        raise UserError(f"“{box.label}” takes at most {limits.characters:,} characters.")
    return (text or "").encode(errors="replace").decode()


def _options(
    limits: Limits, max_tokens: int, temperature: float, top_k: int, top_p: float, seed: int | None
) -> Sampling:
    if not max_tokens <= limits.tokens:
        raise UserError(f"“New tokens” can be at most {limits.tokens}.")
    return Sampling(int(max_tokens), temperature, int(top_k), top_p, seed or 0)


def _messages(system: str, turns: Sequence[Turn], question: str) -> list[dict[str, str]]:
    pairs = [("system", system)] if system.strip() else []
    for turn in turns:
        pairs += [("user", turn.question), ("assistant", turn.answer)]
    return [{"role": role, "content": content} for role, content in [*pairs, ("user", question)]]


def _transcript(turns: Sequence[Turn], *, is_writing: bool = False) -> str:
    parts = []
    for turn in turns:
        answers = [markup.message("ours", turn.run, turn.answer)]
        if turn.base_answer is not None:
            answers.append(markup.message("base", "The base model", turn.base_answer))
        parts += [markup.message("user", "You", turn.question), markup.side_by_side(*answers)]
    return markup.log(*parts, is_busy=is_writing)
