import csv
import io

import pandas as pd

from _modelkit.results.summary import Report, section

NAMES = ["<script>", "a_b%$&", "=1+1", "long " * 40]


def report():
    table = pd.DataFrame({"coef": [-1.5, 2e-7, 3e9, 0.0], "P>|z|": 1e-9}, index=NAMES)
    return Report("Title", "y ~ <b>", {"Rows": 3}, [section("Effects", table)], ["a <note> " * 40])


def test_text_fits_in_100_columns_and_loses_nothing():
    text = report().as_text()
    assert max(map(len, text.splitlines())) <= 100
    assert text.count("long") == 40
    assert "2.000e-07" in text


def test_names_stay_text_in_html():
    page = report().as_html()
    assert "&lt;script&gt;" in page
    assert not any(tag in page for tag in ("<script>", "<b>", "<note>"))


def test_names_stay_text_in_latex():
    assert r"a\_b\%\$\&" in report().as_latex()


def test_names_stay_text_in_csv_and_numbers_stay_numbers():
    cells = [cell for row in csv.reader(io.StringIO(report().as_csv())) for cell in row]
    assert "'=1+1" in cells
    assert "-1.5000" in cells
