"""Which paths on the user's machine an agent may copy from and to."""

import pytest
from mcp.server.mcpserver.exceptions import ToolError

from fireyard.cli.mcp.folders import AllowedFolders


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("path", ["out/key", "loop/../out/key", "loop/key", "../private"])
def test_no_link_leads_out_of_the_folder(tmp_path, path, is_written):
    (work := tmp_path / "work").mkdir()
    (work / "loop").symlink_to("loop")
    (work / "out").symlink_to(tmp_path / "private")

    with pytest.raises(ToolError):
        AllowedFolders([work], []).resolve(path, is_written)


def test_the_nearest_folder_decides_whether_a_path_is_writable(tmp_path):
    folders = AllowedFolders([tmp_path / "out"], [tmp_path, tmp_path / "out/kept"])

    assert folders.resolve("new", is_written=True) == tmp_path / "out/new"
    for path in ("kept/file", ".", "../source"):
        with pytest.raises(ToolError, match=r"read-only"):
            folders.resolve(path, is_written=True)
