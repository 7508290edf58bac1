"""A card's list and menus in the terminal."""

from bot.terminal.text import as_text, choices, match_button
from bot.text.cards import Button, Card, Item, Menu


def test_a_list_is_printed_unless_the_card_has_a_table():
    items = (Item("llama\x1b[2J", "on gpu1", notes=("stalled",)),)
    assert as_text(Card("Runs", items=items)) == "Runs\n  llama\n    on gpu1\n    stalled"
    assert as_text(Card("Runs", table=(("RUN",),), items=items)) == "Runs\n  RUN"


def test_a_menu_shows_its_answer_and_offers_the_others():
    menu = Menu("Where", "where", (("Here", "a"), ("There", "b")), selected="a")
    card = Card("Settings", menus=(menu,))
    assert as_text(card) == "Settings\n  Where:  Here"
    assert match_button(choices(card), "1") == Button("Where: There", "where", "b")
