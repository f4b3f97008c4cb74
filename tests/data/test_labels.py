"""Labels as people write them get the right classes, in tables and in arrays."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill import data
from distill.data.labels import Classes
from distill.data.splits import as_first_released
from distill.errors import DataError
from tests.data.test_classes import labels_in, table_of
from tests.data.test_readers import samples, written
from tests.properties import many_cases


def from_array(labels, **options):
    splits = data.arrays([np.zeros((len(labels), 2)), np.array(labels)], None, **options)
    return [label.item() for _, label in samples(splits.train)]


@pytest.mark.parametrize("mark", ["-100", "-100.0", "-1", "", "NA", "n/a", "NaN", "#N/A", "None"])
def test_a_row_without_a_label_is_ignored_and_counted(tmp_path, mark):
    splits = table_of(tmp_path, [10, mark, 2, 0])
    assert labels_in(splits.train) == [10, -100, 2, 0] and splits.class_count == 11
    assert splits.notes[0].endswith("a.csv: 1 of 4 samples have no label.")


def test_a_name_that_looks_missing_is_a_class_if_classes_has_it(tmp_path):
    assert labels_in(table_of(tmp_path, ["EU", "NA", "AS", -1]).train) == [1, -100, 0, -100]
    assert labels_in(table_of(tmp_path, ["EU", "NA"], classes=["NA", "EU"]).train) == [1, 0]


def test_json_null_is_no_label_and_a_file_of_hidden_labels_has_none(tmp_path):
    rows = [json.dumps({"text": "x", "label": label}) for label in (None, True, 0.0)]
    hidden = written(tmp_path, "b.csv", "text,label\nx,-1\n")
    splits = data.table(written(tmp_path, "a.jsonl", "\n".join(rows)), None, hidden)
    assert labels_in(splits.train) == [-100, 1, 0] and labels_in(splits.test) == [None]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["+1", "-1", "1"], [1, 0, 1]),
        (["+1", "-1", "0"], [2, 0, 1]),
        ([2, "\N{MINUS SIGN}1", -2, 1, 0], [4, 1, 0, 3, 2]),
        (["1.100000000000000000e+01", "2.0", "03"], [11, 2, 3]),
        ([10**6, 900_000], [1, 0]),
    ],
)
def test_numbers_keep_their_order(tmp_path, labels, expected):
    assert labels_in(table_of(tmp_path, labels).train) == expected


@many_cases
@given(st.sets(st.integers(-12, 12), min_size=1), st.sampled_from(["{}", "{:+}", "{:.18e}"]))
def test_numbers_are_never_put_out_of_order(numbers, form):
    classes, labels = Classes(), [form.format(number) for number in sorted(numbers)]
    for label in labels:
        classes.note(label, "here")
    try:
        classes.close()
    except DataError:
        assert min(numbers) < 0
        return
    indices = list(map(classes.index, labels))
    assert indices == sorted(set(indices))
    assert indices[0] == min(numbers) or min(numbers) < 0


@pytest.mark.parametrize(
    ("labels", "as_class", "as_unlabelled"),
    [([1, -1, 0], [2, 0, 1], [1, -100, 0]), (["mild", "None", "severe"], [0, 1, 2], [0, -100, 1])],
)
def test_a_doubtful_label_is_refused_with_both_ways_out(tmp_path, labels, as_class, as_unlabelled):
    with pytest.raises(DataError, match="row 3 has the label") as refusal:
        table_of(tmp_path, labels)
    ways = map(json.loads, re.findall(r"classes=(\[.*?\])", str(refusal.value)))
    for classes, expected in zip(ways, (as_class, as_unlabelled), strict=True):
        assert labels_in(table_of(tmp_path, labels, classes=classes).train) == expected
        assert from_array(labels, classes=classes) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, "#DIV/0!"], "row 3 has the spreadsheet error #DIV/0!"),
        (["a", "#NAME?"], "row 3 has the spreadsheet error"),
        ([0, 1, "?"], r"row 4 has the label '\?' among numbers"),
        ([0, 1, -999], "row 4 has the label -999.*write -100"),
    ],
)
def test_a_label_that_would_renumber_the_others_is_refused(tmp_path, labels, message):
    with pytest.raises(DataError, match=f"a.csv, {message}"):
        table_of(tmp_path, labels)


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ([3, -1, 0, -100], {}, [3, -100, 0, -100]),
        ([1, -1], {}, [1, 0]),
        ([1, -1], {"classes": ["bad", "good"]}, [1, 0]),
        ([2.0, np.nan, 0.0], {"task": "classes"}, [2, -100, 0]),
        (["dog", "NA", "cat"], {}, [1, -100, 0]),
        ([1, -1, 0], {"task": "regression"}, [1, -1, 0]),
        ([1.0, -1.0, 0.0], {}, [1, -1, 0]),
    ],
)
def test_labels_in_arrays(labels, options, expected):
    assert from_array(labels, **options) == expected


def test_tables_and_arrays_hold_out_each_class(tmp_path):
    labels = np.repeat([0, 1, 2], [30, 5, 5])
    path = written(tmp_path, "a.csv", "x,label\n" + "".join(f"1,{label}\n" for label in labels))
    for splits in (data.table(path, 0.2), data.arrays([labels[:, None], labels], 0.2)):
        assert np.bincount(splits.validation.targets).tolist() == [6, 1, 1]


@pytest.mark.parametrize(
    "labels",
    [
        [[1], [-1], [1]],
        [b"pos", b"neg", b"pos"],
        np.array(["pos", "neg", "pos "], object),
        [["pos"], ["neg"], ["pos"]],
    ],
)
def test_an_array_of_labels_may_be_a_column_or_any_kind_of_text(labels):
    assert from_array(labels) == [1, 0, 1]


@pytest.mark.parametrize(
    ("labels", "as_text"),
    [
        (["+1", "-1"], [0, 1]),
        ([1, -100, 0], [2, 0, 1]),
        (["dog", "NA", "ant"], [1, 2, 0]),
        ([-2, -1, 0, 1, 2], [1, 0, 2, 3, 4]),
        ([200000, "1000000.0"], [1, 0]),
    ],
)
def test_a_run_without_a_record_keeps_its_numbering_or_is_refused(tmp_path, labels, as_text):
    with pytest.raises(DataError, match="classes='as_text'"):
        as_first_released(table_of(tmp_path, labels))
    kept = as_first_released(table_of(tmp_path, labels, classes="as_text"))
    assert labels_in(kept.train) == as_text


@pytest.mark.parametrize("labels", [[10, "2.0", 0], ["Dog", "ant", "dog."], [-1, 1]])
def test_labels_that_were_always_numbered_so_are_not_refused(tmp_path, labels):
    as_text = labels_in(table_of(tmp_path, labels, classes="as_text").train)
    assert labels_in(as_first_released(table_of(tmp_path, labels)).train) == as_text
