import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actlab import UsageError
from actlab.data.tables import read_table

ROWS = [{"id": "01", "name": "a, b"}, {"id": "2", "name": "猫"}]


def cells(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return [row.cells for row in read_table(path)]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", 'id,name\n01,"a, b"\n2,猫'),
        ("CSV", '\ufeffid, name\r\n01, "a, b"\r\n\r\n2 ,猫\r\n,\r\n'),
        ("csv", "sep=;\nid;name\n01;a, b\n2;猫\n"),
        ("csv", 'My table,\n# made on Monday, by me\nid,name,\n01,"a, b",\nid,name,\n2,猫,\n'),
        ("csv", ',id,name\n0,01,"a, b"\n1,2,猫\n'),
        ("tsv", "id\tname\r01\ta, b\r2\t猫\r"),
        ("jsonl", '\ufeff{"id": "01", "name": "a, b"}\r\n\r\n{"id": "2", "name": "\\u732b"}'),
        ("json", '{"id": "01", "name": "a, b"}\n{"id": "2", "name": "猫"}\n'),
        ("json", '\ufeff [{"id": "01", "name": "a, b"},\n{"id": "2", "name": "猫"}]'),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, suffix, text):
    assert cells(tmp_path / f"t.{suffix}", text) == ROWS


def test_parquet_and_one_column(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    assert [row.cells for row in read_table(tmp_path / "t.parquet")] == ROWS
    assert cells(tmp_path / "t.csv", "id\n1\n") == [{"id": "1"}]


@pytest.mark.parametrize(
    ("suffix", "text", "encoding", "message"),
    [
        ("csv", "a,b\n1,2\n1,2,3\n", "utf-8", "line 3, has 3 cells"),
        ("csv", "a,a\n1,2\n", "utf-8", "two columns named 'a'"),
        ("csv", "a,b\n1,é\n", "cp1252", "Save it as UTF-8"),
        ("csv", "a,b\n1,2\n", "utf-16-le", "Save it as UTF-8"),
        ("jsonl", '{"a": 1}\n{"a": ', "utf-8", "line 2, is not whole JSON"),
        ("jsonl", "1", "utf-8", "line 1, is not a JSON object"),
        ("parquet", "version https://git-lfs", "utf-8", "git lfs pull"),
        ("xlsx", "", "utf-8", "Give one of these: .csv"),
    ],
)
def test_a_bad_table_is_named(tmp_path, suffix, text, encoding, message):
    with pytest.raises(UsageError, match=message):
        cells(tmp_path / f"t.{suffix}", text, encoding)
