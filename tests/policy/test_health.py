import pytest

from gateway.policy.health import Health, ReplicaHealth


@pytest.mark.parametrize(
    ("history", "healthy", "failures"),
    [
        ("", True, 0),
        ("fail " * 4, True, 4),
        ("fail " * 5, False, 5),
        ("fail " * 5 + "answer", True, 0),
        ("fail " * 5 + "answer " + "fail " * 4, True, 4),
        ("fail " * 5 + "pass", True, 0),
        ("fail " * 5 + "pass fail", False, 1),
        ("miss", False, 1),
        ("answer miss", True, 1),
        ("answer miss miss", False, 2),
        ("answer pass miss", False, 1),
        ("answer fail miss", False, 2),
    ],
)
def test_a_replica_is_down_after_five_failed_calls_or_a_missed_probe_with_no_answer_since(history, healthy, failures):
    replica = ReplicaHealth()
    events = {
        "answer": lambda: replica.answered(0.1),
        "fail": lambda: replica.failed("no"),
        "pass": replica.probe_passed,
        "miss": lambda: replica.probe_failed("no"),
    }
    for name in history.split():
        events[name]()
    assert (replica.healthy, replica.failures, replica.in_flight) == (healthy, failures, 0)


def test_replicas_that_are_gone_are_forgotten():
    health = Health()
    kept, _ = health["kept"], health["gone"]
    health.keep_only({"kept"})
    assert (len(health), health.get("gone"), health.get("kept") is kept) == (1, None, True)
