"""No command takes a URL for a local path."""

import pytest
from states import sample


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3:/bucket/run.pt"])
def test_a_url_is_refused_and_makes_no_folder(tool, url, tmp_path):
    local = sample("dcp-2.6")
    for arguments in (
        ("inspect", url),
        ("verify", url),
        ("diff", local, url),
        ("convert", url, "copy"),
        ("convert", local, url),
    ):
        assert f'"{url}" is a URL' in tool(*arguments, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())
