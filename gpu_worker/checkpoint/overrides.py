"""Lays --hf-overrides over a config.json."""

from gpu_worker.checkpoint.config import Json

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")  # the old name and the new
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")  # they have stood inside it and beside it


def overridden(raw: Json, overrides: Json) -> Json:
    """A value replaces the file's, except that the config of a part is updated key by key."""
    result = _without_overridden_rope(raw, overrides)
    for key, value in overrides.items():
        is_part = key.endswith("_config") and isinstance(raw.get(key), dict)
        result[key] = overridden(raw[key], value) if is_part and isinstance(value, dict) else value
    return result


def _without_overridden_rope(raw: Json, overrides: Json) -> dict[str, object]:
    """A recipe for a longer context may use either layout, whichever the file has."""
    result = dict(raw)
    for name in _ROPE_SECTIONS:
        if not isinstance(section := raw.get(name), dict):
            continue
        if any(each in overrides for each in _ROPE_SECTIONS):
            del result[name]
            result |= {key: section[key] for key in _ROPE_BASICS if key in section}
        else:
            result[name] = section | {
                key: overrides[key] for key in _ROPE_BASICS if key in overrides
            }
    return result
