import pytest
from patsy import ModelDesc, PatsyError

from _modelkit.formula.syntax import Bar, read_terms, sides, split_bars, split_call, split_parts


@pytest.mark.parametrize(
    "text",
    [
        "a + b",
        "0 + a",
        "a - 1",
        "-1 + a",
        "a + 0 + 1",
        "a * b * c - a:b:c",
        "(a + b + c) ** 2",
        "a / b + c",
        "a + (b - 1)",
        "(a + b):(c + d) - a:c + a:c",
    ],
)
def test_term_algebra_is_patsys(text):
    expected = ModelDesc.from_formula(text).rhs_termlist
    terms = read_terms(text)
    assert terms.intercept == any(not term.factors for term in expected)
    assert list(terms.terms) == [tuple(f.code for f in t.factors) for t in expected if t.factors]


def test_a_pasted_sum_of_thousands_of_names():
    assert len(read_terms(" + ".join(f"x{j}" for j in range(3000))).terms) == 3000


def test_bars_are_split_from_the_fixed_part():
    fixed, bars = split_bars("(1 | g) + a * b + (0 + a || g) - 1")
    assert read_terms(fixed) == (False, (("a",), ("b",), ("a", "b")))
    assert bars == [Bar("1", "g", False), Bar("0 + a", "g", True)]


def test_a_bar_inside_a_call_or_a_string_splits_nothing():
    assert split_parts("tree(I(a | b)) | cox(s == 'x|y')") == ["tree(I(a | b))", "cox(s == 'x|y')"]


def test_call_arguments_may_be_terms_or_keywords():
    call = split_call("tree(a:b, C(s, Sum), x == 1, max_leaves=8)")
    assert call == ("tree", ["a:b", "C(s, Sum)", "x == 1"], {"max_leaves": "8"})
    assert split_call("log(a) + log(b)") is None


@pytest.mark.parametrize(
    ("formula", "message", "underlined"),
    [
        ("y ~ x + (1 | g", "never closed", "("),
        ("y ~ log(x))", "no '\\('", ")"),
        ("y ~ x + 1 | g", "parentheses", "|"),
        ("y ~ (a) | (g)", "parentheses", "|"),
        ("y ~ a:(1 | g)", "interaction", "(1 | g)"),
        ("y ~ x^2", r"I\(x\^2\)", "x^2"),
        ("y ~ x ~ z", "one '~'", "~"),
        ("x + z", "response", "x + z"),
        ("y ~ Q('a)", "quotation", "'"),
    ],
)
def test_errors_point_at_the_place(formula, message, underlined):
    with pytest.raises(PatsyError, match=message) as caught:
        read_terms(split_bars(sides(formula)[1])[0])
    assert caught.value.origin.relevant_code() == underlined
