from bench.figures import panels, save_figure


def test_dollar_signs_start_no_formula_but_a_log_axis_keeps_its_powers(tmp_path):
    figure, ((panel,),) = panels(1, 1, 2, 2)
    text = r"$5 or \nonsense $6"  # As a formula, this would raise an error.
    panel.semilogy([1, 1000], label=text)
    panel.set(title=text, xlabel=text, ylabel=text)
    panel.legend()
    save_figure(tmp_path / "plot.png", figure, text, pdf=False)
    assert panel.title.get_text() == text
    assert all(label.get_parse_math() for label in panel.get_yticklabels())
