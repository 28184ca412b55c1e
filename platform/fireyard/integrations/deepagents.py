"""A deepagents back end: `create_deep_agent(backend=FireyardSandbox(sandbox))`."""

import posixpath

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from fireyard.client.blocking import Sandbox
from fireyard.integrations.targets import as_os_errors
from fireyard.model import limits
from fireyard.model.errors import FireyardError
from fireyard.model.ids import new_id

_OUTPUT_BYTES = 4 * limits.MIB
_FILE_ERRORS: dict[type[Exception], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
}


class FireyardSandbox(BaseSandbox):
    """Gives an agent a shell and the files of a sandbox. The caller still owns the sandbox.

    `timeout` is the seconds after which a command is killed, unless the agent asks for another.
    """

    def __init__(self, sandbox: Sandbox, *, timeout: int = 1800) -> None:
        self.sandbox = sandbox
        self._timeout = timeout

    @property
    def id(self) -> str:
        """The sandbox's id."""
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run shell text, and return stdout and stderr together. A timeout of 0 means none."""
        seconds = (self._timeout if timeout is None else timeout) or None
        if len(command.encode()) > limits.COMMAND_BYTES // 2:
            script = f"/tmp/fireyard-{new_id()}.sh"
            self.sandbox.files.write(script, f"rm {script}; {command}")
            command = f". {script}"
        result = self.sandbox.run(
            f"exec 2>&1; {command}",
            timeout=seconds,
            max_output_bytes=_OUTPUT_BYTES,
            kill_on_cancel=True,
        )
        output = result.stdout + result.stderr  # A syntax error comes before the redirection.
        if result.reason == "timed_out":
            output += f"\nThe command was killed after {seconds} seconds."
        return ExecuteResponse(output, result.exit_code, truncated=result.cut_bytes > 0)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Write each file, and report each failure separately."""
        responses = []
        for path, content in files:
            try:
                with as_os_errors(path):
                    self.sandbox.files.write(_absolute(path), content)
                responses.append(FileUploadResponse(path))
            except (OSError, FireyardError) as error:
                responses.append(FileUploadResponse(path, _describe(error)))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Read each file, and report each failure separately."""
        responses = []
        for path in paths:
            try:
                with as_os_errors(path):
                    content = self.sandbox.files.read(_absolute(path))
                responses.append(FileDownloadResponse(path, content))
            except (OSError, FireyardError) as error:
                responses.append(FileDownloadResponse(path, error=_describe(error)))
        return responses


def _absolute(path: str) -> str:
    if not posixpath.isabs(path):
        raise NotADirectoryError(path)
    return path


def _describe(error: Exception) -> str:
    return _FILE_ERRORS.get(type(error), str(error))
