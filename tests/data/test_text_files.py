"""Quotes, encodings and long lines; and what reading and writing leave on the disk."""

import csv
import io
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from distill import data
from distill.data import rows
from distill.errors import DataError, InputError
from distill.files import write_whole
from tests.data.test_readers import samples, written
from tests.properties import many_cases

TEXTS = st.lists(st.text('ab"\t\n ', max_size=6).map("<{}>".format), min_size=1, max_size=4)


def texts_in(contents, name="a.tsv", **options):
    with tempfile.TemporaryDirectory() as folder:
        splits = data.table(written(Path(folder), name, contents), None, **options)
    return [sample["input"] for sample in samples(splits.train)]


@many_cases
@given(TEXTS)
def test_a_tsv_file_as_a_spreadsheet_saves_it(texts):
    file = io.StringIO()
    csv.writer(file, "excel-tab").writerows([("text", "label"), *((text, 1) for text in texts)])
    assert texts_in(file.getvalue(), quoted=True) == texts
    try:
        assert texts_in(file.getvalue()) == texts
    except DataError as error:
        assert "quoted=True" in str(error) and any("\t" in x and "\n" in x for x in texts)


@many_cases
@given(st.lists(st.sampled_from(['"a b', 'a b"', 'a "b"', '"a" b', "a"]), min_size=1, max_size=5))
def test_stray_quotes_in_a_plain_tsv_file_never_join_rows(texts):
    contents = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert texts_in(contents, quoted=False) == texts
    try:
        assert texts_in(contents) == texts
    except DataError as error:
        assert "quoted=False" in str(error) and {'"a b', 'a b"'} <= set(texts)


@pytest.mark.parametrize("cell", ['["a"]', '{"a": 1}', "NaN"])
def test_json_that_is_no_text_is_refused(cell):
    with pytest.raises(DataError, match="row 1: 'text' is .* no text"):
        texts_in(f'{{"text": {cell}}}', "a.jsonl")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_given_and_never_guessed(tmp_path, encoding):
    contents = "text\r\nnaïve €\r\n".encode(encoding)
    assert texts_in(contents, encoding=encoding) == ["naïve €"]
    path = written(tmp_path, "a.txt", contents)
    assert samples(data.text_lines(path, None, encoding=encoding).train) == ["text", "naïve €"]
    with pytest.raises(DataError, match="not utf-8 text.*encoding="):
        data.text_lines(path)
    with pytest.raises(InputError, match="encoding is a name"):
        data.text_lines(path, encoding="ansi!")


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
def test_a_line_too_long_for_a_sample_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(rows, "_LONGEST_LINE", 100)
    for read in (data.table, data.text_lines):
        with pytest.raises(DataError, match="line 2 has over 100 characters"):
            read(written(tmp_path, name, "\n" + "word " * 50))


def test_samples_are_in_no_file_with_a_name_and_reach_other_processes(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    lines = data.text_lines(written(tmp_path, "a.txt", "one\ntwo\n"), None).train
    assert not list((tmp_path / "temp").iterdir())
    monkeypatch.undo()
    assert samples(pickle.loads(pickle.dumps(lines))) == ["one", "two"]
    for start in ("fork", "spawn"):
        loader = DataLoader(lines, None, num_workers=1, multiprocessing_context=start)
        assert list(loader) == ["one", "two"]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_written_files_follow_the_umask(tmp_path, umask, mode):
    previous = os.umask(umask)
    try:
        write_whole(tmp_path / "w", lambda file: save_file({"x": torch.ones(1)}, file))
    finally:
        os.umask(previous)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [mode]


@pytest.mark.parametrize("last", ["Total,7", "Grand total:,", "SUM,\n,"])
def test_a_last_row_of_totals_is_refused(last):
    with pytest.raises(DataError, match="line 4 looks like a row of totals"):
        texts_in(f"text,label\none,3\ntwo,4\n{last}\n", "a.csv")


@pytest.mark.parametrize(
    "texts", [["total", "one"], ["total", "total"], ["one", "total rubbish"], ["one", "summer"]]
)
def test_a_sample_may_say_total(texts):
    assert texts_in("text,label\n" + "".join(f"{x},1\n" for x in texts), "a.csv") == texts
