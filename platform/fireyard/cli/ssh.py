"""`fireyard sandbox ssh`: OpenSSH, carried by a command's input and output.

Each connection runs the sandbox's own sshd as the user who logs in, with no port. The API key
authorises the connection and the API's TLS identifies the sandbox, so host keys are not checked.
"""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

import fireyard
from fireyard.cli import options
from fireyard.cli.options import SandboxId

_HOST_SUFFIX = ".fireyard"
_SERVE = r"""set -eu
sshd=$(PATH=$PATH:/usr/sbin command -v sshd) || {
    echo 'fireyard: the sandbox has no sshd. Install openssh-server in its template.' >&2
    exit 127
}
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
trap exit HUP TERM
printf '%s\n' "$1" >"$folder/client"
ssh-keygen -q -t ed25519 -N '' -f "$folder/host"
[ "$(id -u)" != 0 ] || mkdir -p /run/sshd
for sftp in /usr/lib/ssh /usr/libexec/openssh /usr/lib/openssh; do
    [ ! -x $sftp/sftp-server ] || break
done
# sshd clears the environment, which has the sandbox's variables and the egress CA.
(unset TERM PWD OLDPWD SHLVL; export -p) >"$folder/variables"
cat >"$folder/config" <<END
HostKey $folder/host
AuthorizedKeysFile $folder/client
StrictModes no
PasswordAuthentication no
Subsystem sftp $sftp/sftp-server
ForceCommand . $folder/variables; [ -z "\$SSH_ORIGINAL_COMMAND" ] && exec "\$SHELL" -l; \
exec "\$SHELL" -c "\$SSH_ORIGINAL_COMMAND"
END
"$sshd" -i -f "$folder/config"
"""


def ssh(
    sandbox_id: SandboxId,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARGUMENT]...", help="Options for ssh, and then a command."),
    ] = None,
    user: Annotated[
        str | None,
        typer.Option("--user", "-u", "-l", help="The user. Default: the template's user."),
    ] = None,
) -> None:
    """Connect to a sandbox with ssh.

    This also works as rsync's remote shell: `rsync -a -e 'fireyard sandbox ssh' src/ ID:src`. For
    scp and editors, see `fireyard sandbox ssh-config`.
    """
    from fireyard.system.programs import require_program

    program = require_program("ssh")
    user = user or fireyard.Sandbox.connect(sandbox_id).run(["id", "-un"]).stdout.strip()
    settings = [f"-o{name}={value}" for name, value in _settings(user).items()]
    os.execv(program, [program, *settings, sandbox_id + _HOST_SUFFIX, *(words or [])])


def ssh_config(
    user: Annotated[str, typer.Option("--user", "-u", help="The default user.")] = "user",
) -> None:
    """Print lines for ~/.ssh/config that reach any sandbox.

    With these lines, ssh, scp, sftp, rsync and editors reach a sandbox as the host `ID.fireyard`.
    """
    print(f"Host *{_HOST_SUFFIX}")
    for name, value in _settings(user).items():
        print(f"    {name} {value}")


def ssh_proxy(
    host: Annotated[str, typer.Argument(help="ID.fireyard")], user: options.User = None
) -> None:
    """Serve one ssh connection on stdin and stdout. This is ssh's ProxyCommand."""
    from fireyard.cli.terminal import run_attached

    box = fireyard.Sandbox.connect(host.removesuffix(_HOST_SUFFIX))
    command = ["sh", "-c", _SERVE, "sshd", Path(f"{_client_key()}.pub").read_text()]
    raise typer.Exit(run_attached(box, command, {"user": user}, False, pass_stdin=True))


def _settings(user: str) -> dict[str, str]:
    from fireyard.model.fields import USER_NAME_PATTERN

    # The name may come from the guest, and ssh pastes it into a command for this machine's shell.
    if not re.fullmatch(USER_NAME_PATTERN, user):
        raise typer.BadParameter(f"{user[:80]!r} is not a user's name", param_hint="--user")
    # Without -P, Python would import from the current folder, which may hold a sandbox's files.
    this_program = shlex.join([sys.executable, "-P", "-m", "fireyard"]).replace("%", "%%")
    return {
        "User": user,
        "ProxyCommand": f"{this_program} sandbox ssh-proxy --user '%r' '%h'",
        "IdentityFile": '"{}"'.format(str(_client_key()).replace("%", "%%")),
        "IdentitiesOnly": "yes",
        "StrictHostKeyChecking": "no",
        "UserKnownHostsFile": os.devnull,
        "LogLevel": "ERROR",
    }


def _client_key() -> Path:
    """Return this user's key for sandboxes, which is made at its first use."""
    from fireyard.model.connection import login_dir
    from fireyard.system.files import locked
    from fireyard.system.programs import run

    key = login_dir() / "ssh-key"
    key.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(key.with_suffix(".lock")):
        if not key.exists():
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "fireyard", "-f", key)
    return key
