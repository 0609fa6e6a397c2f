"""Files as people save them, mixtures, splits and the cache."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import signal
from collections import Counter
from pathlib import Path

import pandas as pd
import psutil
import pytest
import zstandard
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from litpost import SFT, ChatData, UsageError
from litpost.data import ChatFormat, preparation, readers
from litpost.data.mixture import Mixture
from litpost.data.store import Store
from tests.processes import on_ranks, started, wait_until
from tests.runs import ALGORITHMS, run, run_until
from tests.support import build, grpo, sft
from tests.tiny import FORGETFUL, tiny_tokenizer

ROWS = [
    {"prompt": "Code?", "completion": "007"},
    {"prompt": "NA", "completion": "1,000"},
    {"prompt": 'Say "é"; twice', "completion": "é\né"},
    {"prompt": " true", "completion": "1e-5"},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def prepared(train, module=None, split="train", **options):
    (data := ChatData(train, **options)).prepare_for(module or sft(), list(data.sources))
    return data.examples[split], data


def tokens(*arguments, **options):
    return [
        [(each.ids.tolist(), each.trained.tolist()) for each in row.sequences]
        for row in prepared(*arguments, **options)[0]
    ]


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def table(header=("prompt", "completion"), **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | options).writerows(
        [header, *map(dict.values, ROWS)]
    )
    return text.getvalue()


def untidy(text):
    return "\ufeff\r\n" + text.replace("\n", "\r\n") + "\r\n\r\n"


def in_files(*names):
    for name, lines in zip(names, (LINES.splitlines()[:3], LINES.splitlines()[3:]), strict=True):
        saved(name, "\n".join(lines))
    saved("parts/notes.txt", "Not data")


def made(write, given):
    write()
    return given


SOURCES = {
    "json": lambda: saved("a.json", json.dumps(ROWS)),
    "untidy json": lambda: saved("a.json", untidy(json.dumps(ROWS, indent=2))),
    "untidy json lines": lambda: saved("a.jsonl", untidy(LINES.replace('"prompt"', '"Prompt "'))),
    "csv": lambda: saved("a.csv", table()),
    "untidy csv": lambda: saved("A.CSV", untidy(table([" Prompt", "COMPLETION "], delimiter=";") + ";\n")),
    "quoted csv": lambda: saved("a.csv", table(quoting=csv.QUOTE_ALL)),
    "indexed csv": lambda: made(lambda: pd.DataFrame(ROWS).to_csv("a.csv"), "a.csv"),
    "tsv": lambda: saved("a.tsv", table(delimiter="\t")),
    "gz": lambda: saved("a.jsonl.gz", gzip.compress(LINES.encode())),
    "bz2": lambda: saved("a.csv.bz2", bz2.compress(table().encode())),
    "xz": lambda: saved("a.json.xz", lzma.compress(json.dumps(ROWS).encode())),
    "zst": lambda: saved("a.jsonl.zst", zstandard.compress(LINES.encode())),
    "parquet": lambda: made(lambda: pd.DataFrame(ROWS).to_parquet("a.parquet"), "a.parquet"),
    "folder": lambda: made(lambda: in_files("parts/a.jsonl", "parts/b/c.json"), "parts"),
    "pattern": lambda: made(lambda: in_files("parts/a.jsonl", "parts/b.jsonl"), "parts/*.jsonl"),
    "list": lambda: made(lambda: in_files("z.jsonl", "a.jsonl"), ["z.jsonl", {"path": "a.jsonl"}]),
    "saved": lambda: made(lambda: Dataset.from_list(ROWS).save_to_disk("set"), "set"),
    "saved splits": lambda: made(
        lambda: DatasetDict(train=Dataset.from_list(ROWS[:1]), test=Dataset.from_list(ROWS)).save_to_disk(
            "set"
        ),
        {"path": "set", "split": "test"},
    ),
    "own columns": lambda: {
        "path": saved("a.csv", table(["The Question", "Answer"])),
        "columns": {"prompt": "The Question", "completion": "answer"},
    },
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_what_the_rows_themselves_do(name):
    assert tokens(SOURCES[name]()) == tokens(ROWS)


def test_a_repository_is_read_by_subset_and_split(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path.cwd() / "hf")
    files = [{"split": "train", "path": "one.jsonl"}, {"split": "test", "path": "all.jsonl"}]
    configs = [
        {"config_name": "main", "data_files": files},
        {"config_name": "other", "data_files": files[:1]},
    ]
    for name, text in (
        ("README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n"),
        ("all.jsonl", LINES),
        ("one.jsonl", LINES.splitlines()[0]),
    ):
        saved(f"repository/{name}", text)
    assert tokens({"path": "repository", "subset": "main", "split": "test"}) == tokens(ROWS)
    assert tokens({"path": "repository", "subset": "other"}) == tokens(ROWS[:1])
    with pytest.raises(UsageError, match=r"Cannot load the train data repository:absent.*main"):
        tokens({"path": "repository", "subset": "absent"})


def test_a_hub_name_goes_to_datasets(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "datasets.load_dataset", lambda *given, **more: asked.append((given, more)) or Dataset.from_list(ROWS)
    )
    assert tokens({"path": "someone/chats-1.0", "subset": "en", "revision": "abc"}) == tokens(ROWS)
    assert asked == [(("someone/chats-1.0",), {"name": "en", "split": "train", "revision": "abc"})]


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")), min_size=2, max_size=2),
    st.sampled_from(",;\t"),
)
def test_any_cell_stays_its_text(cells, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([["a", "b", "c"], [*cells, "x"]])
    [(_, row)] = readers.file_records(Path(saved("cells.csv", text.getvalue())))
    assert row == {"a": cells[0] or None, "b": cells[1] or None, "c": "x"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "My chats\n" + table(), "no title above it"),
        ("a.csv", "My chats,\n" + table(), "no title above it"),
        ("a.csv", "sep=;\n" + table(delimiter=";"), "no title above it"),
        ("a.csv", table() + "a,b,c\n", "line 7: it has a cell under no column"),
        ("a.csv", table() + '"open,b\n', "line 7: its quotes"),
        ("a.csv", "text,Text\na,b\n", "names a column twice"),
        ("a.csv", table().encode("cp1252"), "line 4: it is not UTF-8"),
        ("a.csv", "", "There are no rows"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "Cannot read a.jsonl.gz"),
        ("a.jsonl.zst", "not compressed", "Cannot read a.jsonl.zst"),
        ("a.parquet", "not Parquet", "Cannot read a.parquet"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 101 + "]" * 101 + "}", "nested more than 100 deep"),
        (
            "a.jsonl.gz",
            gzip.compress(LINES.encode() + b" " * 2**26, 1),
            "line 5: it has over 33,554,432 characters",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 30 else "",
)
def test_a_file_that_is_not_clear_is_refused_with_its_cause(name, content, message):
    with pytest.raises(UsageError, match=message):
        tokens(saved(name, content))


@pytest.mark.parametrize("names", [("train", "test"), ("data", "test"), ("training", "evaluation")])
def test_a_folder_of_several_splits_is_not_trained_on_whole(names):
    in_files(*(f"parts/{name}.jsonl" for name in names))
    with pytest.raises(UsageError, match="For train, name a file or give a split"):
        tokens("parts")
    assert tokens({"path": "parts", "split": names[0]}) == tokens(ROWS[:3])


def test_no_key_is_on_both_sides_of_a_mixture():
    def groups(count):
        return saved(
            f"{count}.jsonl", "\n".join(json.dumps({"text": str(each), "key": each}) for each in range(count))
        )

    for count in range(3, 12):
        sides = (
            tokens([groups(50), groups(count)], split=each, validation_fraction=0.2, split_by="key")
            for each in ("train", "validation")
        )
        train, validation = ({str(row) for row in side} for side in sides)
        assert not train & validation and len(train | validation) == 50


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: [{"path": "a", "wieght": 2}], "no option 'wieght'. Did you mean 'weight'"),
        (lambda: {"path": SOURCES["saved"](), "split": "test"}, "was saved whole"),
        (lambda: {"path": SOURCES["csv"](), "columns": ["a"]}, "columns must map"),
        (lambda: Dataset.from_list(ROWS).with_transform(dict), "has a transform"),
        (lambda: saved("a.tsv", 'text\tb\n"open\tx\nlost\t5"\n'), "a quote runs on"),
        (lambda: saved("a.csv", table().encode("utf-16")), "is not UTF-8"),
    ],
)
def test_a_source_that_would_be_misread_is_refused(source, message):
    with pytest.raises(UsageError, match=message):
        tokens(source())


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.1, 1)), min_size=2, max_size=4))
def test_a_mixture_has_its_shares_and_every_row_about_as_often(parts):
    sizes, weights = zip(*parts, strict=True)
    counts = Counter(
        Mixture([[(part, row) for row in range(size)] for part, size in enumerate(sizes)], weights)
    )
    assert len(counts) == sum(sizes) and min(counts.values()) == 1
    for part, weight in enumerate(weights):
        own = [count for (source, _), count in counts.items() if source == part]
        assert max(own) - min(own) <= 1 and sum(own) == pytest.approx(
            counts.total() * weight / sum(weights), abs=2
        )


def test_a_weighted_mixture_trains_and_a_resume_notices_other_weights():
    def mixture(weight):
        return {
            "train": [
                {"path": saved("a.jsonl", LINES), "weight": 1},
                {"path": saved("b.jsonl", '{"text": "b"}'), "weight": weight},
            ]
        }

    assert len(tokens(mixture(0.5)["train"])) == 6
    run_until(1, data=mixture(0.5))
    with pytest.raises(UsageError, match=r"data\.train: changed"):
        run(data=mixture(2))
    with pytest.raises(UsageError, match="a weight, or none"):
        tokens([mixture(1)["train"][0], "b.jsonl"])


def test_a_split_is_seeded_whole_and_keeps_a_key_together(monkeypatch):
    rows = [{"text": f"{index % 200} {index}", "tree": index % 200} for index in range(600)]

    def sides(given):
        _, data = prepared(given, module := sft(), validation_fraction=0.2, split_by="tree")
        return [
            {module.tokenizer.decode(each.sequences[0].ids[:-1]) for each in data.examples[split]}
            for split in ("train", "validation")
        ]

    train, validation = sides(rows)
    assert len(train) + len(validation) == len(train | validation) == 600 and len(validation) == 120
    assert not {each.split()[0] for each in train} & {each.split()[0] for each in validation}
    assert sides(rows[::-1]) == [train, validation]
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    assert sides(rows)[1] != validation
    with pytest.raises(UsageError, match="no column 'absent'"):
        prepared(rows, validation_fraction=0.2, split_by="absent")


@pytest.fixture
def _always_cached(monkeypatch):
    monkeypatch.setattr(preparation, "CACHED_FROM_BYTES", 1)
    monkeypatch.setattr(preparation, "_CHUNK", 2)


@pytest.mark.usefixtures("_always_cached")
class TestCache:
    @pytest.mark.parametrize("name", ["sft", "dpo", "kto", "reward", "grpo"])
    def test_it_changes_no_weight_and_a_run_resumes_across_it(self, name):
        rows = ALGORITHMS[name][1](9)
        run_until(2, name, data={"train": rows})
        resumed = run(name, data={"train": saved("rows.jsonl", "\n".join(map(json.dumps, rows)))})
        assert isinstance(resumed.module.trainer.datamodule.examples["train"], Store)
        assert resumed.weights.equal(run(name, "plain", data={"train": rows}).weights)

    def test_it_is_read_again_with_its_warnings_and_without_tokenising(self, monkeypatch):
        found = []
        for lr in (0.1, 0.2):
            with pytest.warns(UserWarning, match="a.jsonl, line 5: .* 1 of 5 rows were skipped"):
                found.append(tokens(saved("a.jsonl", LINES + "{}"), sft(lr=lr), bad_rows="skip"))
            monkeypatch.setattr(ChatFormat, "tokenize", None)
        assert found[0] == found[1]
        with pytest.raises(UsageError, match="bad_rows: skip"):
            tokens("a.jsonl")

    @pytest.mark.parametrize(
        "changed",
        [
            lambda: {"module": sft(tokenizer=tiny_tokenizer(FORGETFUL.replace("\n", " ")))},
            lambda: {"module": sft(tokenizer=tiny_tokenizer(adds_bos=True)), "raw_prompts": True},
            lambda: {"module": sft(added_tokens=["00"])},
            lambda: {"raw_prompts": True},
            lambda: {"columns": {"prompt": "completion", "completion": "prompt"}},
            lambda: {"max_length": 26, "long_rows": "truncate"},
            lambda: {"validation_fraction": 0.5},
        ],
    )
    @pytest.mark.filterwarnings("ignore:.*rows were")
    def test_other_settings_never_read_a_stale_entry(self, changed):
        before = tokens(saved("a.jsonl", LINES))
        assert before != tokens("a.jsonl", **changed()) == tokens(ROWS, **changed())

    def test_other_content_of_the_same_size_and_a_cut_file_are_prepared_again(self):
        tokens(saved("a.jsonl", LINES))
        assert tokens(saved("a.jsonl", LINES.replace("007", "008")))[0] != tokens(ROWS)[0]
        for path in Path("cache").glob("*.rows"):
            os.truncate(path, 100)
        assert tokens(saved("a.jsonl", LINES)) == tokens(ROWS)

    def test_a_mended_grader_is_asked_again(self):
        with pytest.raises(UsageError, match="takes 'answer'"):
            prepared(saved("a.jsonl", LINES), grpo(graders=[lambda completions, answer: None]))
        assert len(prepared("a.jsonl", grpo(graders=[lambda completions: None]))[0]) == 4

    def test_a_users_own_encoding_is_never_cached(self):
        class Own(SFT):
            def encode(self, row, chat):
                return super().encode(row, chat)

        assert tokens(saved("a.jsonl", LINES), build(Own)) == tokens(ROWS) and not Path("cache").exists()


def prepare_large(cache):
    examples, _ = prepared("large.jsonl", cache_dir=cache)
    return len(examples), examples[-1].sequences[0].ids.tolist()


def test_ranks_share_one_entry_and_a_killed_job_leaves_nothing_in_their_way():
    saved("large.jsonl", LINES * 8000)
    with started(prepare_large, "shared") as [job]:
        wait_until(lambda: any(each.stat().st_size for each in Path("shared").glob("*.partial")))
        workers = psutil.Process(job.pid).children()
        os.kill(job.pid, signal.SIGKILL)
    wait_until(
        lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers), 10
    )
    assert on_ranks(2, prepare_large, "shared") == [(32000, tokens(ROWS)[-1][0][0])] * 2
    assert sum("Tokenising" in Path(f"rank{rank}.log").read_text() for rank in (0, 1)) == 1
    assert [each.suffix for each in Path("shared").iterdir() if each.suffix != ".lock"] == [".rows"]
