"""Traces, advice and the pinned budget."""

import json

import pytest

import pinflow
from support import ramp, run_script


def spans(path):
    return {e["name"] for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X"}


def test_a_trace_holds_what_its_block_moved_even_if_that_raised(tmp_path):
    x = pinflow.upload(ramp(1 << 20))
    with pytest.raises(KeyError), pinflow.trace(tmp_path / "trace.json"):
        pinflow.download(x)
        raise KeyError
    assert {"download", "drain", "upload", "fill"} & spans(tmp_path / "trace.json") == {
        "download",
        "drain",
    }


def test_a_trace_that_cannot_start_leaves_the_device_and_the_file_as_they_were(tmp_path):
    with pytest.raises(FileNotFoundError), pinflow.trace(tmp_path / "missing" / "trace.json"):
        pytest.fail("the block ran")
    earlier = tmp_path / "earlier.json"
    earlier.write_text("kept")
    with pinflow.trace(tmp_path / "outer.json"):
        with pytest.raises(ValueError, match="trace"), pinflow.trace(earlier):
            pytest.fail("the block ran")
        pinflow.upload(ramp(1 << 20))
    assert earlier.read_text() == "kept"
    assert "fill" in spans(tmp_path / "outer.json")


def test_an_earlier_trace_is_replaced_in_one_step_when_the_block_ends(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "trace.json"
    path.write_text("earlier")
    with path.open() as earlier:
        with pinflow.trace("trace.json"):
            pinflow.upload(ramp(1 << 20))
            monkeypatch.chdir(tmp_path.parent)
            assert path.read_text() == "earlier"
        assert earlier.read() == "earlier"
    assert "fill" in spans(path)


def test_a_report_says_what_would_help():
    pinflow.upload(ramp(1 << 20))
    report = pinflow.last_report()
    assert f"{report.bottleneck} ({report.advice})" in str(report)
    assert report.advice.endswith(("would help", "device cache"))


def test_the_pinned_budget_is_kept():
    assert run_script("""
        pinflow.set_pinned_budget("2MiB")
        kept = pinflow.pinned_empty(1 << 20, "uint8")
        for call, size in (pinflow.pinned_empty, 1 << 18), (pinflow.set_pinned_budget, -1):
            try:
                call(size)
            except Exception as error:
                print(type(error).__name__)
    """) == ["MemoryError", "ValueError"]
