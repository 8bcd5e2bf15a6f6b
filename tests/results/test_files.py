import json
from math import nan

import pytest

from actlab import UsageError, judge
from actlab.results import Study, summarise

SCORES = {"gelu": {0: 2.11, 1: 2.53, 2: 1.92, 3: 2.34}, "relu2": {0: 1.61, 1: 2.02, 2: 1.43, 3: 1.84}}
RUNS = [(arm, seed, score) for arm, runs in SCORES.items() for seed, score in runs.items()]
EXPECTED = judge(SCORES, metric="val_loss").comparisons


def lines(header, form):
    return header + "".join(form.format(*run) + "\n" for run in RUNS)


PLAIN = lines("act,seed,val_loss\n", "{},{},{}")


@pytest.fixture
def saved(tmp_path):
    def save(content):
        file = tmp_path / ("runs.jsonl" if content[:1] in ("{", "[") else "runs.csv")
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return save


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        "sep=;\n" + PLAIN.replace(",", ";").replace(".", ","),
        "My runs, January\n\n" + PLAIN.replace(",", " \t ") + "\t\t\n",
        PLAIN + PLAIN,
        lines("Name,act,seed,val_loss\nparent,,,\n", "child,{},{},{}"),
        lines('"Name","State","act","seed","Val Loss"\n', '"run","finished","{}","{}","{}"'),
        lines(",status,metrics.val_loss,params.act,params.seed\n", "0,FINISHED,{2},{0},{1}.0"),
        lines(",summary,config\n", "0,\"{{'val_loss': {2}, 'x': nan}}\",\"{{'act': '{0}', 'seed': {1}}}\""),
        lines("", '{{"config": {{"act": {{"value": "{}"}}, "seed": {}}}, "summary": {{"val_loss": {}}}}}'),
        json.dumps([dict(zip(["act", "seed", "val_loss"], run, strict=True)) for run in RUNS], indent=1),
        lines("arm,seed,metric,value\n", "{},{},val_loss,{}"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(saved, text):
    assert EXPECTED[0].verdict == "better"
    assert judge(saved(text)).comparisons == EXPECTED
    assert judge(str(saved(text)), seed="seed", metric="val_loss").comparisons == EXPECTED


def test_a_column_for_each_arm(saved):
    text = "seed,gelu,relu2\n" + "".join(f"{n},{SCORES['gelu'][n]},{SCORES['relu2'][n]}\n" for n in range(4))
    assert judge(saved(text), metric="val_loss").comparisons == EXPECTED


def test_a_blank_among_an_arms_scores_is_a_divergence(saved):
    text = "seed,gelu,relu2\n9,2.2,\n" + "".join(f"{n},2.{n},1.{n}\n" for n in range(5)) + "7,2.1,\n"
    result = judge(saved(text), metric="loss")
    assert [(arm.runs, arm.diverged) for arm in result.arms] == [(7, 0), (6, 1)]
    assert (result.comparisons[0].verdict, len(result.study.notes)) == ("inconclusive", 2)


def test_joined_exports_without_seeds_count_each_run_once(saved):
    text = lines("Name,act,loss\n", "run {0} {1},{0},{2}")
    assert judge(saved(text * 3)).comparisons == judge(saved(text)).comparisons
    ties = judge(saved("act,acc\n" + "gelu,90\n" * 3))
    assert ties.arms[0].runs == 3


def test_without_seeds_rows_are_not_paired(saved):
    [one] = judge(saved(lines("act,val_loss\n", "{0},{2}"))).comparisons
    assert (one.paired, one.verdict) == (False, "inconclusive")


def test_several_columns_name_an_arm(saved):
    text = lines("act,seed,loss,lr\n", "{},{},{},0.1") + lines("", "{},{},{}1,0.2")
    assert [arm.name for arm in judge(saved(text), arm="act,lr").arms][1:3] == ["relu2:lr=0.1", "gelu:lr=0.2"]


def test_lost_runs_are_counted(saved):
    text = lines("act,seed,loss,State\n", "{},{},{},finished")
    text += (
        "relu2,4,NaN,finished\nrelu2,5,,finished\nrelu2,6,0.1,crashed\nrelu2,7,3,running\nsilu,0,,finished\n"
    )
    result = judge(saved(text + "gelu,0,9,failed\n"))
    assert [(arm.runs, arm.diverged, len(arm.errors)) for arm in result.arms] == [
        (4, 0, 0),
        (6, 2, 1),
        (0, 0, 1),
    ]
    assert [one.verdict for one in result.comparisons] == ["inconclusive"] * 2
    assert len(result.study.notes) == 2


def test_actlabs_own_csv_gives_its_result_again(runs, tmp_path):
    records = (
        runs("=a", [90.0, 91.0, nan, 92.0])
        + runs("b:x,y", [80.0, 81.5, 79.75, 83.0])
        + runs("=a", [1.0], "tune")
    )
    result = summarise(records, Study(metric="accuracy"))
    again = judge(result.to_csv(tmp_path / "runs.csv"))
    assert (again.study.metric, again.comparisons) == ("accuracy", result.comparisons)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "holds no runs"),
        ("act,seed,loss\n", {}, "holds no runs"),
        (PLAIN.encode("utf-16"), {}, "not UTF-8"),
        (PLAIN, {"metric": "val_los"}, "Did you mean 'val_loss'"),
        (PLAIN.replace("act", "what"), {}, "names the arm"),
        (PLAIN.replace("seed", "data_seed"), {}, "'data_seed'.*--seed"),
        (PLAIN.replace("val_loss", "drift"), {}, "'drift' does not say"),
        (lines("act,seed,loss,acc\n", "{},{},{},5"), {}, "could be the metric: 'loss', 'acc'"),
        (lines("act,seed,loss,loss\n", "{},{},{},5"), {"metric": "loss"}, "Rename"),
        (lines("act,seed,loss,step\n", "{0},0,{2},{1}"), {}, "seed 0 twice.*loss, step"),
        (lines("act,step,loss\n", "{},{},{}"), {}, "steps and not runs"),
        (lines("act,train/step,loss\n", "{},{},{}"), {}, "differ in 'train/step'"),
        (lines("act,run_id,loss\n", "{0},{0}1,{2}"), {}, "repeat a 'run_id'"),
        (lines("act,seed,loss,status\n", "{},{},{},timeout"), {}, "'status' is 'timeout' finish"),
        (",a,b\n0,2,3\n1,3,5\n2,7,7\nMean,4,5\n", {"metric": "loss"}, "line 5: 'Mean' looks like a summary"),
        ("No.,a,b\n1,2,3\n2,3,5\n3,7,7\n", {"metric": "loss"}, "'No.' in runs.csv counts the rows"),
        (",first,second\ngelu,2,3\nrelu2,3,5\n", {"metric": "loss"}, "names the arm.*column 1"),
        (PLAIN + "GELU,4,2.0\n", {}, "line 10: is 'GELU' the arm 'gelu'"),
        (PLAIN + "ｇelu.,4,2.0\n", {}, "the arm 'gelu'"),
        (PLAIN + "gelu,,2.0\n", {}, "line 10: the seed is missing"),
        (lines("act,loss\n", "{0},{2}") + "Total,15.8\n", {}, "'Total' looks like a summary"),
        (
            lines("act,run,loss\n", "{},{},{}") + "gelu,sd,0.2\nrelu2,sd,0.2\n",
            {},
            "'sd' looks like a summary",
        ),
        (PLAIN + "gelu,4,high\n", {}, "line 10: 'val_loss' holds 'high'"),
        (PLAIN + "gelu,4,2,5\n", {}, "line 10, has 4 cells"),
        (PLAIN + "gelu,4,2%\n", {}, "percent"),
        ('act,seed,loss\ngelu,0,"1,234"\n', {}, "decimals or thousands"),
        ('{"act": "gelu", "loss": 1}\n{"act": "gelu", "lo', {}, "line 2, is not whole JSON"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(saved, text, options, message):
    with pytest.raises(UsageError, match=message):
        judge(saved(text), **options)


def test_an_accent_in_either_unicode_form_is_one_arm(saved):
    text = PLAIN.replace("relu2", "carre\u0301", 1).replace("relu2", "carr\u00e9")
    assert [(arm.name, len(arm.values)) for arm in judge(saved(text), metric="val_loss").arms] == [
        ("gelu", 4),
        ("carré", 4),
    ]
