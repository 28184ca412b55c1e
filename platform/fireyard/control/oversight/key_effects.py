"""Pure functions that describe what an API key has left in effect."""

from typing import Any

from fireyard.model.key_activity import KeyEffect
from fireyard.store.oversight.key_effects import EffectRow

_SETTING_NAMES = {
    "network": "Network policy",
    "credentials": "Usable credentials",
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
            return "The key built this template. Rebuild or delete the template.", None
    previous, current = _text_of(facts["previous"]), _text_of(facts["current"])
    detail = f"{_SETTING_NAMES[effect.kind]}: {current}. Before: {previous}."
    if facts["is_latest"]:
        return detail, "restore the earlier setting"
    return f"{detail} Another key has changed the setting since, so ask its owner.", None


def _text_of(setting: dict[str, Any] | list[str] | None) -> str:
    if not isinstance(setting, dict):
        return "not set" if setting is None else ", ".join(setting) or "none"
    lists = (f"{name} {' '.join(setting[name])}" for name in ("allow", "deny") if setting.get(name))
    return ", ".join([setting["mode"], *lists])
