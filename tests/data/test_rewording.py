import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distill.data import Reword, Splits
from distill.errors import InputError

SENTENCES = st.lists(st.sampled_from("a b c d é f".split()), min_size=1, max_size=20).map(" ".join)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(SENTENCES, min_size=1, max_size=6), st.integers(0, 4))
def test_originals_keep_their_labels_and_variants_are_unlabelled_runs_of_their_words(texts, copies):
    data = Splits([(text, index) for index, text in enumerate(texts)], validation=[("held", 0)])
    made, again = (Reword(copies, span=1, drop=0, swap=0)(data) for _ in range(2))
    assert len(made.train) == len(texts) * (copies + 1) and made.validation is data.validation
    for index in range(len(made.train)):
        sample, (source, copy) = made.train[index], divmod(index, copies + 1)
        assert sample == again.train[index] and sample["labels"] == (-100 if copy else source)
        assert sample["input"] and sample["input"] in texts[source]
        assert copy or sample["input"] == texts[source]


def test_words_go_and_are_swapped_at_their_rates_and_pairs_stay_pairs():
    data = Splits([("a " * 400, "c"), ("b " * 400, "d")])
    made = Reword(20, span=0, drop=0.25, swap=0.4)(data).train
    words = " ".join(made[index]["input"][0] for index in range(1, 21)).split()
    assert len(words) == pytest.approx(20 * 300, rel=0.05)
    assert 0.08 < words.count("b") / len(words) < 0.32  # half of the donors are itself
    assert len(made[1]["input"]) == 2 and made[1]["labels"] is None


@pytest.mark.parametrize(
    "data", [Splits([("a", 0.5)]), Splits(torch.rand(2, 3)), Splits(iter("ab"))]
)
def test_other_data_is_refused(data):
    with pytest.raises(InputError, match="Rewording needs"):
        Reword()(data)
