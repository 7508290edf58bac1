"""How the uses of GPU time, and amounts of it, are written."""

from bot.state.gpu_time import USE_NAMES, Mix
from collectors.common.units import HOUR


def gpu_hours(gpu_s: float) -> str:
    """Format GPU-seconds as hours, as in "0.25", "12.5" or "1,204"."""
    hours = gpu_s / HOUR
    if 0 < hours < 0.005:
        return "<0.01"
    return f"{hours:,.{2 if 0 < hours < 1 else 1 if hours < 1000 else 0}f}"


def money(amount: float, currency: str) -> str:
    """Format an amount, as in "$1,204" or "12.50 CHF"."""
    number = f"{amount:,.{2 if amount < 1000 else 0}f}"
    return f"{number} {currency}" if currency.isalpha() else f"{currency}{number}"


def uses_in_words(gpu_s: Mix) -> str:
    """List the hours of each use that has any, as in "working 7.5, hung 0.50"."""
    return ", ".join(
        f"{name} {gpu_hours(gpu_s[use])}" for use, name in USE_NAMES.items() if gpu_s.get(use)
    )
