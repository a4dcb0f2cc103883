"""Respelling never changes a verdict, and a changed value or an added alternative is never right."""

from decimal import Decimal
from string import ascii_uppercase

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rtwi_train import grade
from rtwi_train.grading import same_answer

quick = settings(derandomize=True, deadline=None, max_examples=150)
OPTIONS = ["Red", "Dark blue", "Green", "Pale yellow", "White"]
WRAPPERS = ["%s", " %s ", "%s.", r"\text{%s}", r"\mathbf{%s}", r"\(%s\)", "$%s$", "**%s**", '"%s"', "“%s”"]
FRAMES = [r"\boxed{%s}", r"So it is $\boxed{%s}$.", "<answer>%s</answer>", "\\[\n\\boxed{%s}\n\\]\nDone."]
HEDGES = [
    r"\boxed{%s or %s}",
    r"\boxed{%s \text{ or } %s}",
    r"\boxed{%s, %s}",
    r"\boxed{%s = %s}",
    r"\boxed{%s (or %s)}",
    r"\boxed{%s或%s}",
    r"\boxed{%s} or \boxed{%s}",
    r"\boxed{%s} \boxed{%s}",
    r"\boxed{%s}, or perhaps \boxed{%s}",
    r"\boxed{%s} or %s",
    r"\boxed{%s} (or maybe %s).",
]

decimals = st.builds(lambda digits, power: Decimal(digits).scaleb(power), st.integers(-9999, 9999), st.integers(-25, 9))


@st.composite
def spelt_numbers(draw, number):
    top, bottom = number.as_integer_ratio()
    mantissa, power = f"{number:e}".split("e")
    plain = [f"{number:f}", f"{number:,f}", f"{number:e}", f"{top}/{bottom}"]
    latex = [rf"\frac{{{2 * top}}}{{{2 * bottom}}}", rf"{mantissa} \times 10^{{{int(power)}}}"]
    return draw(st.sampled_from([*plain, *latex, f"{number:,f}".replace(",", "{,}").replace("-", "\N{MINUS SIGN}")]))


@st.composite
def spelt_choices(draw, index):
    letter, text = ascii_uppercase[index], OPTIONS[index]
    alone = [letter, letter.lower(), f"({letter})", f"[{letter}]", f"Option {letter}", chr(0xFF21 + index)]
    return draw(st.sampled_from([*alone, text, text.upper(), f"{letter}. {text}", f"{letter} ({text})"]))


def respond(data, answer):
    return data.draw(st.sampled_from(FRAMES)) % (data.draw(st.sampled_from(WRAPPERS)) % answer)


@quick
@given(st.data(), decimals, decimals, st.sampled_from(["", " cm", r"\%", " people"]))
def test_a_number_is_right_in_any_spelling_and_no_other_is(data, truth, other, unit):
    gold = data.draw(spelt_numbers(truth))
    for value in (truth, other, -truth, truth * 10, truth + Decimal(1).scaleb(truth.as_tuple().exponent - 9)):
        assert grade(respond(data, data.draw(spelt_numbers(value)) + unit), gold) == (value == truth)


@quick
@given(st.data(), st.integers(0, 4), st.integers(0, 4))
def test_a_choice_is_right_in_any_spelling_and_no_other_is(data, truth, chosen):
    gold = data.draw(spelt_choices(truth))
    assert grade(respond(data, data.draw(spelt_choices(chosen))), gold, OPTIONS) == (chosen == truth)


@quick
@given(st.data(), decimals, decimals, st.sampled_from(HEDGES))
def test_a_second_number_is_never_right(data, one, other, hedge):
    assume(one != other)
    response = hedge % (data.draw(spelt_numbers(one)), data.draw(spelt_numbers(other)))
    assert not grade(response, f"{one:f}") and not grade(response, f"{other:f}")


@quick
@given(st.data(), st.permutations(range(5)), st.sampled_from(HEDGES))
def test_a_second_choice_is_never_right(data, order, hedge):
    response = hedge % (data.draw(spelt_choices(order[0])), data.draw(spelt_choices(order[1])))
    assert not any(grade(response, letter, OPTIONS) for letter in "ABCDE")


@quick
@given(st.integers(1, 999), st.sampled_from([("km", "m", 1000), ("hours", "min", 60), ("m^2", "cm^2", 10_000)]))
def test_units_are_converted_and_never_swapped(number, units):
    large, small, factor = units
    assert same_answer(f"{number} {large}", f"{number * factor} {small}")
    assert not same_answer(f"{number} {large}", f"{number} {small}")
    assert not same_answer(f"{number} {large}", f"{number * factor}")


@pytest.mark.slow
@settings(quick, max_examples=15)
@given(st.integers(2, 30), st.integers(2, 30), st.integers(1, 60))
def test_a_formula_is_right_when_rearranged_and_wrong_when_changed(a, b, power):
    assert same_answer(rf"\frac{{{a}\sqrt{{{b}}}}}{{3^{{{power}}}}}", rf"3^{{-{power}}}\sqrt{{{a * a * b}}}")
    assert not same_answer(rf"\frac{{{a}\sqrt{{{b}}}}}{{3^{{{power}}}}}", rf"3^{{-{power}}}\sqrt{{{a * a * b + 1}}}")
    assert same_answer(f"(x+{a})(x+{b})", f"x^2 + {a + b}x + {a * b}")
    assert not same_answer(f"(x+{a})(x+{b})", f"x^2 + {a + b}x + {a * b + 1}")


PIECES = [*"0159.,/ ()[]=$%-ABe", " or ", " and ", r"\{", r"\}", r"\text{", "}", " m", "≈", "½", "٣", "\n"]
scraps = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)


@quick
@given(scraps, scraps, st.lists(scraps, max_size=3))
def test_any_text_gets_a_verdict(answer, truth, options):
    assert same_answer(answer, truth, options) in (True, False)
    assert same_answer(truth, truth, options)
