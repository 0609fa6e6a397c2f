"""One plain message from the tree of alternatives that jsonargparse reports."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from lightning.pytorch import Trainer

from litpost import callbacks
from litpost.algorithms import PostTrainingModule, Stage
from litpost.data import ChatData
from litpost.environments import Environment
from litpost.errors import UsageError, require
from litpost.evaluation import Evaluator
from litpost.graders import Grader
from litpost.graders.judges.models import JudgeModel
from litpost.objectives import Advantages, Averaging, Overlong, PolicyLoss, PreferenceLoss, Schedule
from litpost.tracking.loggers import RunLogger

_KEY = re.compile(r'Parser key "([^"]+)":\s*')
_SCAFFOLDING = re.compile(
    r"Does not validate|Subtypes:|Errors:|Given value|Problem with given class_path '.*':$"
    r"|Expected a <class 'NoneType'>|Expected a path but|$"
)
_UNKNOWN_OPTION = re.compile(r"Option '(.+)' is not accepted|does not accept option '(.+)'")
_UNKNOWN_CLASS = re.compile(r"Expected a dot import path string: (.+)")
_ABSTRACT = re.compile(r"Expected an instantiatable class, but [\w.]*?(\w+) is abstract")
# What people bring from TRL, and from one of our algorithms to another.
_OTHER_NAMES = {
    "actor": "backbone",
    "every_n_steps": "every_n_train_steps",
    "environment_factory": "environment",
    "gradient_checkpointing": "activation_checkpointing",
    "label_smoothing": "preference_loss.label_smoothing",
    "learning_rate": "lr",
    "loss_type": "preference_loss' or 'policy_loss",
    "max_completion_length": "max_new_tokens",
    "num_generations": "group_size",
    "peft_config": "lora",
    "ref_model": "reference",
    "reward_funcs": "graders",
    "torch_compile": "compile_layers",
}


def explain(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, UsageError):
            return str(cause)
        cause = cause.__cause__
    message = str(error)
    if not _KEY.match(message) and "Does not validate" not in message and not _UNKNOWN_OPTION.search(message):
        return message
    keys = []
    for line in message.splitlines():
        keys += _KEY.findall(line)
        line = _KEY.sub("", line).strip().removeprefix("- ")
        if not _SCAFFOLDING.match(line):
            return (f"In {'.'.join(keys)}: " if keys else "") + _reworded(line, message)
    return message


@contextmanager
def explained() -> Iterator[None]:
    """For building the classes that a config names."""
    try:
        yield
    except ValueError as error:
        raise UsageError(explain(error)) from error


def refuse_unknown(names: Iterable[str]) -> None:
    """Any that no algorithm has as an option."""
    options = {
        option for each in _family(PostTrainingModule) for option in inspect.signature(each).parameters
    }
    for name in names:
        require(name in options, f"There is no option {name!r}.{_suggestion(name, options)}")


def _reworded(problem: str, message: str) -> str:
    classes = [each for root in _ROOTS for each in _family(root)]
    if match := _UNKNOWN_OPTION.search(problem):
        name = match[1] or match[2]
        options = {option for each in classes for option in inspect.signature(each).parameters}
        return f"There is no option {name!r}." + _suggestion(name.rpartition(".")[2], options)
    if match := _ABSTRACT.search(problem):
        kinds = [each for each in classes if match[1] in (base.__name__ for base in each.__mro__)]
        names = {each.__name__ for each in kinds if not inspect.isabstract(each)}
        return f"Name the class before its options. It is one of {', '.join(sorted(names))}."
    if match := _UNKNOWN_CLASS.match(problem):
        names = {each.__name__ for each in classes if not inspect.isabstract(each)}
        hint = _suggestion(match[1], names) or " Give your own by its import path, as in my_module.MyClass."
        return f"There is no class {match[1]!r}.{hint}"
    if choices := ", ".join(re.findall(r"typing\.Literal\[(.*?)\]", message.partition("Errors:")[0])):
        return f"Expected one of {choices}."
    return re.sub(r"<class '([\w.]+)'>", r"value of type \1", problem)


_ROOTS = (
    Trainer,
    ChatData,
    *(getattr(callbacks, name) for name in callbacks.__all__),
    RunLogger,
    PostTrainingModule,
    Stage,
    Grader,
    Environment,
    Evaluator,
    JudgeModel,
    Schedule,
    PolicyLoss,
    Advantages,
    Averaging,
    Overlong,
    PreferenceLoss,
)


def _family(root: type[object]) -> Iterator[type]:
    yield from (each for each in root.__mro__ if each is root or each.__module__.startswith("litpost"))
    for child in root.__subclasses__():
        yield from _family(child)


def _suggestion(name: str, known: set[str]) -> str:
    spellings = {each.lower(): each for each in sorted(known - {name})}
    close = get_close_matches(name.lower(), spellings, n=1, cutoff=0.75)
    meant = _OTHER_NAMES.get(name) or (spellings[close[0]] if close else None)
    return f" Did you mean '{meant}'?" if meant else ""
