"""The engine says what happened and what to change. Each front end spells that in its own way."""

import pickle

from nanogpt.errors import Problem, Remedy, UserError
from nanogpt.store.live import Activity, SavePoint
from nanogpt.web.wording import SPELLINGS, ending, worded

NO_TOKEN = Problem("It was refused.", Remedy("Check $token."))


def test_a_field_is_called_by_its_label_and_the_users_text_is_left_alone():
    said = worded(UserError("No --data in text_column.", Remedy("Set $sheet to $title.", title="$more")))
    assert said == f"No --data in text_column. Set {SPELLINGS['sheet']} to $more."


def test_a_setting_with_no_field_is_told_where_it_goes():
    said = worded(Problem("That failed.", Remedy("Lower $batch_size.")))
    assert "batch_size" in said and "Other settings" in said


def test_a_remedy_outlasts_the_way_from_a_worker():
    assert SPELLINGS["token"] in worded(pickle.loads(pickle.dumps(NO_TOKEN)))


def test_an_ending_that_was_read_from_the_disk_has_its_save_point_and_each_problem_once():
    saved = SavePoint(step=1200, repo="owner/run", push_problem=NO_TOKEN)
    for message in ("Stopped.", NO_TOKEN):
        stored = Activity(state="paused", message=message, save_point=saved).model_dump_json()
        said = ending(Activity.model_validate_json(stored))
        assert "1,200" in said and said.count(SPELLINGS["token"]) == 1 and "HF_TOKEN" not in said
