from keepbest.system import logs


def test_a_warning_is_given_once_and_reaches_the_notes_of_check():
    warnings = logs.Warnings()
    with logs.collected_warnings() as collected:
        for message in ("first", "second"):
            warnings.once(message, "one subject")
        logs.Warnings(speaks=False).once("another rank's")
    assert collected == ["first"]
