"""A pytest plug-in for a Python that lacks the reference packages: what imports one is skipped."""

import re

import pytest

_ABSENT = re.compile(
    "No module named '(rwkv|sentencepiece|tiktoken|tokenizers|torch|transformers)'"
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed and (found := _ABSENT.search(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (__file__, 0, f"needs {found[1]}")
    return report


pytest_make_collect_report = pytest_runtest_makereport
