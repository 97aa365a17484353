import json
from datetime import date, timedelta

import h5py
import numpy as np
import pytest
from scanners import SCANNED, dicom, e2e, heyex_xml, scan, topcon, vol, volumes_of

from hpc_retina import UserError, open_set


def later(days):
    return SCANNED + timedelta(days)


def days_of(path):
    return open_set(path).table.set_index("id")["visit_days"].to_dict()


def test_visits_count_from_each_patient_s_first_across_formats_shards_and_appends(made):
    files = {
        "a.vol": vol(scan("line"), day=later(30)),
        "b.dcm": dicom(scan("line")),
        "c.fda": topcon(scan()),
        "d.e2e": e2e(("X", scan("line"), {"day": later(400)}), ("X", scan("line"))),
        "e.vol": vol(scan("line"), day=date(1970, 1, 1)),
        **heyex_xml(scan("line"), later(90), "f"),
    }
    expected = {"a": 30, "b": 0, "c": 0, "d#1": 400, "d#2": 0, "e": np.nan, "f": 90}
    assert days_of(made(files, shard_size=2)) == pytest.approx(expected, nan_ok=True)
    out = made({"g.vol": vol(scan("line"), day=later(-5))}, shard_size=2)
    shifted = {name: days + 5 * (name[0] != "d") for name, days in expected.items()}
    assert days_of(out) == pytest.approx(shifted | {"g": 0}, nan_ok=True)
    assert volumes_of(out)["a"].row["visit_days"] == 35
    assert set(open_set(out, "visit_days=0").table["id"]) == {"d#2", "g"}


def test_no_date_is_stored_and_two_patients_days_cannot_be_compared(made):
    out = made({"a.vol": vol(scan("line")), "b.vol": vol(scan("line", seed=1), "another")})
    with h5py.File(out / "shards/00000.h5") as file:
        stored = str(dict(file.attrs))
        first, second = json.loads(file.attrs["shifted_days"]).values()
    stored += "".join(path.read_text() for path in out.glob("*.json"))
    assert not [
        form for form in ("2021-03", "20210314", SCANNED.toordinal()) if str(form) in stored
    ]
    assert abs(first - second) > 10_000


def test_a_table_s_visits_go_before_the_headers(made, tmp_path):
    files = {f"{name}.vol": vol(scan("line"), day=later(n)) for n, name in enumerate("abc")}
    out = made(files | {"t.csv": "file,Visit days\na,182\nb,0\nc,"}, labels=tmp_path / "in/t.csv")
    assert days_of(out) == pytest.approx({"a": 182, "b": 0, "c": np.nan}, nan_ok=True)
    with pytest.raises(UserError, match="number of days since"):
        made({"t.csv": "file,visit_days\na,2021-03-14"}, "dates", labels=tmp_path / "in/t.csv")
