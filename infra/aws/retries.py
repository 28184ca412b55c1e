"""Making the next `pulumi up` redo a creation that AWS accepted and that then failed.

Pulumi records a failed create or update in its state as if it had succeeded, with an error
attached. `refresh: always` in Pulumi.yaml reads the true values back, so a failed update is sent
again. The refresh also erases the error, which rules out `replace_on_changes=["#initerror"]`. A
failed creation is recognised from what exists in AWS instead.
"""

import secrets

import pulumi


def replacement_trigger(has_succeeded: bool) -> str | None:
    """Return a trigger that replaces a resource at every run until its creation has succeeded.

    Pulumi replaces a resource when its old and new triggers differ and neither is None.
    """
    return None if has_succeeded else secrets.token_hex(8)


def creation_failed(urn: str, what: str) -> pulumi.RunError:
    """Return the error for a failed resource that its trigger did not replace."""
    return pulumi.RunError(
        f"AWS failed to create {what} in an earlier run. Fix the cause, and then run: "
        f"pulumi up --replace '{urn}' --policy-pack infra/policy"
    )
