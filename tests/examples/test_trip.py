async def test_the_three_bookings_are_undone_newest_first(example, client, capsys):
    await example("trip").main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[2] for line in lines[:6]] == ["flight", "hotel", "car", "car", "hotel", "flight"]
    assert (lines[6], lines[7], lines[-1][:16]) == (
        "The run ended in: rejected",
        "  book_flight: undone",
        "Bookings left: 0",
    )
