"""The file in which a run folder keeps `env.rows`, as it was first written. This sample must always be readable."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal

from sapwood.text.data.readers import read_rows

SAMPLE = (
    '{"prompt":"é ${x}","n":1.5,"at":{"$sapwood":["datetime","2020-01-02T03:04:00"]},'
    '"day":{"$sapwood":["date","2020-01-02"]},"hour":{"$sapwood":["time","03:04:00"]},'
    '"wait":{"$sapwood":["timedelta",2000000]},"price":{"$sapwood":["decimal","0.10"]},'
    '"raw":{"$sapwood":["bytes","AAE="]},"by_id":{"$sapwood":["dict",[[7,"a"]]]}}\n'
)


def test_a_kept_row_is_read_with_its_types(tmp_path):
    (path := tmp_path / "rows-0123456789ab.jsonl").write_text(SAMPLE, "utf-8")
    ((_, row),) = read_rows(str(path), [], "utf-8", "train")
    assert row == {
        "prompt": "é ${x}",
        "n": 1.5,
        "at": datetime(2020, 1, 2, 3, 4),
        "day": date(2020, 1, 2),
        "hour": time(3, 4),
        "wait": timedelta(seconds=2),
        "price": Decimal("0.10"),
        "raw": b"\0\1",
        "by_id": {7: "a"},
    }
