"""Inside each Python kernel: the `chart`, `data` and `json` of a result, and a string's `text`."""

import json
import warnings
from collections.abc import Callable
from typing import Any

from .events import FIELDS_TYPE

_MOST_TABLE_CELLS = 1_000_000


def register(formatter: Any) -> None:
    """Add the extra result fields to IPython's formatter."""
    # By name, so that a kernel imports neither library until a cell does.
    formatter.for_type_by_name("matplotlib.figure", "Figure", _field("chart", _chart))
    formatter.for_type_by_name("pandas", "DataFrame", _field("data", _columns))
    formatter.for_type(dict, _field("json", _strictly_json))
    formatter.for_type(list, _field("json", _strictly_json))
    formatter.for_type(str, _field("text", str))


def _field(name: str, convert: Callable[[Any], object]) -> Callable[[Any], dict[str, object]]:
    def as_bundle(value: Any) -> dict[str, object]:
        try:
            with warnings.catch_warnings(action="ignore"):
                converted = convert(value)
        except Exception:  # noqa: BLE001 - The cell succeeded, and its result has other formats.
            return {}
        return {} if converted is None else {FIELDS_TYPE: {name: converted}}

    return as_bundle


def _chart(figure: Any) -> object:
    from e2b_charts import chart_figure_to_dict

    return _loosely_json(chart_figure_to_dict(figure)) or None


def _columns(table: Any) -> object:
    if table.size > _MOST_TABLE_CELLS:
        return None
    present = table.astype(object).where(table.notna(), None)
    return _loosely_json({str(name): column.tolist() for name, column in present.items()})


def _strictly_json(value: object) -> object:
    return json.loads(json.dumps(value, allow_nan=False))


def _loosely_json(value: object) -> object:
    """Convert a value to JSON types. NaN becomes null, because JavaScript cannot parse NaN."""
    return json.loads(json.dumps(value, default=_simpler), parse_constant=lambda _: None)


def _simpler(value: Any) -> object:
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else str(value)
