"""The tokens that an episode adds between two of the model's turns."""

import re
from collections.abc import Sequence
from os.path import commonprefix

from litpost.data.chat import STAND_IN, ChatFormat, Message, Tools
from litpost.data.sequences import Ids, as_ids
from litpost.errors import RowError


class Turns:
    def __init__(self, chat: ChatFormat, stop_ids: Sequence[int]) -> None:
        self.chat = chat
        self.terminators = chat.control_ids & set(stop_ids)
        # Not every tokenizer marks the tokens of its roles as special.
        marks = [
            each.content
            for each in chat.tokenizer.added_tokens_decoder.values()
            if each.special or each.content in chat.sample or "tool_response" in each.content
        ]
        patterns = (re.escape(text) for text in marks if len(text.strip()) > 1 and "think" not in text)
        self._marks = re.compile("|".join(patterns) or "(?!)")

    def defused(self, message: Message) -> Message:
        """With a zero-width space in any text that spells a marker, which could forge a turn."""
        content = (
            message["content"].encode(errors="replace").decode()
        )  # Half of a surrogate pair has no tokens.
        return message | {
            "content": self._marks.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", content)
        }

    def between(self, messages: list[Message], news: int, tools: Tools, last_id: int) -> Ids:
        """What the template writes between an assistant turn, which `news` messages follow, and the next.

        It starts with the turn's terminator, unless the model sampled that.
        """
        ids = self.chat.tokenize(self._text_after(messages, news, tools))[0]
        end = next((at for at, id_ in enumerate(ids) if id_ in self.terminators), None)
        if messages[-news - 1].get("tool_calls"):  # The rest of the call comes before the terminator.
            if end is None:
                raise RowError("the chat template ends a tool call with none of the model's stop ids")
            return as_ids(ids[end + (last_id in self.terminators) :])
        closing = [id_ for id_ in ids[:end] if id_ not in self.chat.control_ids]
        is_closed = (
            end is not None and ids[end] == last_id and not str(self.chat.tokenizer.decode(closing)).strip()
        )
        return as_ids(ids[(end or 0) + 1 :] if is_closed else ids)

    def _text_after(self, messages: list[Message], news: int, tools: Tools) -> str:
        """Found with a stand-in for the turn, whatever the template makes of the turn itself."""
        stand_in = STAND_IN
        while stand_in in str(messages):
            stand_in += "X"
        earlier, turn, (first, *rest) = messages[: -news - 1], messages[-news - 1], messages[-news:]
        arguments = {"arguments": {"x": stand_in}}
        calls = [call | {"function": call["function"] | arguments} for call in turn.get("tool_calls", ())]
        turn = {"role": "assistant"} | (
            {"content": "", "tool_calls": calls} if calls else {"content": stand_in}
        )

        def render(observation: Message) -> str:
            return self.chat.render([*earlier, turn, observation, *rest], tools, add_generation_prompt=True)

        _, found, after = (text := render(first)).rpartition(stand_in)
        if found:
            return after
        # The template cuts earlier replies short. This one ends at the last terminator before the news.
        before = commonprefix([text, render(first | {"content": stand_in})])
        terminator = self.chat.end_of_turn_id
        if terminator is None or (end := before.rfind(str(self.chat.tokenizer.decode([terminator])))) < 0:
            raise RowError("the chat template does not show where the assistant's turn ends")
        return text[end:]
