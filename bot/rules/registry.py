"""The `[rules]` section, which is also the list of rules."""

from bot.rules.clash import Clash
from bot.rules.disk_low import DiskLow
from bot.rules.failed import Failed
from bot.rules.gpu_fault import GpuFault
from bot.rules.idle import Idle
from bot.rules.nan_loss import NanLoss
from bot.rules.node_down import NodeDown
from bot.rules.overuse import Overuse
from bot.rules.slow import Slow
from bot.rules.speed_gate import SpeedGate
from bot.rules.stall import Stall
from bot.rules.time_limit import TimeLimit
from collectors.settings import Section


class Rules(Section):
    """Rules are judged in this order, so one that inhibits another comes before it."""

    node_down: NodeDown = NodeDown()
    gpu_fault: GpuFault = GpuFault()
    failed: Failed = Failed()
    stall: Stall = Stall()
    slow: Slow = Slow()
    idle: Idle = Idle()
    nan_loss: NanLoss = NanLoss()
    speed_gate: SpeedGate = SpeedGate()
    clash: Clash = Clash()
    disk_low: DiskLow = DiskLow()
    time_limit: TimeLimit = TimeLimit()
    overuse: Overuse = Overuse()
