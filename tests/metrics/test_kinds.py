"""The kind of a run's answers is what its user would call them."""

from collections import Counter

import pytest

from trl_ext.metrics import kind_of

NUMBERS = [n % 60 for n in range(300)]
KINDS = {
    "ratings": ([str(n % 5) for n in NUMBERS], "classes"),
    "short Chinese labels": (["是。", "否。"] * 9, "classes"),
    "a Chinese FAQ": (["您可以在七天内申请退货。", "请点击忘记密码。"] * 9, "text"),
    "dates": ([f"20{n:02}-01-{n % 28 + 1:02}" for n in range(99)], "text"),
    "dates in words": ([f"{n % 28 + 1} March 20{n:02}" for n in range(99)], "text"),
    "phone numbers": ([f"555 {100 + n} 4567" for n in range(99)], "text"),
    "results, one of them missing": ([*map(str, NUMBERS), "unknown"], "number"),
    "prices": ([f"${n}" for n in NUMBERS], "number"),
    "results after the same words": ([f"The answer is {n - 9}" for n in NUMBERS], "number"),
    "worked results": ([f"{n} + 1 = {n + 1}" for n in NUMBERS], "number"),
}


@pytest.mark.parametrize("name", KINDS)
def test_the_kind_is_inferred(name):
    answers, kind = KINDS[name]
    assert kind_of(Counter(answers)) == kind
