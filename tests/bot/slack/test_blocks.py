import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bot.slack.blocks import render, render_plainly
from bot.slack.controls import pressed
from bot.text.cards import Button, Card, Item, Menu
from tests.standins.slack.block_rules import strings
from tests.standins.slack.workspace import Workspace

PIECES = [
    *("<!channel>", " @here ", "<@U2>", "<!subteam^S1>", "&lt;!here&gt;", "<http://a.b|c>"),
    *("```", "`", "*", "\x1b[2J", "\x1b]0;title\x07", "\r", "\n", "\u202e", "\udcff", " ", "é🙂"),
]
HOSTILE = "".join(PIECES)


def filled(text, rows):
    return {
        "lines": (text,) * rows,
        "facts": ((text, text),) * rows,
        "table": ((text,) * 5,) * rows,
        "excerpt": f"{text}\n" * rows,
        "buttons": (Button(text, "press", text),) * rows,
    }


@pytest.mark.parametrize(
    ("text", "rows"),
    [(HOSTILE, 1), (HOSTILE * 40, 60), ("&" * 5000, 9)],
    ids=["short", "huge", "entities"],
)
async def test_hostile_text_is_posted_and_edited_within_limits(start, slack, answers, text, rows):
    async with start() as bot:
        bot.say("a", text, mention=("ana",), **filled(text, rows))
        message = await slack.wait_for("")
        bot.say("a", f"edited {text}", mention=("ana",), **filled(text, rows))
        await slack.wait_for("edited")
    assert answers("chat.postMessage") + answers("chat.update") == ["ok", "ok"]
    assert message.mentions == message.pings == {"U1"}
    assert not set(message.text) & set("\x1b\r\u202e")


texts = st.builds(
    lambda pieces, times: "".join(pieces) * times,
    st.lists(st.sampled_from(PIECES), max_size=4),
    st.sampled_from([1, 30, 600]),
)


def several(items):
    return st.builds(
        lambda some, times: tuple(some) * times,
        st.lists(items, max_size=3),
        st.sampled_from([1, 12]),
    )


buttons = several(st.builds(Button, texts, st.sampled_from("ab"), texts))


@settings(max_examples=40, deadline=None, database=None)
@given(
    st.builds(
        Card,
        title=texts,
        lines=several(texts),
        facts=several(st.tuples(texts, texts)),
        table=several(st.lists(texts, max_size=3).map(tuple)),
        excerpt=texts,
        buttons=buttons,
        items=several(st.builds(Item, texts, texts, buttons, several(texts))),
        menus=st.lists(
            st.builds(Menu, texts, st.just("m"), several(st.tuples(texts, texts))), max_size=1
        ).map(tuple),
        summary=texts,
    )
)
def test_any_card_is_accepted_and_mentions_only_its_owner(card):
    workspace = Workspace()
    for content in (render(card, ["U1"]), render_plainly(card, ["U1"])):
        assert workspace._revision(content).mentions == {"U1"}
    assert workspace.violations == []
    for text in strings([b for b in render(card)["blocks"] if "verbatim" in b.get("text", {})]):
        assert not text.startswith("```") or text.count("`") == 6


def test_a_table_too_long_says_how_much_is_missing():
    table = (("NODE", "NOTE"), *((f"gpu{n}", "x" * 30) for n in range(1000)))
    text = "\n".join(strings(render(Card("GPUs", table=table))["blocks"]))
    assert len(text) < 10_000
    assert f"… and {1000 - text.count('gpu')} more" in text


def test_one_long_cell_hides_no_other_column():
    card = Card("Runs", table=(("RUN", "WHERE", "USER"), ("llama", "x" * 5000, "ana")))
    assert list(strings(render(card)["blocks"]))[1].endswith("x… · user ana")


def test_only_a_table_that_fits_a_phone_stays_a_code_block():
    def shown(name):
        table = (("USER", "GPUS", "IDLE", ""), (name, "8", "-", "stall"))
        return list(strings(render(Card("Users", table=table))["blocks"]))[1]

    assert shown("ana") == "```\nUSER  GPUS  IDLE\nana   8     -     stall\n```"
    assert shown("a" * 20) == f"{'a' * 20}\ngpus 8 · stall"


def test_a_long_list_says_how_many_items_are_missing():
    buttons = (Button("Log", "log", "a"), Button("Chart", "chart", "a"))
    items = tuple(Item(f"run{n}", "on gpu1", buttons) for n in range(300))
    card = Card("Runs", table=(("RUN",),), items=items, buttons=buttons)
    shown = Workspace()._revision(render(card))
    assert len(shown.content["blocks"]) == 50
    assert f"… and {300 - shown.text.count('on gpu1')} more" in shown.text
    assert "RUN" not in shown.text


@pytest.mark.parametrize(
    ("count", "value", "in_menu"),
    [(1, "a b", False), (5, "a b", True), (6, "a b", False), (2, "x" * 150, False)],
)
def test_an_items_buttons_keep_their_actions_and_values(count, value, in_menu):
    buttons = tuple(Button(f"Do {n}", f"do{n}", value) for n in range(count))
    shown = Workspace()._revision(render(Card("Runs", items=(Item("llama", buttons=buttons),))))
    clicks = [{"action_id": b.action_id, "value": b.value} for b in shown.buttons]
    clicks += [
        {"action_id": o.action_id, "selected_option": {"value": o.value}} for o in shown.options
    ]
    assert list(map(pressed, clicks)) == [(button.action, value) for button in buttons]
    assert bool(shown.options) == in_menu


def test_a_menu_shows_its_current_answer():
    menu = Menu("Where", "where", (("Here", "here"), ("There", "there")), selected="there")
    options = Workspace()._revision(render(Card("Settings", menus=(menu,)))).options
    assert [(o.text, o.selected) for o in options] == [("Here", False), ("There", True)]


def test_a_push_notification_has_the_summary_as_text():
    message = render(Card("llama has stalled", summary="Suspect: <!here>"), ["U1"])
    assert message["text"] == "llama has stalled <@U1>\nSuspect: &lt;!here&gt;"


def test_a_list_takes_the_place_of_an_excerpt_and_leaves_the_table():
    table = (("", "GPU-H", "%"), ("x" * 40, "12.5", "80"))
    card = Card("Report", table=table, excerpt="wrapped", items=(Item("BY USER"),))
    assert list(strings(render(card)["blocks"]))[1:] == [f"{'x' * 40}\ngpu-h 12.5 · 80%\n\nBY USER"]
