"""Python functions as tools, and the classes that TRL takes as `environment_factory`."""

import copy
import inspect
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from litpost.data import Row
from litpost.data.chat import Message
from litpost.data.rows import Content, as_turns, has_prompt, prompt_in
from litpost.deadlines import account_of, settled
from litpost.environments.interface import Environment, Step
from litpost.errors import RowError, UsageError, printable, require

Factory = Callable[[], Any] | type[object]


class Tools(Environment):
    """Runs the model's tool calls. The episode ends with the first turn that has none.

    Args:
        functions: Typed functions with Google-style docstrings, sync or async.
    """

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        require(isinstance(functions, Sequence) and functions, "Tools needs a list of at least one function.")
        self.functions = functions
        self._offer(functions)

    def _offer(self, functions: Sequence[Callable[..., Any]]) -> None:
        self.tools = [_schema(each) for each in functions]
        self._by_name = {each.__name__: each for each in functions}
        require(len(self._by_name) == len(functions), "Two tools have the same name.")
        self._calls = self._errors = 0

    def step(self, message: Message) -> Step:
        results = [
            {
                "role": "tool",
                "name": call["function"]["name"],
                "tool_call_id": call["id"],
                "content": self._run(call),
            }
            for call in message.get("tool_calls", ())
        ]
        return Step(results or None)

    def metrics(self) -> Mapping[str, float]:
        return {"tool_calls": self._calls, "tool_errors": self._errors}

    def _run(self, call: dict[str, Any]) -> str:
        """A wrong call is the model's mistake, so it is told and may try again."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        self._calls += 1
        try:
            if name not in self._by_name:
                raise LookupError(f"There is no tool {name!r}. There are: {', '.join(self._by_name)}.")
            function = validate_call(self._by_name[name], config=_ARGUMENTS)  # type: ignore[call-overload]
            result = settled(function(**arguments))
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except ValidationError as error:
            problem = "; ".join(
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()
            )
        except Exception as error:
            problem = str(error) or type(error).__name__
            if name in self._by_name and (kind := (name, type(error))) not in _reported:
                _reported.add(kind)  # It may be the tool that is broken.
                warnings.warn(
                    printable(f"The model was told that {name} raised {account_of(error)}"), stacklevel=1
                )
        self._errors += 1
        return json.dumps({"error": problem}, ensure_ascii=False)


_reported: set[tuple[str, type]] = set()
_ARGUMENTS = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


class TRLEnvironment(Tools):
    """`reset(**row)` may add text to the prompt, `get_reward()` scores, and other public methods are tools.

    Args:
        factory: Makes one instance, or a mapping of such, chosen by each row's `environment` column.
    """

    def __init__(self, factory: Factory | Mapping[str, Factory]) -> None:
        self.factory = factory
        self._instance: Any = None

    def __deepcopy__(self, memo: Any) -> "TRLEnvironment":
        return type(self)(self.factory)

    def check(self, row: Row) -> None:
        if isinstance(self.factory, Mapping) and row.get("environment") not in self.factory:
            raise RowError(f"its 'environment' must be one of {', '.join(self.factory)}")

    def reset(self, row: Row) -> Content | None:
        factory = self.factory[row["environment"]] if isinstance(self.factory, Mapping) else self.factory
        instance: Any = factory()
        self._instance = instance
        hint = (
            f"{type(instance).__name__} is taken for a class of TRL's, since it does not subclass Environment"
        )
        require(hasattr(instance, "reset"), f"{hint}, but has no reset.")
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if name[0] != "_"]
        try:
            self._offer(
                [getattr(instance, name) for name in names if name not in ("reset", "get_reward", "close")]
            )
        except UsageError as error:
            raise UsageError(f"{hint}. {error}") from error
        added = settled(instance.reset(**row))
        if added is None or not has_prompt(row):
            return added
        messages = copy.deepcopy(as_turns(prompt_in(row), "user"))
        messages[-1]["content"] += added
        return messages

    def final_score(self) -> Any:
        return self._instance.get_reward() if hasattr(self._instance, "get_reward") else None

    def close(self) -> Any:
        return self._instance.close() if hasattr(self._instance, "close") else None

    @property
    def subject(self) -> Any:
        return self._instance


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, AttributeError) as error:
        name = getattr(function, "__name__", function)
        raise UsageError(
            f"The tool {name} needs type hints and a docstring that lists its Args: {error}"
        ) from error
