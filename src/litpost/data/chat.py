"""Text and conversations as tokens, with the model's stock chat template."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, lru_cache
from operator import itemgetter
from os.path import commonprefix
from typing import Any

import numpy as np
import xxhash
from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from litpost.data.sequences import Ids, TokenSequence, as_ids
from litpost.errors import RowError, UsageError

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

# Stands in for a reply, to show what the template writes around one.
STAND_IN = "LitpostStandInReply"
_USE_OURS = "Set chat_template to chatml, which writes all"
_OTHER_NAMES = {"developer": "system", "ipython": "tool"}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_STAND_IN_TURN = {"role": "assistant", "content": STAND_IN}


@dataclass
class _Passage:
    """Rendered text, and the character ranges of it that are trained."""

    text: str
    spans: list[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class ChatFormat:
    """A tokenizer, and the settings that decide how rows become its tokens."""

    tokenizer: PreTrainedTokenizerBase
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    raw_prompts: bool = False
    vocabulary_size: int | None = None

    @property
    def wraps_strings(self) -> bool:
        """Whether a string prompt becomes a user turn."""
        return self.tokenizer.chat_template is not None and not self.raw_prompts

    def for_row(self, row: Mapping[str, Any]) -> "ChatFormat":
        """With the row's own `chat_template_kwargs`, if it has any."""
        if not (given := row.get("chat_template_kwargs")):
            return self
        if not isinstance(given, Mapping):
            raise RowError("'chat_template_kwargs' must be an object")
        own = {**self.template_kwargs, **{name: each for name, each in given.items() if each is not None}}
        return _with_settings(self, json.dumps(own))

    def fingerprint(self) -> list[Any]:
        """All that decides its tokens."""
        tokenizer, template = self.tokenizer, str(self.tokenizer.chat_template)
        settings = [
            self.template_kwargs,
            self.raw_prompts,
            self.vocabulary_size,
            tokenizer.special_tokens_map,
        ]
        today = date.today() if "strftime_now" in template else None
        return [xxhash.xxh3_128_hexdigest(self._backend.to_str().encode()), template, today, *settings]

    @property
    def _backend(self) -> Tokenizer:
        """Transformers' wrapper is slow for short rows, and leaves its last call's settings here."""
        backend = self.tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = False
        return backend

    def prompt(self, prompt: str | list[Message], tools: Tools = None) -> Ids:
        """The tokens after which the model writes its reply, or continues an assistant turn."""
        if isinstance(prompt, str):
            if not self.wraps_strings:
                return as_ids(self.tokenize(prompt, raw=True)[0])
            prompt = self.prompt_turns(prompt)
        self._check_all_is_written(prompt, tools, with_calls=False)  # A sampled call may have any text.
        continues = prompt[-1]["role"] == "assistant"
        text = self.render(
            prompt, tools, add_generation_prompt=not continues, continue_final_message=continues
        )
        return as_ids(self.tokenize(text)[0])

    def prompt_turns(self, prompt: str | list[Message]) -> list[Message]:
        if not isinstance(prompt, str):
            return prompt
        if prompt.lstrip().startswith(self._turn_markers):
            raise RowError("its prompt has been through the chat template already. Set raw_prompts: true")
        return [{"role": "user", "content": prompt}]

    def text(self, text: str, trained_from: int = 0) -> TokenSequence:
        """Text with no template, trained from a character onward and ended by the EOS token."""
        sequence = self._label(_Passage(text, [(trained_from, len(text))]), raw=True)
        eos = self.tokenizer.eos_token_id
        if eos is None or text[trained_from:].rstrip().endswith(self.tokenizer.eos_token):
            return sequence
        return TokenSequence(as_ids([*sequence.ids, eos]), np.append(sequence.trained, True))

    def conversation(
        self, messages: list[Message], tools: Tools = None, trained_from: int = 0
    ) -> list[TokenSequence]:
        """Sequences that train each assistant turn from message `trained_from` on, with its terminator.

        Each turn is trained in the context that it would be sampled in. That is one sequence, unless
        the template rewrites earlier turns (dropping their reasoning, say): then a new one starts.
        """
        self._check_all_is_written(messages, tools)
        passages: list[_Passage] = []
        for index in range(trained_from, len(messages)):
            if messages[index]["role"] != "assistant" or messages[index].get("weight") == 0:
                continue
            passage = self._turn(messages[:index], messages[index], tools)
            if passages and passage.text.startswith(passages[-1].text):
                passage.spans = passages.pop().spans + passage.spans
            passages.append(passage)
        return [self._label(passage) for passage in passages]

    def transcript(self, messages: list[Message], tools: Tools = None) -> Ids:
        """A finished conversation, exactly as the template writes it."""
        self._check_all_is_written(messages, tools)
        return as_ids(self.tokenize(self.render(messages, tools))[0])

    def written(self, history: list[Message], reply: Message, tools: Tools) -> str:
        """The text that the model would write for `reply`."""
        self._check_tools_are_written([*history, reply], tools)
        passage = self._turn(history, reply, tools)
        return passage.text[passage.spans[0][0] :]

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The token with which the template closes an assistant turn."""
        return self._terminator(self.sample.rpartition(STAND_IN)[2])[0]

    @cached_property
    def sample(self) -> str:
        """What the template makes of one exchange."""
        try:
            return self.render([{"role": "user", "content": "Hello"}, _STAND_IN_TURN], None)
        except UsageError:  # There is no template, or it needs more; rows that use it will say what.
            return ""

    @cached_property
    def _turn_markers(self) -> tuple[str, ...]:
        """The control tokens that the template writes before the first user's text."""
        opening, added = self.sample.partition("Hello")[0], self.tokenizer.added_tokens_decoder
        return tuple(added[id_].content for id_ in self.control_ids if added[id_].content in opening)

    def _check_tools_are_written(self, messages: list[Message], tools: Tools) -> None:
        """A template that knows nothing of tools drops them without a word."""
        has_calls = any(each.get("tool_calls") for each in messages)
        if has_calls and "tool_calls" not in str(self.tokenizer.chat_template):
            raise RowError(f"it has tool calls, which the chat template would leave out. {_USE_OURS}")
        if tools and self.render(messages, tools) == self.render(messages, None):
            raise RowError(f"it has 'tools', which the chat template would leave out. {_USE_OURS}")

    def _check_all_is_written(self, messages: list[Message], tools: Tools, with_calls: bool = True) -> None:
        """Templates also pass over roles that they do not know. Each kind of message is tried once."""
        self._check_tools_are_written(messages, tools)
        for index, each in enumerate(messages):
            has_calls = bool(each.get("tool_calls"))
            is_usual = each["role"] in ("user", "assistant") and not (has_calls and with_calls)
            kind = (each["role"], index > 0)
            if is_usual or not each["content"].strip() or kind in self._written_kinds:
                continue
            tried = [*messages[:index], each | {"content": STAND_IN}, *messages[index + 1 :]]
            # Some write it only when asked to reply.
            while tried[-1]["role"] == "assistant" and len(tried) > index + 1:
                tried.pop()
            if STAND_IN not in self.render(
                tried, tools, add_generation_prompt=tried[-1]["role"] != "assistant"
            ):
                what = (
                    "the text beside its tool calls"
                    if has_calls
                    else f"message {index + 1}, whose role is {each['role']}"
                )
                raise RowError(f"the chat template would leave out {what}. {_USE_OURS}")
            self._written_kinds.add(kind)

    @cached_property
    def _written_kinds(self) -> set[tuple[str, bool]]:
        return set()

    def _turn(self, history: list[Message], reply: Message, tools: Tools) -> _Passage:
        """The conversation up to the end of `reply`, and where in it the reply is."""
        text = self.render([*history, reply], tools)
        header, found, trailer = self.render([*history, _STAND_IN_TURN], tools).rpartition(STAND_IN)
        if not found:
            raise RowError("the chat template leaves out the assistant's text")
        reasoning, has_reasoning, _ = reply["content"].partition("</think>")
        thoughts = [
            reasoning.rpartition("<think>")[2] if has_reasoning else "",
            *(reply.get(each) or "" for each in _REASONING),
        ]
        if any(str(each).strip() not in text for each in thoughts):
            raise RowError(
                "the chat template leaves out the reply's reasoning. Give the tokenizer one that keeps it"
            )
        start = len(header)
        if not text.startswith(header):
            # Reasoning or a tool call changes how the turn opens: train from where sampling would start.
            opening = self.render(history, tools, add_generation_prompt=True)
            start = len(opening if text.startswith(opening) else commonprefix([header, text]))
            if start < len(commonprefix([opening, header])):
                raise RowError(
                    "the chat template renders earlier turns differently depending on the reply. "
                    "For replies with reasoning, try chat_template_kwargs: {enable_thinking: true}"
                )
        terminator, terminator_end = self._terminator(trailer)
        context, written = text[:start], text[start:].removesuffix(trailer[terminator_end:])
        if terminator is None:  # Without one, the model would never learn to stop.
            written += self.tokenizer.eos_token or ""
        has_system = history and history[0]["role"] in ("system", "developer")
        if has_system and history[0]["content"].strip() not in context:
            context = self._with_system_prompt(context, history, tools)
        return _Passage(context + written, [(len(context), len(context) + len(written))])

    def _with_system_prompt(self, context: str, history: list[Message], tools: Tools) -> str:
        """Some of Mistral's templates write the system prompt only when asked for a reply."""
        opening = self.render(history, tools, add_generation_prompt=True)
        _, found, after = opening.rpartition(history[-1]["content"].strip() or opening)
        _, matched, rest = context.rpartition(found + after)
        return opening + rest if found and matched else context

    def _terminator(self, trailer: str) -> tuple[int | None, int]:
        """The first control token in what follows a reply, and the character at which it ends."""
        if trailer not in self._terminators:
            ids, offsets = self.tokenize(trailer)
            ends = ((id_, end) for id_, (_, end) in zip(ids, offsets, strict=True) if id_ in self.control_ids)
            self._terminators[trailer] = next(ends, (None, len(trailer)))
        return self._terminators[trailer]

    @cached_property
    def _terminators(self) -> dict[str, tuple[int | None, int]]:
        return {}

    @cached_property
    def control_ids(self) -> frozenset[int]:
        # Some vocabularies add runs of whitespace as tokens; those are text.
        return frozenset(
            id_ for id_, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()
        )

    def _label(self, passage: _Passage, raw: bool = False) -> TokenSequence:
        ids, offsets = self.tokenize(passage.text, raw)
        trained = np.zeros(len(ids), dtype=bool)
        for start, end in passage.spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            # A role marker may swallow the whitespace that opens a reply; it is still not the reply.
            is_marker = first < len(ids) and ids[first] in self.control_ids
            if is_marker and passage.text[start : offsets[first][1]].isspace():
                first += 1
            trained[first : bisect_left(offsets, end, key=itemgetter(0))] = True
        trained[:1] = False
        return TokenSequence(as_ids(ids), trained)

    def tokenize(self, text: str, raw: bool = False) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids and character ranges. Templates write their own BOS; raw text gets the tokenizer's."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError(
                f"its text holds half of a Unicode surrogate pair, {text[error.start]!r}"
            ) from None
        encoded = self._backend.encode(text, add_special_tokens=False)
        ids, offsets = encoded.ids, encoded.offsets
        if self.vocabulary_size and max(ids, default=0) >= self.vocabulary_size:
            raise RowError(f"it has token {max(ids)}, but the model has only {self.vocabulary_size} tokens")
        if raw and ids[: len(self._opening_ids)] != self._opening_ids:
            return self._opening_ids + ids, [(0, 0)] * len(self._opening_ids) + offsets
        return ids, offsets

    @cached_property
    def _opening_ids(self) -> list[int]:
        """What the tokenizer puts before any text. What it puts after would end a prompt too soon."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        return encoded["input_ids"][: encoded["special_tokens_mask"].index(0)]

    def render(self, messages: list[Message], tools: Tools, **options: bool) -> str:
        if self.tokenizer.chat_template is None:
            raise UsageError(
                "The rows hold messages, but the tokenizer has no chat template. "
                "Use a chat model, or set chat_template to plain, chatml or your own."
            )
        arguments: dict[str, Any] = {**self.template_kwargs, **options, **({"tools": tools} if tools else {})}
        template = str(self.tokenizer.chat_template)
        messages = [
            each | {"role": _OTHER_NAMES[role]}
            if (role := each["role"]) in _OTHER_NAMES and role not in template
            else each
            for each in messages
        ]
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
        except (TemplateError, TypeError, ValueError) as error:
            raise RowError(f"the chat template refused it: {error}") from error


@lru_cache(16)
def _with_settings(chat: ChatFormat, settings: str) -> ChatFormat:
    return replace(chat, template_kwargs=json.loads(settings))
