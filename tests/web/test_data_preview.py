import html
import inspect
import json
import re
import zipfile

import openpyxl
import pytest

from nanogpt.data import first_rows
from nanogpt.web import new_run_form as f
from nanogpt.web import new_run_tab
from nanogpt.web.new_run_tab import PROMPT, RESPONSE, SHEET, TEXT
from nanogpt.web.wording import LABELS
from nanogpt.web.worker import KeptWorker
from tests.runs import latest, trained
from tests.web.handlers import OWNER, VISITOR, Page
from tests.web.test_new_run_form import assistant

REAL_STREAM = KeptWorker.stream
PAIRS = "Question,Answer,Notes\nWhen?,At nine.,checked\nWhere?,<b>Here</b>,new\n"
CARDS = "Frage,Antwort\nWann?,Um neun.\n"
MICRO = "compile=false\ntokenizer=bytes\ncontext=16\nbatch_size=1"


@pytest.fixture
def page(monkeypatch):
    def stream(self, job, seconds):  # in this process; the browser tests use the real worker
        replies = []
        job(replies.append)
        return replies

    monkeypatch.setenv("SPACE_ID", "owner/space")
    monkeypatch.setattr(KeptWorker, "stream", stream)
    return Page()


@pytest.fixture
def upload(tmp_path):
    def write(name, content):
        if isinstance(content, dict):
            book = openpyxl.Workbook()
            for title, text in content.items():
                sheet = book.create_sheet(title)
                for line in text.splitlines():
                    sheet.append(line.split(","))
            book.save(tmp_path / name)
        else:
            (tmp_path / name).write_text(content)
        return str(tmp_path / name)

    return write


class Seen:
    """What a user sees of a form, and what its run would be told."""

    def __init__(self, page, form, picked=None, user=OWNER):
        self.form = form._replace(picked=json.dumps(picked or {}))
        parts = page.shown("new_run_tab", user, *self.form)
        self.table, self.learnt = parts["first-rows"], parts["learnt"]
        menus = {key: parts.get(label) or parts[f"{label} (optional)"] for key, label in LABELS.items()}
        self.chosen = {key: menu["value"] for key, menu in menus.items() if menu["visible"] and menu["value"] != ""}
        self.marked = [html.unescape(text) for text in re.findall("<mark>(.*?)</mark>", self.learnt)]
        self._preview = inspect.getclosurevars(page.handler("new_run_tab", "show")).nonlocals["self"]

    @property
    def settings(self):
        return self._preview.settings(self.form)


def from_scratch(**fields):
    return assistant(goal=f.SCRATCH, source=f.UPLOAD, name="mine", preset="tiny", origin="", more=MICRO)._replace(
        **fields
    )


def test_usual_names_are_preselected_and_a_choice_changes_what_is_learnt(page, upload):
    form = assistant(files=[upload("faq.csv", PAIRS)])
    seen = Seen(page, form)
    assert (seen.chosen, seen.marked, seen.settings) == ({PROMPT: "Question", RESPONSE: "Answer"}, ["At nine."], {})
    assert "&lt;b&gt;Here" in seen.table and "<b>" not in seen.table
    assert "2 conversations" in seen.learnt
    seen = Seen(page, form, {RESPONSE: "Notes", PROMPT: "of an earlier file"})
    assert (seen.marked, seen.settings) == (["checked"], {RESPONSE: "Notes"})
    assert not Seen(page, form, {PROMPT: "Notes", RESPONSE: "Notes"}).marked
    assert not Seen(page, form, user=VISITOR).table


@pytest.mark.parametrize(("header", "question"), [("text,category", None), ("question,category", "question")])
def test_unknown_names_are_asked_for_by_their_drop_downs(page, upload, header, question):
    form = assistant(name="mine", files=[upload("labels.csv", f"{header}\nIt is late.,delivery\n")])
    seen = Seen(page, form)
    assert seen.chosen == {PROMPT: question, RESPONSE: None}
    for said in (seen.learnt, page.handler("new_run_tab", "on_create")(OWNER, *form)[0]):
        assert LABELS[RESPONSE] in said and "_column" not in said
    assert Seen(page, form, {PROMPT: header.partition(",")[0], RESPONSE: "category"}).marked == ["delivery"]


def test_a_sheet_is_preselected_by_its_names_or_else_asked_for(page, upload):
    form = assistant(files=[upload("one.xlsx", {"Cards": CARDS, "FAQ": PAIRS})])
    assert Seen(page, form).chosen[SHEET] == "FAQ"
    form = assistant(files=[upload("two.xlsx", {"Old": PAIRS, "New": PAIRS.replace("nine", "ten")})])
    seen = Seen(page, form)
    assert seen.chosen == {SHEET: None} and seen.table and not seen.marked
    seen = Seen(page, form, {SHEET: "New"})
    assert (seen.marked, seen.settings) == (["At ten."], {SHEET: "New"})


def test_a_default_of_one_file_is_not_forced_on_another(page, upload):
    files = [upload("a.csv", PAIRS), upload("b.csv", "prompt,response\nWho?,Ann.\n")]
    seen = Seen(page, assistant(files=files), {PROMPT: "Question"})  # as after a click into its drop-down
    assert seen.settings == {} and "3 conversations" in seen.learnt
    assert "c.csv" in Seen(page, assistant(files=[*files, upload("c.csv", CARDS)])).table


def test_an_assistant_is_told_its_columns_where_a_base_model_would_read_the_text(page, upload):
    form = assistant(files=[upload("a.csv", "prompt,output,text\nWho?,Ann.,Who? Ann.\n")])
    assert Seen(page, form).settings == {PROMPT: "prompt", RESPONSE: "output"}


def test_a_table_in_a_zip_file_is_shown(page, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("cards.csv", CARDS)
    seen = Seen(page, assistant(files=[str(tmp_path / "all.zip")]), {PROMPT: "Frage", RESPONSE: "Antwort"})
    assert "Wann?" in seen.table and seen.marked == ["Um neun."]


def test_lists_of_messages_need_no_drop_down(page, upload):
    messages = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At nine."}]
    files = [upload("chats.jsonl", json.dumps({"messages": messages, "source": "mine"}))]
    for form in (assistant(files=files), from_scratch(files=files)):
        seen = Seen(page, form)
        assert (seen.chosen, seen.marked) == ({}, ["At nine."])


def test_the_columns_of_the_run_to_start_from_are_preselected_if_the_file_has_them(page, upload):
    data = upload("old.csv", "Question,Answer,Notes\n" + "".join(f"{n}?,No,Yes\n" for n in range(40)))
    trained("parent", steps=1, context=64, data=data, response_column="Notes")
    form = assistant(model=f.OTHER_MODEL, other_model="parent", files=[upload("new.csv", PAIRS)])
    assert Seen(page, form).marked == ["checked"]
    assert Seen(page, form, {RESPONSE: "Answer"}).settings == {RESPONSE: "Answer"}
    assert Seen(page, form._replace(files=[upload("other.csv", "prompt,response\nWho?,Ann.\n")])).marked == ["Ann."]


def test_a_dataset_on_the_hub_gets_its_drop_down_from_the_refusal(page, hub):
    rows = "".join(f"Why {n}?,Because of reason number {n}.\n" for n in range(200))
    hub.add("owner/cards", {"train.csv": f"front,back\n{rows}".encode()}, "dataset")
    form, on_create = from_scratch(source=f.DATASET, dataset="owner/cards"), page.handler("new_run_tab", "on_create")
    form = form._replace(offered=on_create(OWNER, *form)[1])
    assert Seen(page, form).chosen == {TEXT: None}
    assert on_create(OWNER, *Seen(page, form, {TEXT: "back"}).form)[0] == ""
    assert latest("mine").record.settings.text_column == "back"


@pytest.mark.parametrize(("name", "content"), [("bad.xlsx", "no workbook"), ("bad.jsonl", "{]")])
def test_a_file_that_gives_no_conversations_is_refused_at_once(page, upload, name, content):
    assert "note error" in Seen(page, assistant(files=[upload(name, content)])).learnt


def test_plain_text_for_an_assistant_is_shown_as_a_document_to_ask_about(page, upload):
    learnt = Seen(page, assistant(files=[upload("a.txt", "Words.")])).learnt
    assert "It will write questions" in learnt and "<pre>Words.<" in learnt


def test_a_table_of_conversations_beside_plain_text_is_refused(page, upload):
    assert "note error" in Seen(page, assistant(files=[upload("a.csv", PAIRS), upload("b.txt", "Words.")])).learnt


def test_a_long_file_is_not_read_to_its_end(page, upload, monkeypatch):
    monkeypatch.setattr(first_rows, "COUNTED_DOCUMENTS", 50)
    form = assistant(files=[upload("long.csv", PAIRS + "a,b,c\n" * 5000 + '"never closed')])
    assert "At least 50 " in Seen(page, form).learnt


def test_files_that_take_too_long_are_left_to_the_plan(page, upload, monkeypatch):
    monkeypatch.setattr(KeptWorker, "stream", REAL_STREAM)
    monkeypatch.setattr(new_run_tab, "PREVIEW_SECONDS", 0)
    seen = Seen(page, assistant(files=[upload("faq.csv", PAIRS)]))
    assert seen.learnt and "error" not in seen.learnt
    assert (seen.table, seen.settings) == ("", {})
