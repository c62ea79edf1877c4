from types import SimpleNamespace

from endstop.database import gathering


def test_a_writer_is_prompt_until_it_is_kept_busy_and_again_after_a_rest(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(gathering, "time", SimpleNamespace(monotonic=lambda: clock.now))
    writer, waits = gathering.Gathering(promptly=0.25, every=2), []
    for _ in range(20):
        waits.append(writer.seconds())
        clock.now += waits[-1]

    assert waits[:4] == [0.25] * 4
    assert waits[6:] == [2] * 14
    clock.now += 10
    assert [writer.seconds() for _ in range(4)] == [0.25] * 4
