"""The presets of network policies. Each also has a read-only form, such as `github:read`."""

_HOSTS = {
    "debian": ("deb.debian.org", "security.debian.org", "snapshot.debian.org"),
    "dockerhub": (
        *("registry-1.docker.io", "auth.docker.io"),
        *("production.cloudflare.docker.com", "production.cloudfront.docker.com"),
        "docker-images-prod.6aa30f8b08e16409b46e0173d6de2f56.r2.cloudflarestorage.com",
    ),
    "github": ("github.com", "api.github.com", "codeload.github.com", "*.githubusercontent.com"),
    "huggingface": ("huggingface.co", "*.huggingface.co", "hf.co", "*.hf.co"),
    "npm": ("registry.npmjs.org", "registry.yarnpkg.com"),
    "pypi": ("pypi.org", "files.pythonhosted.org"),
}
# The requests that use POST, and that only read.
_READING_POSTS = {
    "dockerhub": ("auth.docker.io/token",),
    "github": ("github.com/*/*/git-upload-pack",),
    "huggingface": ("huggingface.co/api/*/*/*/paths-info",),
    "npm": ("registry.npmjs.org/-/npm/v1/security",),
}

PRESETS: dict[str, tuple[str, ...]] = _HOSTS | {
    f"{name}:read": (
        *(f"GET,HEAD {host}" for host in hosts),
        *(f"POST {place}" for place in _READING_POSTS.get(name, ())),
    )
    for name, hosts in _HOSTS.items()
}
PRESET_NAMES = f"{', '.join(_HOSTS)}, each also with `:read`"
