"""Patterns of names, against their definition."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distill import patterns
from distill.errors import ConfigError


def by_definition(pattern, name, barred=""):
    """A star takes no character, or one that is not barred and then tries again."""
    if not pattern:
        return not name
    if pattern[0] != "*":
        return name[:1] == pattern[0] and by_definition(pattern[1:], name[1:], barred)
    takes_one = bool(name) and name[0] not in barred and by_definition(pattern, name[1:], barred)
    return takes_one or by_definition(pattern[1:], name, barred)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("a0./:@[]?!-", max_size=8), st.data())
def test_only_a_star_is_special(name, data):
    pattern = "".join(data.draw(st.sampled_from([x, x, x, "*", "*", "", "?"])) for x in name)
    assert patterns.matches(pattern, name) == by_definition(pattern, name)
    assert patterns.matches_by_part(pattern, name) == by_definition(pattern, name, "./:@[]")


def test_many_stars_are_quick():
    assert not patterns.matches_by_part("*a" * 40 + "b", "a" * 200)


def test_a_selection_takes_what_lies_inside_and_refuses_a_pattern_that_fits_nothing():
    names = ["layers.1.bias", "layers.10.bias", "layers.1.weight", "MSE/rnn[0]", "MSE/rnn0"]
    assert patterns.select(["layers.1"], names, "") == {"layers.1.bias", "layers.1.weight"}
    assert patterns.select(["*.bias"], names, "") == {"layers.1.bias", "layers.10.bias"}
    assert patterns.select(["*[0]"], names, "") == {"MSE/rnn[0]"}
    with pytest.raises(ConfigError, match="'layer' in freeze matches nothing. Nearest: layers"):
        patterns.select(["layer"], names, "freeze")
