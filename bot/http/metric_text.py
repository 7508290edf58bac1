"""Prometheus's text format, for the gauges that have a series for each node or GPU.

prometheus_client takes over 10 µs to write a series, and a large cluster has 800,000.
"""


def header(name: str, help_text: str) -> bytes:
    """The lines that precede a gauge's series."""
    return f"# HELP {name} {help_text}\n# TYPE {name} gauge\n".encode()


def quoted(value: str) -> str:
    """A label's value, escaped and in quotes."""
    escaped = value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'"{escaped}"'
