from nanogpt.api.offers import OFFERS
from tests.runs import ROOT


def test_the_manual_gives_each_base_the_time_and_memory_that_the_page_does():
    manual = (ROOT / "docs" / "base-models.md").read_text(encoding="utf-8")
    for name, offer in OFFERS.items():
        assert f" | {' | '.join(offer.facts('gpu'))} |" in manual, name
