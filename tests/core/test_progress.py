from answerme_jax.core.progress import log_message, show_progress


def test_log_message_during_delay_draws_no_bar(capsys):
    with show_progress(total=3):
        log_message("first")
        log_message("second")
    assert capsys.readouterr().err.replace("\r", "") == "answerme: first\nanswerme: second\n"


def test_bar_drawn_by_log_message_is_erased_on_close(capsys):
    with show_progress(total=3) as bar:
        bar.start_t = bar.last_print_t = bar.start_t - 60  # The delay has elapsed.
        log_message("first")
    *_, drawn, erased, remainder = capsys.readouterr().err.split("\r")
    assert "0/3" in drawn
    assert (erased.strip(), remainder) == ("", "")
