"""Turning a request with `compose` into ordinary steps and a start command."""

from fireyard.model import limits
from fireyard.model.builds import COMPOSE_FOLDER, COMPOSE_UP, DOCKER_TEMPLATE, BuildTemplate

_HEALTHY = "/dev/shm/fireyard-compose-is-healthy"
# `docker compose pull` would ask a registry for every `latest` tag, even one that a step has built.
_GET_IMAGES = (
    "docker compose --progress plain build && for image in $(docker compose config --images); do"
    ' docker image inspect "$image" >/dev/null 2>&1 || docker pull --quiet "$image" || exit; done'
)
# The start command runs as the template's user, who must be able to read a private `.env`.
_GIVE_TO_DOCKERS_USER = 'chown -hR "$(getent group docker | cut -d: -f4 | cut -d, -f1)" .'


def with_compose(request: BuildTemplate) -> BuildTemplate:
    """Return a request that gets the project's images in a step, and starts the project at boot.

    The request's own steps come first, so that they can set variables or log in to a registry.
    """
    if not request.compose:
        return request
    given = request.model_dump(exclude={"compose"}, exclude_defaults=True)
    defaults: dict[str, object] = {} if request.has_source else {"parent": DOCKER_TEMPLATE}
    if request.start is None:
        defaults |= {
            "start": f"{COMPOSE_UP} && touch {_HEALTHY}",
            "ready": f"test -e {_HEALTHY}",
            "ready_seconds": limits.READY_SECONDS,
        }
    files = ":".join(f"{COMPOSE_FOLDER}/{name}" for name in request.compose)
    given["steps"] = [
        *given.get("steps", []),
        {"files": {"sources": ["."], "destination": f"{COMPOSE_FOLDER}/"}},
        {"env": {"COMPOSE_FILE": files}},
        {"workdir": COMPOSE_FOLDER},
        {"run": f"{_GET_IMAGES} && {_GIVE_TO_DOCKERS_USER}", "user": "root"},
    ]
    return BuildTemplate.model_validate(defaults | given)
