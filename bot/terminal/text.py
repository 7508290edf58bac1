"""Cards as terminal text, and a typed choice as a button."""

from collections.abc import Sequence

from bot.cards import Button, Card, aligned, harmless

_COLOURS = {"trouble": "1;31", "good": "1;32", "info": "1"}


def as_text(card: Card, *, colour: bool = False) -> str:
    title = harmless(card.title)
    body = [
        *map(harmless, card.lines),
        *aligned([(f"{name}:", value) for name, value in card.facts]),
        *aligned(card.table),
        *harmless(card.excerpt, lines=True).splitlines(),
    ]
    heading = f"\x1b[{_COLOURS[card.tone]}m{title}\x1b[0m" if colour else title
    return "\n".join([heading, *(f"  {line}" for line in body)])


def as_menu(buttons: Sequence[Button]) -> str:
    return "   ".join(f"[{number}] {each.label}" for number, each in enumerate(buttons, start=1))


def chosen(buttons: Sequence[Button], typed: str) -> Button | None:
    """By its number, its label, or a word that only its label has."""
    wanted = " ".join(typed.lower().strip("[] ").split())
    numbered = {str(number): button for number, button in enumerate(buttons, start=1)}
    labelled = [each for each in buttons if f" {wanted} " in f" {each.label.lower().rstrip('…')} "]
    # "cancel" could mean "never mind", so it must never be taken for "Cancel now".
    return numbered.get(wanted) or (
        labelled[0] if len(labelled) == 1 and wanted != "cancel" else None
    )
