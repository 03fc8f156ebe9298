"""The Playground tab: a chat, or a text to continue. The owner and visitors each have a worker, and limits."""

import itertools
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gradio as gr

from nanogpt.api import Run
from nanogpt.config.settings import Sampling
from nanogpt.errors import UserError
from nanogpt.web import markup, worker
from nanogpt.web.access import authorized_user, for_owner, is_space
from nanogpt.web.improve_tab import CorrectionForm
from nanogpt.web.refresh import CONCURRENT, DIRECT, Changes, keep_fresh
from nanogpt.web.state import AppState
from nanogpt.web.visitors import PublicPlayground
from nanogpt.web.wording import NO_MODEL, worded

MAX_SECONDS = 600  # of a reply, with the loading of the model; one of 4B parameters writes a few tokens a second
VISITOR_SECONDS = 120
REPLIES_A_MINUTE = 10  # for all visitors together: nothing tells two anonymous ones apart
CLOSED = "The playground is closed to visitors. Only this Space's owner can open it."
CHAT, CONTINUE = "Chat", "Continue a text"


class Service:
    """Answers the owner, one request at a time."""

    characters, tokens, turns = 2000, 500, 100  # in each text that is typed, in a reply, and remembered of a chat

    def __init__(self, seconds: float) -> None:
        self._seconds, self._worker = seconds, worker.KeptWorker()
        # A deadline, not a lock: a request whose tab has gone may never be resumed, and so never release one.
        self._busy_until, self._changed = 0.0, threading.Condition()

    @contextmanager
    def answering(self) -> Iterator[None]:
        with self._changed:
            self._wait_for_turn()
            self._busy_until = mine = time.monotonic() + self._seconds
        try:
            yield
        finally:
            with self._changed:
                if self._busy_until == mine:
                    self._busy_until = 0.0
                    self._changed.notify()

    def _wait_for_turn(self) -> None:
        while (left := self._busy_until - time.monotonic()) > 0:
            self._changed.wait(left)

    def stream(self, run: Run, job: worker.Job) -> Generator[str, None, None]:
        yield from self._worker.stream(job, self._seconds)

    def checked(self, box: gr.Textbox, text: str | None) -> str:
        if len(text or "") > self.characters:
            raise UserError(f"“{box.label}” takes at most {self.characters:,} characters.")
        return (text or "").encode(errors="replace").decode()

    def options(self, max_tokens: int, temperature: float, top_k: int, top_p: float, seed: int | None) -> Sampling:
        if not max_tokens <= self.tokens:
            raise UserError(f"“New tokens” can be at most {self.tokens}.")
        return Sampling(int(max_tokens), temperature, int(top_k), top_p, seed or 0)


class VisitorService(Service):
    """Nobody waits, because waiting requests would fill the queue that a Start's hand-overs need."""

    characters, tokens, turns = 500, 150, 4

    def __init__(self, public: PublicPlayground) -> None:
        super().__init__(VISITOR_SECONDS)
        self._public, self._admitted = public, deque[float](maxlen=REPLIES_A_MINUTE)

    def _wait_for_turn(self) -> None:
        now = time.monotonic()
        if now < self._busy_until:
            raise UserError("The model is answering another visitor. Try again in a moment.")
        if len(self._admitted) == REPLIES_A_MINUTE and (left := math.ceil(self._admitted[0] + 60 - now)) > 0:
            raise UserError(f"Visitors have used their {REPLIES_A_MINUTE} replies a minute. Try again in {left} s.")
        self._admitted.append(now)

    def stream(self, run: Run, job: worker.Job) -> Generator[str, None, None]:
        try:
            with closing(super().stream(run, job)) as pieces:
                for piece in pieces:
                    if not ((choice := self._public.choice) and choice.run == run.name):
                        break
                    yield piece
                else:
                    return
        except UserError as error:  # it may name a path or a private repo
            print(f"A visitor's request to {run.name} failed: {error}", file=sys.stderr)
            raise UserError("The model could not answer. Try a shorter text, or try again later.") from None
        raise UserError(CLOSED)


@dataclass(eq=False)
class Turn:
    run: str
    question: str
    answers: list[str]  # ours, and perhaps the base model's, which is shown but is no part of the conversation


def build_playground_tab(app: AppState, tab: gr.Tab) -> None:
    owner, visitors = Service(MAX_SECONDS), VisitorService(app.public_playground)

    about, run_name = gr.HTML(elem_id="playground"), gr.Textbox(visible=False)
    with gr.Column(visible=False) as form:
        mode = gr.Radio([CHAT, CONTINUE], value=CONTINUE, label="Mode")
        with gr.Column(visible=False) as chatting:
            transcript, history = gr.HTML(elem_id="chat"), gr.State([])
            system = gr.Textbox(label="System instructions (optional)", max_length=owner.characters, render=False)
            correction = CorrectionForm(app, system)
            message = gr.Textbox(label="Message", max_length=owner.characters)
            with gr.Row():
                send = gr.Button("Send", variant="primary", min_width=120)
                clear = gr.Button("New chat", min_width=120)
            compare = gr.Checkbox(label="Show the base model's reply too")
            system.render()
        with gr.Column() as continuing:
            prompt = gr.Textbox("The", label="Prompt", lines=2, max_length=owner.characters)
            button = gr.Button("Generate", variant="primary")
            output = gr.Textbox(label="Output", lines=8, interactive=False, elem_id="output")
        with gr.Accordion("Options") as options_panel:
            with gr.Row():
                weights = gr.Radio(["Latest", "Best"], value="Latest", label="Checkpoint")
                tokens = gr.Slider(1, owner.tokens, 150, step=1, label="New tokens", min_width=200)
                seed = gr.Number(0, label="Seed", precision=0, minimum=0, maximum=2**31)
            with gr.Row():
                temperature = gr.Slider(0, 2, 0.8, step=0.05, label="Temperature", min_width=200)
                top_k = gr.Slider(0, 500, 50, step=1, label="Top-k (0 is off)", min_width=200)
                top_p = gr.Slider(0.05, 1, 1, step=0.05, label="Top-p", min_width=200)
    _build_switch(app, tab)
    controls = [weights, tokens, temperature, top_k, top_p, seed]

    def served(profile: gr.OAuthProfile | None, wanted: str | None = None) -> tuple[Run, Service]:
        if authorized_user(profile):
            if not app.run.is_on_disk:
                raise UserError(NO_MODEL)
            return app.run, owner
        if (run := app.public_playground.run) is None:
            raise UserError(CLOSED)
        if wanted not in (None, _mode_of(run)):  # continuing raw text brings out an assistant's training data
            raise UserError(f"“{wanted}” is not open to visitors for this model.")
        return run, visitors

    @markup.toasting
    def on_generate(profile: gr.OAuthProfile | None, text: str, which: str, *sampling: Any) -> Iterator[str]:
        run, service = served(profile, CONTINUE)
        text, options = service.checked(prompt, text), service.options(*sampling)
        job = partial(worker.generate, run, text, options, best=which == "Best")
        with service.answering(), closing(service.stream(run, job)) as pieces:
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
        text, options = service.checked(message, text), service.options(*sampling)
        if not text.strip():
            raise UserError("Type a message first.")
        turns[:] = [turn for turn in turns if turn.run == run.name][-service.turns :]
        messages = _messages(service.checked(system, instructions), turns, text)
        job = partial(worker.chat, run, messages, options, best=which == "Best")
        with service.answering():
            turns.append(turn := Turn(run.name, text, ["", ""] if with_base and service is owner else [""]))
            yield _transcript(turns, is_writing=True), ""
            try:
                for index in itertools.takewhile(lambda _: turn in turns, range(len(turn.answers))):
                    with closing(service.stream(run, partial(job, of_base=index > 0))) as pieces:
                        for piece in itertools.takewhile(lambda _: turn in turns, pieces):
                            turn.answers[index] += piece
                            yield _transcript(turns, is_writing=True), gr.skip()
            except UserError:
                if not turn.answers[0]:  # the message goes back into its box
                    del turns[-1:]
                yield _transcript(turns), gr.skip() if turn.answers[0] else text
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
            trained_for, record = _mode_of(run), run.record() if service is owner else None
        except UserError as error:  # it may name a path
            problem = error if authorized_user(profile) else CLOSED
            return {about: markup.note(problem), form: gr.update(visible=False)}
        own_prompt = record and record.settings.system_prompt  # what is sent while the box is empty
        shared = f"Visitors share {REPLIES_A_MINUTE} replies a minute. " * (service is visitors)
        return {
            run_name: run.name,
            mode: gr.update(value=trained_for, visible=service is owner),
            about: markup.note(f"Try the run “{run.name}”. {shared}It runs on the CPU, and spends no quota."),
            form: gr.update(visible=True),
            options_panel: gr.update(open=trained_for != CHAT),
            temperature: gr.update(value=0 if trained_for == CHAT else 0.8),  # an assistant replies as in its report
            compare: gr.update(visible=service is owner),
            tokens: gr.update(maximum=service.tokens),
            **{box: gr.update(max_length=service.characters) for box in (prompt, message)},
            system: gr.update(max_length=service.characters, placeholder=own_prompt or ""),
        }

    def on_transcript(profile: gr.OAuthProfile | None, turns: list[Turn]) -> Any:
        return gr.update(visible=bool(turns and authorized_user(profile) and _mode_of(app.run) == CHAT))

    def on_correct(turns: list[Turn]) -> Changes:
        return correction.opened(*((turns[-1].question, turns[-1].answers[0]) if turns else ("", "")))

    def on_mode(chosen: str) -> tuple[Any, Any]:
        return gr.update(visible=chosen == CHAT), gr.update(visible=chosen == CONTINUE)

    keep_fresh(
        show,
        [about, run_name, form, compare, tokens, prompt, message, system, mode, options_panel, temperature],
        tab=tab,
    )
    run_name.change(on_other_run, [run_name, history], transcript, **DIRECT)
    mode.change(on_mode, mode, [chatting, continuing], **DIRECT)
    button.click(on_generate, [prompt, *controls], output, **CONCURRENT)
    inputs, outputs = [message, history, system, compare, *controls], [transcript, message]
    sent = gr.on([send.click, message.submit], on_send, inputs, outputs, **CONCURRENT)
    for event in (sent, clear.click(on_clear, history, transcript, **DIRECT)):
        event.then(on_transcript, history, correction.button, **DIRECT)
    correction.button.click(on_correct, history, correction.parts, **DIRECT)


def _build_switch(app: AppState, tab: gr.Tab) -> None:
    """The owner's, at the foot of the tab. It opens a run to visitors."""
    public = app.public_playground
    with gr.Column(visible=False, variant="panel") as panel:
        status = gr.HTML(elem_id="visitors")
        with gr.Row():
            opener, closer = gr.Button("Open to visitors", min_width=140), gr.Button("Close to visitors", min_width=140)

    def show(profile: gr.OAuthProfile | None) -> Changes:
        if not (is_space() and authorized_user(profile)):
            return {panel: gr.update(visible=False)}
        offered = public.run
        state = f"Visitors can try “{offered.name}”." if offered else "The playground is closed to visitors."
        notes = markup.note(state)
        if can_open := app.run.is_on_disk and not (offered and offered.name == app.run.name):
            notes += markup.note(
                f"Open it, and anyone can try “{app.run.name}”{' instead' * bool(offered)}: {REPLIES_A_MINUTE} replies "
                f"a minute in all, of up to {VisitorService.tokens} tokens. That spends no quota, and grants nothing "
                "else. A model can repeat the text that it was trained on."
            )
        if public.problem:
            risk = "If it was open before the restart, it opens again once the Hub answers."
            notes += markup.warning(f"{worded(public.problem)} {risk}")
        elif offered and not public.has_repo:
            notes += markup.warning(f"A restart closes it, since no repo of yours holds “{offered.name}”.")
        elif offered:
            notes += markup.note("It stays open across an orderly restart. A crash closes it.")
        shown = {panel: True, opener: can_open, closer: offered is not None}
        return {status: notes} | {part: gr.update(visible=is_shown) for part, is_shown in shown.items()}

    again = keep_fresh(show, [panel, status, opener, closer], tab=tab)
    opener.click(for_owner(lambda _: public.open(app.run)), **CONCURRENT).then(**again)
    closer.click(for_owner(lambda _: public.close()), **CONCURRENT).then(**again)


def _mode_of(run: Run) -> str:
    """What it was trained for."""
    return CHAT if (record := run.record()) and record.task.takes_messages else CONTINUE


def _messages(system: str, turns: Sequence[Turn], question: str) -> list[dict[str, str]]:
    pairs = [("system", system)] if system.strip() else []
    for turn in turns:
        pairs += [("user", turn.question), ("assistant", turn.answers[0])]
    return [{"role": role, "content": content} for role, content in [*pairs, ("user", question)]]


def _transcript(turns: Sequence[Turn], *, is_writing: bool = False) -> str:
    parts = []
    for turn in turns:
        answers = [markup.message("ours", turn.run, turn.answers[0])]
        answers += [markup.message("base", "The base model", answer) for answer in turn.answers[1:]]
        parts += [markup.message("user", "You", turn.question), markup.row("pair", *answers)]
    return f'<div role="log" aria-busy="{str(is_writing).lower()}">{"".join(parts)}</div>'
