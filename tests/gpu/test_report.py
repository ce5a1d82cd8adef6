"""`make gpu-report`, with parts that need no GPU."""

from tests.gpu.report import PARTS, Part, write_report


def test_a_crash_and_a_hang_stop_no_later_part(tmp_path):
    parts = [
        Part("Crash", 30, ["-c", "import os; print('before the crash'); os.abort()"]),
        Part("Hang", 2, ["-c", "import time; print('before the hang'); time.sleep(600)"]),
        Part("Last", 30, ["-c", f"print('STOPPED' in open({str(tmp_path / 'report')!r}).read())"]),
    ]
    assert not write_report(parts, tmp_path / "report")
    text = (tmp_path / "report").read_text()
    wanted = "before the crash", "Crash: FAILED", "before the hang", "Hang: STOPPED", "True"
    places = [text.index(each) for each in (*wanted, "Last: passed")]
    assert places == sorted(places)


def test_the_limits_add_up_to_less_than_eight_minutes():
    assert sum(part.seconds for part in PARTS) < 8 * 60
