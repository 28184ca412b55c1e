"""The settings for building images without direct access to the internet."""

from typing import Annotated

from pydantic import Field

from infra.config.section import HostName, Section, ServerUrl, matching

_Source = Annotated[
    str, matching(r"deb https?://[\w.:/~+-]{1,300}( [\w./-]{1,60}){2,8}", "a line of sources.list")
]


class BakeConfig(Section):
    """`bakes`: the proxy, mirrors and parent image that image builds use."""

    proxy: ServerUrl | None = None
    no_proxy: Annotated[list[HostName], Field(max_length=40)] = []
    parent_image: Annotated[str, matching(r"[\w.:/@-]{1,400}", "an image's name")] | None = None
    debian_sources: Annotated[list[_Source], Field(max_length=10)] = []
