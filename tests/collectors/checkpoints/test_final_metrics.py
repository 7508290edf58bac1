import json

import pytest

from collectors.checkpoints.final_metrics import read_final_metrics


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'{"loss": 0.5, "val": {"f1": 1}, "ok": true, "x": "3"}', {"loss": 0.5, "val.f1": 1}),
        (b'\xef\xbb\xbf{"loss": 0.5}\r\n', {"loss": 0.5}),
        ('{"loss": 0.5}'.encode("utf-16"), {"loss": 0.5}),
        (b'{"a": NaN, "b": Infinity, "c": 2, "d": ' + b"9" * 5000 + b"}", {"c": 2}),
        (json.dumps(dict.fromkeys("abcdefghijklmn", 1)).encode(), dict.fromkeys("abcdefghijkl", 1)),
        (b'{"status": "done"}', {}),
        (b"[1]", {}),
        (b'{"loss": 0.', None),
        (b"[" * 100_000, None),
        (b"{}" + b" " * 9_000_000, None),
    ],
    ids="nested bom utf-16 not-finite many no-numbers list cut deep huge".split(),  # noqa: SIM905
)
def test_content(tree, content, expected):
    tree.write("final_metrics.json", content=content)
    assert read_final_metrics([tree.root], since=0) == expected


def test_the_newest_file_of_this_run_counts(tree):
    assert read_final_metrics([tree.root, tree.root / "absent"], since=0) is None
    tree.write("final_metrics.json", content=b'{"a": 1}')
    tree.write("eval/final_metrics.json", content=b'{"a": 2}')
    assert read_final_metrics([tree.root], since=0) == {"a": 2}
    assert read_final_metrics([tree.root], since=tree.now + 1) is None
