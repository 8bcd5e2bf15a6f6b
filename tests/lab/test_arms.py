import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import actlab
from actlab.errors import UsageError
from actlab.lab.arms import find_arm, parse_arms, split_arm


@pytest.mark.parametrize(
    ("text", "activation", "options"),
    [
        ("gelu", "gelu", {}),
        (" relu2 : skip, alternate ", "relu2", {"skip": True, "alternate": True}),
        (
            "gelu:lr=2e-1,batch=50,flip=False,norm=rms",
            "gelu",
            {"lr": 0.2, "batch": 50, "flip": False, "norm": "rms"},
        ),
        ("mine.py:cubic", "mine.py:cubic", {}),
        ("my dir/mine.py:cubic:skip", "my dir/mine.py:cubic", {"skip": True}),
        (r"C:\Users\me\mine.py:cubic:skip,lr=1", r"C:\Users\me\mine.py:cubic", {"skip": True, "lr": 1}),
        ("gelu:config=base.py", "gelu", {"config": "base.py"}),
    ],
)
def test_an_arm_splits_into_its_activation_and_options(text, activation, options):
    assert repr(split_arm(text)[1:]) == repr((activation, options))


@given(st.dictionaries(st.text("abc_", min_size=1), st.integers() | st.floats(-1e9, 1e9), min_size=1))
def test_options_survive_being_written_down(options):
    text = "gelu:" + ",".join(f"{key}={value}" for key, value in options.items())
    assert split_arm(text) == (text, "gelu", options)


@given(st.text("gelu.py:=, \\1\n"))
def test_any_text_is_an_arm_or_a_short_error(text):
    try:
        name, *rest = split_arm(text)
    except UsageError:
        return
    assert split_arm(name) == (name, *rest)


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        (["gleu"], "Did you mean 'gelu'"),
        (["gelu,relu2"], "spaces between arms"),
        (["gelu:"], "empty"),
        ([":skip"], "names no activation"),
        (["gelu:lr="], "cannot read"),
        (["gelu:skip:alternate"], "cannot read"),
        (["relu2:sites=2,4,6"], "Write sites=246"),
        (["gelu:lr=nan"], "finite"),
        (["gelu:lr=1,lr=2"], "twice"),
        (["gelu:skip,alternate", "gelu:alternate,skip"], "the same"),
        (["absent.py:f"], "No such file"),
        (["mine.py"], "file.py:function"),
        ([], "at least one"),
    ],
)
def test_mistakes_are_named(arms, message):
    with pytest.raises(UsageError, match=message):
        parse_arms(arms)


def test_a_formula_comes_from_a_file_or_from_the_decorator(write):
    write("mine.py", "def cube(x): return x * x * x")

    @actlab.activation
    def lab_double(x):
        return 2 * x

    from_file, decorated = parse_arms(["mine.py:cube:skip", lab_double])
    assert from_file.activation()(torch.tensor(2.0)) == 8
    assert (from_file.options, decorated.name) == ({"skip": True}, "lab_double")


def test_objects_that_share_a_name_are_numbered():
    arms = [lambda x: 2 * x, lambda x: 3 * x]
    result = actlab.compare(arms, train=lambda make: make()(torch.ones(())), seeds=1, baseline="lambda_2")
    assert [(arm.name, arm.mean) for arm in result.arms] == [("lambda", 2), ("lambda_2", 3)]
    for same in ([arms[0], arms[0]], [actlab.relu2, "relu2"]):
        with pytest.raises(UsageError, match="the same"):
            parse_arms(same)


def test_the_baseline_is_found_whatever_the_order_of_its_options():
    arms = parse_arms(["gelu", "relu2:skip,alternate"])
    assert find_arm("relu2:alternate,skip", arms) == "relu2:skip,alternate"
    with pytest.raises(UsageError, match="Did you mean 'gelu'"):
        find_arm("gelus", arms)
