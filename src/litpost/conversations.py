"""Messages as people read them."""

import json
from collections.abc import Mapping
from typing import Any


def message_text(message: Mapping[str, Any]) -> str:
    """Its content, and any tool calls."""
    calls = (each.get("function", each) for each in message.get("tool_calls") or ())
    lines = (
        f"{call.get('name')}({json.dumps(call.get('arguments'), ensure_ascii=False, default=str)})"
        for call in calls
    )
    return "\n".join(filter(None, [message.get("content"), *lines]))
