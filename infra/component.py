"""The base class of every Pulumi component, and the scope that tells two deployments apart."""

import re
from dataclasses import dataclass
from typing import Any

import pulumi


@dataclass(frozen=True)
class Scope:
    """One deployment in a Pulumi stack. A stack with several deployments gives each a label."""

    label: str | None = None

    def __post_init__(self) -> None:
        if self.label is not None and not re.fullmatch(
            r"(?!index$)[a-z][a-z0-9]{0,15}", self.label
        ):
            raise ValueError(
                f"{self.label!r} is not a label. Use up to 16 letters, such as 'blue'."
            )

    @property
    def name(self) -> str:
        """Return the deployment's name in AWS, as in the cluster `fireyard-NAME`."""
        return "-".join(filter(None, [pulumi.get_stack(), self.label]))


class Component(pulumi.ComponentResource):
    """A group of resources that share a provider and dependencies.

    A child's URN contains its parent's type but not its parent's name. So the scope's label is
    part of the type, and children can have the same names in every deployment. Renaming a
    subclass without a Pulumi alias replaces all of its resources.
    """

    def __init__(
        self,
        scope: Scope,
        name: str,
        after: list[pulumi.Resource] | None = None,
        kubernetes: pulumi.ProviderResource | None = None,
    ) -> None:
        options = pulumi.ResourceOptions(providers=[kubernetes] if kubernetes else None)
        super().__init__(
            f"fireyard:{scope.label or 'index'}:{type(self).__name__}", name, opts=options
        )
        self._after = after or []

    def wait_for(self, resources: list[pulumi.Resource]) -> None:
        """Make every child that is declared from now on depend on these resources."""
        self._after = [*self._after, *resources]

    def child(
        self, after: list[pulumi.Resource] | None = None, **options: Any
    ) -> pulumi.ResourceOptions:
        """Return options for a child that depends on `after` and on the component's own `after`."""
        waits_for = [*self._after, *(after or [])]
        return pulumi.ResourceOptions(parent=self, depends_on=waits_for, **options)
