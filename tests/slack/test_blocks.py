import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bot.cards import Button, Card
from bot.slack.blocks import render, render_plainly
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


@settings(max_examples=40, deadline=None, database=None)
@given(
    st.builds(
        Card,
        title=texts,
        lines=several(texts),
        facts=several(st.tuples(texts, texts)),
        table=several(st.lists(texts, max_size=3).map(tuple)),
        excerpt=texts,
        buttons=several(st.builds(Button, texts, st.sampled_from("ab"), texts)),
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
    table = tuple((f"gpu{n}", "x" * 30) for n in range(1000))
    text = "\n".join(strings(render(Card("GPUs", table=table))["blocks"]))
    assert len(text) < 10_000
    assert f"… and {1000 - text.count('gpu')} more lines" in text


def test_one_long_cell_hides_no_other_column():
    card = Card("Runs", table=(("x" * 5000, "ana"), ("llama", "bo")))
    rows = list(strings(render(card)["blocks"]))[1].splitlines()[1:-1]
    assert [row.strip() for row in rows[1:]] == ["ana", "llama", "bo"]
