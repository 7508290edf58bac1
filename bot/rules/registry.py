"""The list of rules, which is also the `[rules]` section of the configuration."""

from bot.rules.base import Rule, RunRule
from bot.rules.clash import Clash
from bot.rules.disk_low import DiskLow
from bot.rules.failed import Failed
from bot.rules.gpu_fault import GpuFault
from bot.rules.idle import Idle
from bot.rules.nan_loss import NanLoss
from bot.rules.needs_input import NeedsInput
from bot.rules.node_down import NodeDown
from bot.rules.overuse import Overuse
from bot.rules.slow import Slow
from bot.rules.speed_gate import SpeedGate
from bot.rules.stall import Stall
from bot.rules.time_limit import TimeLimit
from collectors.common.settings import Section


class Rules(Section):
    """Every rule, by name, with its settings. A new rule is registered by adding a field.

    Rules are evaluated in this order, so a rule comes before the rules that it inhibits.
    """

    node_down: NodeDown = NodeDown()
    gpu_fault: GpuFault = GpuFault()
    failed: Failed = Failed()
    stall: Stall = Stall()
    slow: Slow = Slow()
    needs_input: NeedsInput = NeedsInput()
    idle: Idle = Idle()
    nan_loss: NanLoss = NanLoss()
    speed_gate: SpeedGate = SpeedGate()
    clash: Clash = Clash()
    disk_low: DiskLow = DiskLow()
    time_limit: TimeLimit = TimeLimit()
    overuse: Overuse = Overuse()


RULES: dict[str, type[Rule]] = {name: type(rule) for name, rule in Rules()}

_RUN_RULES = {name: rule for name, rule in RULES.items() if issubclass(rule, RunRule)}
# The rules that `cancel.auto` and GPUWARD_AUTO_CANCEL may name. Messages list them in this order,
# with the rules about ended runs last.
POLICY_RULES = tuple(
    name
    for name, rule in sorted(_RUN_RULES.items(), key=lambda item: item[1].judges_endings)
    if rule.about_training
)
# The rules that `cancel.auto_restart` and GPUWARD_AUTO_RESTART may name.
RESTART_RULES = tuple(name for name in POLICY_RULES if RULES[name].offers_restart)
RULES_WITH_NORMAL_BUTTON = tuple(
    name for name, rule in _RUN_RULES.items() if rule.accept_as_normal != RunRule.accept_as_normal
)

# These rules are part of another feature, whose code names them.
NODE_DOWN = "node_down"  # the engine skips the runs on a node that is down
GPU_FAULT = "gpu_fault"  # `/gpus retire` and `/gpus repaired`
FAILED = "failed"  # a policy restarts a run that has ended
CLASH = "clash"  # `/gpus clashes`
# `/gpus settings` offers these as one choice. Each means that a run is making no useful progress.
RULES_OF_LOST_WORK = (NODE_DOWN, GPU_FAULT, FAILED, "stall", "nan_loss")
SPEED_GATE = "speed_gate"  # `gpuward watch --keep-under`


def rule_class(name: str) -> type[Rule]:
    """The class that holds a rule's traits. A stored alert of an unknown rule gets the defaults."""
    return RULES.get(name, Rule)
