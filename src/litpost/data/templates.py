"""Chat templates for models that have none, or none that writes tools."""

from pathlib import Path

from litpost.errors import UsageError, require

CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]

_BODY = (
    "{{ each.content }}{% for call in each.tool_calls or [] %}"
    "<tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}"
)
_TOOLS = "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
_OURS = {
    "chatml": (
        "{{ bos_token if bos_token and bos_token != '<|im_start|>' else '' }}"
        "{% if tools %}<|im_start|>tools\n" + _TOOLS + "<|im_end|>\n{% endif %}"
        "{% for each in messages %}<|im_start|>{{ each.role }}\n" + _BODY + "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "plain": (
        "{{ bos_token or '' }}{% if tools %}Tools:\n" + _TOOLS + "{{ '\\n' }}{% endif %}"
        "{% for each in messages %}{{ each.role | capitalize }}:\n"
        + _BODY
        + "{{ eos_token if each.role == 'assistant' else '' }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}Assistant:\n{% endif %}"
    ),
}


def template_named(given: str) -> str:
    """One of ours, a file, or the template itself."""
    if given in _OURS or "{%" in given or "{{" in given:
        return _OURS.get(given, given)
    path = Path(given).expanduser()
    require(
        path.is_file(), f"chat_template must be chatml, plain, a file or a Jinja template; got {given!r:.80}."
    )
    require(path.suffix != ".json", f"{given} is JSON. Give the template's own text, as in a .jinja file.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{given} is not UTF-8 text.") from None
