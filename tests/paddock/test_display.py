import pytest

from paddock.cli import display
from paddock.cli.arena import HEADERS

ID = "huggingfacetb-smollm2-1_47351_v1"
ROW = [1, ID, "temperature 0.8", "1023", "967 to 1072", "1004", 1200, "49%", "deployed", "x " * 30]


@pytest.mark.parametrize("width", [40, 80, 115, 120, 160])
def test_a_table_fits_the_terminal_and_splits_no_id_or_number(capsys, monkeypatch, width):
    monkeypatch.setattr(display.out, "_width", width)
    display.print_table(HEADERS, [ROW])
    shown = capsys.readouterr().out
    assert max(map(len, shown.splitlines())) <= width
    assert set(" ".join(map(str, ROW)).split()) <= set(shown.split())
    assert shown.split().count("x") == 30
