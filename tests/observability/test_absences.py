"""Which workers the page shows as lost, silent or starting."""

from kvrelay.frontend.dispatch.roster import Roster
from kvrelay.frontend.telemetry.absences import NEWS_S, Absences
from kvrelay.protocol.messages import Peer
from tests.core.parts import status


def absences_after(*samples):
    """Each sample names the decode workers that answer. A capital letter is draining."""
    absences = Absences()
    for names in samples:
        roster = Roster("words", 1.5)
        for name in names:
            state = "draining" if name.isupper() else "ready"
            roster.update(status(Peer(name.lower()), state=state), 0.0)
        absences.sample(roster.workers.values(), 0.0)
    return absences


def shown(*samples, desired=None, now_s=0.0):
    view = absences_after(*samples).view({"decode": desired}, now_s)
    return view["lost"], [each["id"] for each in view["silent"]], view["starting"]["decode"]


def test_a_lost_worker_is_silent_until_it_returns_is_replaced_or_is_no_longer_wanted():
    assert shown("ab", "a") == (["b"], ["b"], 0)
    assert shown("ab", "a", now_s=NEWS_S) == ([], ["b"], 0)
    assert shown("ab", "a", "ac") == shown("ab", "a", desired=1) == (["b"], [], 0)
    assert shown("abc", "a", "ac") == (["b", "c"], ["b"], 0)


def test_a_drained_worker_is_not_lost_and_the_rest_of_a_desired_size_is_starting():
    assert shown("ab", "aB", "a") == ([], [], 0)
    assert shown("ab", "aB", desired=2) == ([], [], 1)
    assert shown("ab", "a", desired=4) == (["b"], ["b"], 2)
