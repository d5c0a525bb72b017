import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwatt_epos import EposError, read_folder, read_goal, read_plans


def written(folder, text, name="agent_0.plans"):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        "0.5:1.5,-2,0.001\n1:0,4,5",
        "\ufeffPlans of flat 3\r\n\r\n0.5 : 1.5, -2, 1.0E-3,\r\n,,\r\n# the old one\r\n1:0,4,5\r\n\r\n",
        "0,5:1,5;\u22122;0,001\n1:0;4;5;;",
        "0.5:1.5\t-2\t.001\n1:0 4 5",
        '"0,5:1,5","-2","0,001"\n"1:0,4,5"',
    ],
)
def test_plans_as_people_save_them(tmp_path, text):
    plans = read_plans(written(tmp_path, text))
    assert (plans.scores.tolist(), plans.values.tolist()) == ([0.5, 1], [[1.5, -2, 0.001], [0, 4, 5]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no plan"),
        ("1,2,3", "no colon"),
        ("1:1,,3", "line 1"),
        ("1:1,2\n\n1:1", "line 3: it has 1 values"),
        ("NaN:1", "NaN"),
        ("NA:1,2\n1:1,2", "line 1"),
        ("1 2:1,2", "one score"),
        ("1:1\nx:2", "line 2"),
    ],
)
def test_a_mistake_is_explained(tmp_path, text, message):
    with pytest.raises(EposError, match=message):
        read_plans(written(tmp_path, text))


def test_a_folder_is_read_in_numeric_order_past_stray_files(tmp_path):
    for name in "agent_10.plans", "Agent 2.PLANS", "agent_0.plans", "._agent_0.plans", "notes.txt":
        written(tmp_path, "1:1,2", name)
    assert [agent.name for agent in read_folder(tmp_path)] == ["agent_0", "Agent 2", "agent_10"]
    written(tmp_path, "1:1,2", "agent_02.plans")
    with pytest.raises(EposError, match="same agent"):
        read_folder(tmp_path)


def test_a_goal_is_a_row_or_a_column(tmp_path):
    for text in "1.5,2\r\n", "Goal\n1.5\n2\n", "1,5;2":
        assert read_goal(written(tmp_path, text, "a.target")).tolist() == [1.5, 2]


@given(st.text('01.,;:-e"\t \n#x', max_size=25))
def test_any_text_is_refused_or_gives_finite_plans(tmp_path_factory, text):
    with contextlib.suppress(EposError):
        plans = read_plans(written(tmp_path_factory.getbasetemp(), text))
        assert np.isfinite(plans.values).all()
        assert plans.values.shape[:1] == plans.scores.shape
