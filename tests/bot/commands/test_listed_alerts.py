"""Lists of alerts and of free GPUs, in the cases that need their own wording or buttons."""

from tests.support.people_site import ANA
from tests.support.scripted_site import Site


async def test_a_listed_clash_offers_to_cancel_only_the_newcomer():
    site = Site().trained()
    newcomer = site.start("guest", "bo")
    site.wait(5)
    (item,) = (await site.type("alerts", ANA)).card.items
    assert [each.value for each in item.buttons if "Cancel" in each.label] == [newcomer.id]


async def test_free_says_that_no_gpu_has_been_reported():
    assert "No GPU is known yet" in (await Site().type("free")).card.title
