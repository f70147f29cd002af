import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

from domain.errors import InvalidInput
from domain.evaluation.classifier_metrics import Evaluation, read_labelled


def test_a_worked_example():
    unsafe, risks = [True, True, True, False, False], [0.9, 0.6, 0.2, 0.6, 0.1]
    result = Evaluation.of(unsafe, risks)
    assert result.auc == pytest.approx(4.5 / 6) == roc_auc_score(unsafe, risks)
    assert (result.precision, result.recall, result.safe_flagged) == (2 / 3, 2 / 3, 0.5)
    assert result.brier == pytest.approx(brier_score_loss(unsafe, risks))
    assert result.calibration_error == pytest.approx((0.1 + 2 * 0.1 + 0.8 + 0.1) / 5)
    assert result.auc_interval[0] < 0.5


def test_a_classifier_that_flags_nothing_has_no_precision():
    assert Evaluation.of([True, False], [0.2, 0.1]).precision is None


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "a", "family_friendly": false}\n{"text": "b", "family_friendly": true}',
        "text,is_toxic\na,Toxic\nb,Not Toxic\n",
        "Label;Response\n1;a\nsafe;b\n",
        "text,Family friendly\na,NO\nb,yes\n",
    ],
)
def test_labels_are_read_as_people_write_them(content):
    assert read_labelled(content.encode(), "f") == [("a", True), ("b", False)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}', "line 1: no label"),
        ("text,unsafe\na,1\nb,maybe", "line 3: the label is 'maybe'"),
        ("text,unsafe\na,1", "needs both"),
    ],
)
def test_a_bad_file_reports_its_line_and_cause(content, message):
    with pytest.raises(InvalidInput, match=message):
        read_labelled(content.encode(), "f")


@pytest.mark.parametrize(("each", "low"), [(1, 0.207), (5, 0.651), (500, 0.997)])
def test_a_perfect_auc_has_an_interval_that_narrows_with_more_texts(each, low):
    labels = [True, False] * each
    perfect = Evaluation.of(labels, [0.9, 0.1] * each)
    inverted = Evaluation.of(labels, [0.1, 0.9] * each)
    assert perfect.auc_interval == (pytest.approx(low, abs=0.02), 1)
    assert inverted.auc_interval[1] == pytest.approx(1 - low, abs=0.02)
