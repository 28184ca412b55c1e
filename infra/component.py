"""The base class of every Pulumi component in the stack."""

from typing import Any

import pulumi


class Component(pulumi.ComponentResource):
    """A group of resources that share a provider and dependencies.

    A subclass's name is part of each child's URN. Renaming a subclass without a Pulumi alias
    replaces all of its resources.
    """

    def __init__(
        self,
        name: str,
        after: list[pulumi.Resource] | None = None,
        kubernetes: pulumi.ProviderResource | None = None,
    ) -> None:
        options = pulumi.ResourceOptions(providers=[kubernetes] if kubernetes else None)
        super().__init__(f"fireyard:index:{type(self).__name__}", name, opts=options)
        self._after = after or []

    def child(
        self, after: list[pulumi.Resource] | None = None, **options: Any
    ) -> pulumi.ResourceOptions:
        """Return options for a child that depends on `after` and on the component's own `after`."""
        waits_for = [*self._after, *(after or [])]
        return pulumi.ResourceOptions(parent=self, depends_on=waits_for, **options)
