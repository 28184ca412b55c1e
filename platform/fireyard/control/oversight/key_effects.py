"""Pure functions that describe what an API key has left in effect."""

from typing import Any

from fireyard.model.key_activity import KeyEffect
from fireyard.store.oversight.key_effects import EffectRow

_SETTING_NAMES = {
    "network": "Network policy",
    "credentials": "Usable credentials",
    "idle": "Idle policy",
    "expires_at": "Time of deletion",
    "checkpoint_every": "Seconds between background saves",
    "network_default": "Default network policy",
    "network_ceiling": "Maximum network policy",
}


def describe(effect: EffectRow) -> KeyEffect:
    """Return the effect as the API shows it."""
    detail, remedy = _explain(effect, effect.facts)
    return KeyEffect(**vars(effect), detail=detail, remedy=remedy)


def _explain(effect: EffectRow, facts: dict[str, Any]) -> tuple[str, str | None]:
    match effect.kind:
        case "key":
            return f"The {facts['role']} key {facts['name']!r} is active.", "revoke the key"
        case "credential":
            hosts = ", ".join(facts["hosts"])
            return f"Credential {facts['name']!r} is sent to {hosts}.", "revoke the credential"
        case "port":
            how = "public" if facts["is_public"] else "exposed with a token"
            return f"Port {effect.port} is {how}.", "close the port"
        case "port_token":
            return f"The key read the token of port {effect.port}.", "replace the token"
        case "sandbox":
            return f"The sandbox is {facts['state']}.", "quarantine the sandbox"
        case "template":
            return (
                "The key set this name. Rebuild with --no-cache, or delete the template.",
                None,
            )
        case "env":
            return "The key replaced the sandbox's variables. Ask the owner to set them.", None
        case "inherited_network":
            policy = _text_of(facts["current"])
            return f"The sandbox has the default policy that the key set: {policy}.", None
    previous, current = _text_of(facts["previous"]), _text_of(facts["current"])
    detail = f"{_SETTING_NAMES[effect.kind]}: {current}. Before: {previous}."
    if facts["is_latest"]:
        return detail, "restore the earlier setting"
    return f"{detail} Another key has changed the setting since, so ask its owner.", None


def _text_of(setting: object) -> str:
    match setting:
        case None:
            return "not set"
        case list():
            return ", ".join(setting) or "none"
        case {"mode": mode, "allow": allow, "deny": deny}:
            lists = {"allow": allow, "deny": deny}.items()
            return ", ".join([mode, *(f"{name} {' '.join(it)}" for name, it in lists if it)])
        case dict():
            return ", ".join(f"{name} {_text_of(value)}" for name, value in setting.items())
    return str(setting)
