"""The `[runs]` settings, which choose the runs that get alerts."""

from tests.support.timeline import Timeline


def test_a_sites_own_users_get_alerts_and_others_only_when_they_clash_with_one():
    line = Timeline({"runs": {"only_users": ["ana"]}})
    runs = [
        line.start(user, user, [gpu]) for user, gpu in [("ana", 0), ("bo", 0), ("cy", 1), ("di", 1)]
    ]
    line.play(20)
    runs[2].hang()
    runs[3].hang()
    line.play(90)
    assert [message.card.mention for message in line.messages] == [("ana", "bo")]
