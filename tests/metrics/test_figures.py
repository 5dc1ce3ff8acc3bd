"""Each figure and interval against scikit-learn, SciPy, sacrebleu or a literal."""

import json

import numpy as np
import pytest
import sacrebleu
from helpers import answer
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from trl_ext.errors import UsageError
from trl_ext.metrics import Metric, Task, confusion, difference, figures_of, is_right

CLASSES = Task("classes", 3, dict.fromkeys("abcd", 5))


def figures(task, pairs, metric=None, **further):
    answers = [answer(*pair, row=f"row {n:04}", **further) for n, pair in enumerate(pairs)]
    return figures_of([each._replace(is_right=is_right(each, task.kind)) for each in answers], task, Metric.of(metric))


def values(kind, pairs, **further):
    return {name: figure.value for name, figure in figures(Task(kind), pairs, **further).items()}


def flags(right):
    return figures(Task(), [("a", "a" if each else "b") for each in right])["exact_match"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1, max_size=40))
def test_the_figures_of_classes_are_scikit_learns(pairs):
    found = {name: figure.value for name, figure in figures(CLASSES, pairs).items()}
    (true, predicted), names = zip(*pairs, strict=True), sorted({name for name, _ in pairs})
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(true, predicted))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro", zero_division=0))
    recalls = metrics.recall_score(true, predicted, labels=names, average=None)
    assert [found[f"recall/{name}"] for name in names] == pytest.approx(recalls)
    assert found["majority_share"] == pytest.approx(max(map(true.count, names)) / len(true))
    counts = confusion(answer(*pair) for pair in pairs)
    matrix = [[counts.get(row, {}).get(column, 0) for column in "abcd"] for row in "abcd"]
    assert matrix == metrics.confusion_matrix(true, predicted, labels=list("abcd")).tolist()


def test_a_generated_text_that_is_no_class_is_a_miss_and_no_further_class():
    assert figures(CLASSES, [("a", "a"), ("a", "Well,"), ("b", "b")])["macro_f1"].value == pytest.approx(
        (2 / 3 + 1) / 2
    )


@pytest.mark.parametrize(("right", "count"), [(7, 8), (8, 8), (0, 5), (1, 1), (90, 100), (333, 1000)])
def test_the_interval_of_a_share_is_clopper_and_pearsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="exact")
    assert flags([n < right for n in range(count)]).interval() == pytest.approx(tuple(expected), abs=0.01)


def test_the_answers_of_one_chat_count_as_one_row_in_an_interval():
    answers = [answer("a", "a", f"row {n // 10}") for n in range(50)]
    assert figures_of(answers, Task(), Metric())["exact_match"].interval() == pytest.approx(flags([1] * 5).interval())


def test_the_interval_of_macro_f1_covers_the_truth():
    draw, covered = np.random.default_rng(0), 0

    def pairs(count):
        true = draw.choice(list("abc"), count, p=[0.6, 0.3, 0.1])
        return list(zip(true, np.where(draw.random(count) < 0.8, true, draw.choice(list("abc"), count)), strict=True))

    truth = metrics.f1_score(*zip(*pairs(100_000), strict=True), average="macro")
    for _ in range(60):
        low, high = figures(CLASSES, pairs(60))["macro_f1"].interval()
        covered += low <= truth <= high and high - low < 0.5
    assert covered >= 54


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (5, 0), (6, 0), (9, 3), (14, 3), (2, 12)])
def test_a_difference_is_clear_where_mcnemars_exact_test_rejects(wins, losses):
    one, other = [1] * wins + [0] * losses + [1] * 30, [0] * wins + [1] * losses + [1] * 30
    value, (low, high) = difference(flags(one), flags(other))
    assert value == pytest.approx((wins - losses) / len(one))
    assert (low > 0 or high < 0) == bool(wins and binomtest(wins, wins + losses).pvalue < 0.05)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1, max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=40)
@given(st.dictionaries(st.text("abc", min_size=1, max_size=2), VALUES, min_size=1, max_size=4))
def test_the_order_of_keys_and_the_spacing_of_json_do_not_count(value):
    found = values("json", [(json.dumps(value), json.dumps(value, sort_keys=True, indent=1))])
    assert set(found.values()) == {1} and any(name.startswith("field_accuracy/") for name in found)


def test_each_field_of_json_is_judged_by_its_value():
    reference = '{"n": 1, "ok": true, "to": {"port": "Brest"}}'
    predictions = ['{"to": {"port": "Brest"}, "ok": true, "n": 1.0}', '{"n": 1, "ok": 1, "to": "Brest"}']
    predictions += [reference[:-1], f"```json\n{reference}\n```", reference[:-1] + ', "more": 0}']
    fields = {"field_accuracy/n": 0.6, "field_accuracy/ok": 0.4, "field_accuracy/to.port": 0.4}
    found = values("json", [(reference, each) for each in predictions])
    assert found == pytest.approx({"json_equal": 0.2, "json_valid": 0.6, "stopped": 1} | fields)
    assert values("json", [(f"```json\n{reference}\n```", f"```\n{predictions[0]}```")])["json_equal"] == 1
    assert values("json", [(reference, reference)], stops=False, is_exact=False)["json_valid"] == 0


@pytest.mark.parametrize(
    ("reference", "prediction", "is_equal"),
    [
        ("3 + 4\n#### 1200", "So it costs $1,200.00 in all.", True),
        ("\\boxed{0.5}", "5, or rather .5", True),
        ("-3", "It is 3", False),
        ("3", "5-3", True),
        ("-$4", "−4", True),
        ("3/4", "1/4", False),
        ("3,5", "35", False),
        ("7", "seven", False),
    ],
)
def test_the_last_number_is_compared_by_value(reference, prediction, is_equal):
    assert values("number", [(reference, prediction)])["number_accuracy"] == is_equal


def test_chrf_is_the_mean_of_sacrebleus_sentence_scores():
    pairs = [("Dogs travel free.", "Dogs go free."), ("At nine.", "At nine."), ("Yes.", "")]
    expected = np.mean([sacrebleu.sentence_chrf(prediction, [reference]).score for reference, prediction in pairs])
    assert values("text", pairs) == pytest.approx({"exact_match": 1 / 3, "chrf": expected, "stopped": 1})


def test_the_users_function_leads_and_its_failure_names_the_row(tmp_path):
    (tmp_path / "own.py").write_text("def longer(prediction, reference):\n    return len(prediction) / len(reference)")
    assert next(iter(values("text", [("a", "abc"), ("ab", "ab")], metric="own.py:longer").items())) == ("longer", 2)
    with pytest.raises(UsageError, match="longer failed on row 0001.*ZeroDivisionError"):
        values("text", [("a", "a"), ("", "a")], metric="own.py:longer")
    for wrong in ("own.py:absent", "accuracy"):
        with pytest.raises(UsageError, match="FILE.py:FUNCTION|checks.py:is_right"):
            Metric.of(wrong)
