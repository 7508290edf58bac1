"""Renders cards and buttons as terminal text, and matches a typed choice to a button."""

from collections.abc import Iterator, Sequence

from bot.text.cards import Button, Card, align_columns, strip_control_chars

_COLOURS = {"trouble": "1;31", "good": "1;32", "info": "1"}  # ANSI bold red, bold green and bold


def as_text(card: Card, *, colour: bool = False) -> str:
    """Return the card's title with its body indented below. Buttons are left out."""
    title = strip_control_chars(card.title)
    body = [
        *map(strip_control_chars, card.lines),
        *align_columns([(f"{name}:", value) for name, value in card.facts]),
        *align_columns(card.table),
        *(() if card.table or card.excerpt else _item_lines(card)),
        *align_columns(_answers(card)),
        *strip_control_chars(card.excerpt, lines=True).splitlines(),
    ]
    heading = f"\x1b[{_COLOURS[card.tone]}m{title}\x1b[0m" if colour else title
    return "\n".join([heading, *(f"  {line}" for line in body)])


def _item_lines(card: Card) -> Iterator[str]:
    for item in card.items:
        yield strip_control_chars(item.text)
        yield from (f"  {strip_control_chars(line)}" for line in item.all_lines[1:])


def _answers(card: Card) -> list[tuple[str, str]]:
    """The label of each menu that has a current answer, with that answer."""
    return [
        (f"{menu.label}:", label)
        for menu in card.menus
        for label, value in menu.options
        if value == menu.selected
    ]


def choices(card: Card) -> tuple[Button, ...]:
    """Return the card's buttons, followed by a button for each other answer in its menus."""
    answers = (
        Button(f"{menu.label}: {label}", menu.action, value)
        for menu in card.menus
        for label, value in menu.options
        if value != menu.selected
    )
    return (*card.buttons, *answers)


def as_menu(buttons: Sequence[Button]) -> str:
    """Return the buttons as one line of numbered choices."""
    labels = (strip_control_chars(button.label) for button in buttons)
    return "   ".join(f"[{number}] {label}" for number, label in enumerate(labels, start=1))


def match_button(buttons: Sequence[Button], typed: str) -> Button | None:
    """Return the button that `typed` selects: by number, or by words found in only one label."""
    wanted = " ".join(typed.lower().strip("[] ").split())
    numbered = {str(number): button for number, button in enumerate(buttons, start=1)}
    if wanted in numbered:
        return numbered[wanted]
    # "cancel" could mean "never mind", so that word alone must never select "Cancel now".
    if wanted == "cancel":
        return None
    matches = [button for button in buttons if _label_has_words(button, wanted)]
    return matches[0] if len(matches) == 1 else None


def _label_has_words(button: Button, words: str) -> bool:
    label = button.label.lower().rstrip("…")
    return f" {words} " in f" {label} "  # the spaces make only whole words match
