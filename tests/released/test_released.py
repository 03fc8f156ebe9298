"""What commit 6430600 saved and ran. Each run is paused; expected.json has what that release went on to."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import sources
from tests.runs import rows, trained

HERE = Path(__file__).parent


@pytest.fixture
def token_crcs(watch_tokens):
    return watch_tokens(lambda batch: batch.inputs[:, :1])


def released(name, home):
    shutil.copytree(HERE / name, home / "run")
    return json.loads((HERE / name / "expected.json").read_text())


@pytest.mark.parametrize("name", ["many-shards", "converted-csv", "fine-tune"])
def test_a_released_run_goes_on_with_the_same_tokens_rates_and_losses(name, hub, home, token_crcs):
    sources.add_many_shards(hub)
    expected = released(name, home)
    trained(per_request=11)
    assert token_crcs == expected["token_crcs"]
    assert [row["lr"] for row in rows()[7:]] == expected["rates"]
    assert [row["loss"] for row in rows()[7:]] == pytest.approx(expected["losses"], abs=2e-4)


def test_a_released_run_whose_converted_copy_is_lost_reads_its_csv_as_it_did(home, tmp_path, token_crcs):
    expected = released("converted-csv", home)
    (home / "run" / "data" / "train.parquet").unlink()
    (tmp_path / "reviews.csv").write_bytes(sources.reviews_csv())
    trained(data=str(tmp_path / "reviews.csv"))
    assert token_crcs == expected["token_crcs"]


def test_a_released_run_on_the_sample_goes_on(home):
    expected = released("sample", home)
    trained()
    assert [row["loss"] for row in rows()] == pytest.approx(expected, abs=2e-3)
