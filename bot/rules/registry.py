"""The `[rules]` section, which is also the list of rules."""

from bot.rules.clash import Clash
from bot.rules.node_down import NodeDown
from bot.rules.slow import Slow
from bot.rules.stall import Stall
from collectors.settings import Section


class Rules(Section):
    """Rules are judged in this order, so one that inhibits another comes before it."""

    node_down: NodeDown = NodeDown()
    stall: Stall = Stall()
    slow: Slow = Slow()
    clash: Clash = Clash()
