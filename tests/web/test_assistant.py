import openpyxl
import pytest
from playwright.sync_api import expect
from transformers import pipeline

from nanogpt import Run
from nanogpt.api.offers import OFFERS
from nanogpt.web.new_run_form import EXAMPLE, OTHER_MODEL
from tests.data.test_documents import pdf
from tests.hub.test_whole import wipe
from tests.loopback.scheduler import Scheduler
from tests.loopback.space import HOSTED
from tests.models import TEMPLATE, llama, save_model
from tests.runner.test_assistants import ROWS, read, sheet
from tests.runner.test_documents import save_writer
from tests.runs import latest
from tests.web.patience import LIMITS, SECONDS, wait_until
from tests.web.tabs import button, choose, download, expect_state, go_to, open_tab
from tests.web.test_page import OVERLAPS, PHONE

pytestmark = [pytest.mark.slow, pytest.mark.browser]

QUESTION = "Good morning to you"
ANSWER = "<b>Aye</b>"
MARKUP = '<img src=x onerror="window.hacked=1">'


def write_pairs(path):
    book = openpyxl.Workbook()
    for row in [("Frage", "Antwort"), *((f"Is {n} fine?", ANSWER) for n in range(200))]:
        book.active.append(row)
    book.save(path)
    return path


def send(page, text):
    turns = page.locator(".said.user").count()
    page.get_by_role("textbox", name="Message").fill(text)
    button(page, "Send").click()
    expect(page.locator(".said.user")).to_have_count(turns + 1)
    expect(page.get_by_role("log")).to_have_attribute("aria-busy", "false")
    return page.locator(".said.ours p").last.text_content()


def test_from_a_spreadsheet_to_an_assistant_that_answers_and_is_taken_away(browser, launch, hub, token, tmp_path):
    base = save_model(tmp_path / "base", llama(hidden_size=64, initializer_range=0.2), TEMPLATE)
    hub.add(OFFERS["SmolLM2 135M"].repo, {path.name: path.read_bytes() for path in base.iterdir()})
    space = launch(Scheduler(), token_life=SECONDS, constants=LIMITS, **HOSTED)
    page = open_tab(browser, space, "owner", viewport={"width": 375, "height": 800})
    expect(button(page, "Start")).to_be_enabled()
    button(page, "An assistant").click()
    page.get_by_role("radio", name="SmolLM2 135M").check()
    page.get_by_role("textbox", name="Name").fill("mine")
    page.locator("#uploads input[type=file]").set_input_files(write_pairs(tmp_path / "pairs.xlsx"))
    expect(page.locator(".file-preview")).to_be_visible()
    page.get_by_text("Other settings").click()
    page.get_by_label("KEY=VALUE").fill("compile=false\nlr=0.01\nsteps=60\ndtype=fp32")
    expect(page.locator("#first-rows td").nth(1)).to_have_text(ANSWER)
    choose(page, "Column with the question", "Frage")
    choose(page, "Column with the answer", "Antwort")
    expect(page.locator("#learnt mark")).to_have_text(ANSWER)
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
    button(page, "Show the plan").click()
    expect(page.locator("#plan mark")).to_have_text(f"{ANSWER}<|im_end|>")

    button(page, "Create the run").click()
    expect(page.locator("h2.run")).to_contain_text("mine")
    assert not {"budget", "preset"} & latest("mine").record.asked.keys()
    assert not space.scheduler.grants
    button(page, "Start").click()
    expect_state(page, "finished")

    go_to(page, "Playground")
    page.get_by_label("Show the base model's reply too").check()
    page.get_by_text("Options", exact=True).click()
    page.get_by_label("number input for New tokens").fill("20")
    messages = [{"role": "user", "content": "Is 7 fine?"}]
    assert send(page, "Is 7 fine?") == ANSWER
    assert page.locator(".said.base p").text_content() not in ("", ANSWER)
    send(page, MARKUP)
    expect(page.locator(".said.user p").last).to_have_text(MARKUP)
    expect(page.locator("#chat img, #chat b")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
    page.get_by_label("number input for New tokens").fill("500")
    page.get_by_role("textbox", name="Message").fill("Is 8 fine?")
    button(page, "Send").click()
    expect(page.locator(".said.user")).to_have_count(3)
    button(page, "New chat").click()  # as a rule, while the base model still writes
    expect(page.locator(".said")).to_have_count(0)

    go_to(page, "Download")
    download(page, "transformers", "mine.zip").extractall(tmp_path)
    download(page, "GGUF q8_0", "mine-q8_0.zip").extractall(tmp_path)
    expect(page.locator("#downloads")).to_contain_text("cd mine-q8_0\nollama create mine -f Modelfile")
    download(page, "The whole run", "mine-run.zip").extractall(tmp_path / "elsewhere")
    page.get_by_text("Publish it", exact=True).click()
    page.get_by_label("Repo to publish to").fill("owner/helper")
    button(page, "Publish…").click()
    expect(page.locator("#publish-question")).to_contain_text("owner/helper, which anyone can see")
    assert ("model", "owner/helper") not in hub.repos
    button(page, "Yes, publish it").click()
    expect(page.locator("#published")).to_contain_text("ollama run hf.co/owner/helper")
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
    stock = pipeline("text-generation", model=str(tmp_path / "mine"), device="cpu")
    assert stock(messages, do_sample=False)[0]["generated_text"][-1]["content"] == ANSWER
    assert {file.name for file in (tmp_path / "mine-q8_0").iterdir()} == {"mine.gguf", "Modelfile"}
    assert Run("mine", home=tmp_path / "elsewhere").chat(messages, temperature=0) == ANSWER


@pytest.mark.full
def test_an_assistant_on_top_of_another_answers_after_a_restart(browser, launch, hub, token, home, tmp_path):
    save_model(tmp_path / "base", llama(hidden_size=64, initializer_range=0.2), TEMPLATE, hub)
    space = launch(Scheduler(), token_life=SECONDS, constants=LIMITS, **HOSTED)

    for name, base, answer in (("first", "owner/base", "Aye"), ("second", "first", "Nay")):
        (tmp_path / "pairs.csv").write_text(
            "question,answer\n" + "".join(f"Is {n} fine?,{answer}\n" for n in range(99))
        )
        page = open_tab(browser, space, "owner")
        go_to(page, "New run")
        page.get_by_role("radio", name="An assistant").check()
        page.get_by_role("radio", name=OTHER_MODEL).check()
        page.get_by_label("Its Hub repo or run").fill(base)
        page.get_by_role("textbox", name="Name").fill(name)
        page.locator("#uploads input[type=file]").set_input_files(tmp_path / "pairs.csv")
        expect(page.locator(".file-preview")).to_be_visible()
        page.get_by_text("Other settings").click()
        page.get_by_label("KEY=VALUE").fill("compile=false\nlr=0.01\nsteps=60")
        button(page, "Create the run").click()
        expect(page.locator("h2.run")).to_contain_text(name)
        button(page, "Start").click()
        expect(page.locator("#state")).to_contain_text(f"Step 60 is saved to owner/nanogpt-{name}")
        page.context.close()

    space.kill()
    Run("first").deletion(with_hub=True).carry_out()
    wipe(home)
    space.launch()
    page = open_tab(browser, space, "owner")
    expect(page.locator("h2.run")).to_contain_text("second")
    go_to(page, "Playground")
    page.get_by_label("Show the base model's reply too").check()
    page.get_by_text("Options", exact=True).click()
    page.get_by_label("number input for New tokens").fill("20")
    assert send(page, "Is 7 fine?") == "Nay"
    assert page.locator(".said.base p").text_content() == "Aye"


def test_from_a_pdf_to_its_report_its_questions_and_an_answer(browser, launch, hub, token, tmp_path):
    save_writer(tmp_path / "base", hub)
    (tmp_path / "guide.pdf").write_bytes(
        pdf(["Dogs must be kept on a short", "lead."], ["Cups of tea cost <b>one</b> pound."])
    )
    space = launch(Scheduler(), token_life=SECONDS, constants=LIMITS, **HOSTED)
    page = open_tab(browser, space, "owner", **PHONE)
    button(page, "An assistant").click()
    page.get_by_role("radio", name=OTHER_MODEL).check()
    page.get_by_label("Its Hub repo or run").fill("owner/base")
    page.get_by_role("textbox", name="Name").fill("guide")
    page.locator("#uploads input[type=file]").set_input_files(tmp_path / "guide.pdf")
    expect(page.locator("#learnt")).to_contain_text("It will write questions")
    page.get_by_text("Other settings").click()
    page.get_by_label("KEY=VALUE").fill("compile=false\nlr=0.01\nsteps=100\nbatch_size=2\nreplay=0\ndtype=fp32")
    button(page, "Show the plan").click()
    expect(page.locator("#plan mark")).to_have_text("Dogs must be kept on a short lead.")
    button(page, "Create the run").click()
    expect(page.locator("h2.run")).to_contain_text("guide")
    assert not space.scheduler.grants
    button(page, "Start").click()
    expect(page.locator("#result")).to_contain_text("A model wrote them")
    expect(page.locator("#result")).to_contain_text("the untrained model answers 1")

    go_to(page, "Improve")
    page.get_by_text("Its questions about your documents").click()
    expect(page.locator("#questions tr", has_text="Cups?")).to_contain_text("<b>one</b> pound.guide.pdf, paragraph 2")
    answer = page.locator("#questions td", has_text="Cups of tea cost").last.bounding_box()
    assert answer["x"] + answer["width"] <= PHONE["viewport"]["width"]
    with page.expect_download() as saved:
        button(page, "Download the table").click()
    assert "Cups?" in saved.value.path().read_text(encoding="utf-8")
    go_to(page, "Playground")
    assert send(page, "Cups?") == "Cups of tea cost <b>one</b> pound."


def test_two_days_from_a_sheet_to_its_report_a_correction_and_the_corrected_reply(
    browser, launch, hub, token, home, tmp_path
):
    save_model(tmp_path / "base", llama(hidden_size=64, initializer_range=0.2), TEMPLATE, hub)
    space = launch(Scheduler(), token_life=SECONDS, constants=LIMITS, **HOSTED)
    page = open_tab(browser, space, "owner", **PHONE)
    button(page, "An assistant").click()
    page.get_by_role("radio", name=OTHER_MODEL).check()
    page.get_by_label("Its Hub repo or run").fill("owner/base")
    page.get_by_role("textbox", name="Name").fill("router")
    page.get_by_role("radio", name=EXAMPLE).check()
    expect(page.locator("#first-rows")).to_contain_text("puncture")
    page.get_by_role("radio", name="Your files").last.check()
    page.locator("#uploads input[type=file]").set_input_files(sheet(tmp_path / "rows.csv", ROWS))
    expect(page.locator("#learnt mark")).to_have_text("pay")
    page.get_by_text("Other settings").click()
    page.get_by_label("KEY=VALUE").fill(
        "compile=false\nlr=0.004\nsteps=120\ncontext=128\nbatch_size=2\nreplay=0\ndtype=fp32"
    )
    button(page, "Create the run").click()
    expect(page.locator("h2.run")).to_contain_text("router")
    button(page, "Start").click()
    expect(page.locator("#result")).to_contain_text("the right label for 24 of 24")
    expect(page.locator("#chart")).to_be_hidden()
    assert len(space.scheduler.grants) == 1
    assert page.evaluate(OVERLAPS) == []

    button(page, "Read its replies").click()
    expect(page.locator("#report-tables")).to_contain_text(ROWS[0][0])
    page.locator("#test-file input[type=file]").set_input_files(sheet(tmp_path / "test.csv", [(MARKUP, "pay")]))
    expect(page.locator("#test-file .file-preview")).to_be_visible()
    button(page, "Test it").click()
    expect(page.locator("#report-tables")).to_contain_text(MARKUP)
    visitor = open_tab(browser, space, "stranger")
    go_to(visitor, "Score")
    expect(visitor.locator("#result-in-full")).to_contain_text("of 1 question")
    assert "onerror" not in visitor.content()
    visitor.context.close()

    go_to(page, "Predict")
    page.locator("#table input[type=file]").set_input_files(tmp_path / "rows.csv")
    expect(page.locator("#table .file-preview")).to_be_visible()
    button(page, "Get the replies").click()
    with page.expect_download() as started:
        button(page, "Download rows-replies.csv").click()
    assert [(row["question"], row["reply"]) for row in read(started.value.path())] == ROWS

    go_to(page, "Playground")
    assert send(page, QUESTION) != "pay"
    button(page, "Correct this reply").click()
    expect(page.get_by_label("When it is asked")).to_have_value(QUESTION)
    page.get_by_label("It should reply").fill("pay")
    button(page, "Save the correction").click()
    expect(page.locator("#corrected")).to_contain_text("Saved")
    wait_until(lambda: "corrections.json" in hub.private("owner/nanogpt-router").files)
    page.context.close()

    space.kill()
    wipe(home)
    space.launch()
    page = open_tab(browser, space, "owner", **PHONE)
    expect(page.locator("#result")).to_contain_text("of 1 question")
    go_to(page, "Improve")
    expect(page.locator("#corrections")).to_contain_text("At the next Start")
    with page.expect_download() as started:
        button(page, "Download them").click()
    assert started.value.path().read_text("utf-8-sig").split("\n")[1] == f"{QUESTION},pay"
    page.locator("#more-examples input[type=file]").set_input_files(
        sheet(tmp_path / "more.csv", [("More $$$$$", "pay")])
    )
    expect(page.locator("#more-examples .file-preview")).to_be_visible()
    button(page, "Add them and train").click()
    expect(page.locator("#result")).to_contain_text("of 26 questions. Before its last lesson")
    go_to(page, "Playground")
    assert send(page, QUESTION) == "pay"
    go_to(page, "Improve")
    choose(page, "Correction to remove", QUESTION)
    button(page, "Remove").click()
    expect(page.locator("#corrections")).not_to_contain_text(QUESTION)
    assert page.evaluate("window.hacked") is None
