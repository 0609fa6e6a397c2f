"""What each tracker holds: {name: [(step, value)]}, and the settings."""

import json
import struct
from collections import defaultdict
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

_BLOCK, _HEADER = 32768, 7


def from_tensorboard(folder):
    events = EventAccumulator(str(folder)).Reload()
    scalars = {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
    start = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
    return (
        scalars,
        {name: getattr(each, each.WhichOneof("kind")) for name, each in start.hparams.items()},
        events,
    )


def from_mlflow(uri):
    from mlflow import MlflowClient

    # MLflow keeps its connections by URI, and each test has another working directory.
    client = MlflowClient(uri.replace("sqlite:///", f"sqlite:///{Path.cwd()}/"))
    [run] = client.search_runs([client.get_experiment_by_name("litpost").experiment_id])
    scalars = {
        name: sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, name))
        for name in run.data.metrics
    }
    return scalars, run, client


def from_wandb(folder):
    scalars, settings, ids = defaultdict(list), {}, set()
    for record in (
        each for path in sorted(Path(folder).glob("offline-*/*.wandb")) for each in _records(path)
    ):
        row = {
            ".".join(each.nested_key) or each.key: json.loads(each.value_json) for each in record.history.item
        }
        for name, value in row.items():
            scalars[name].append((row["trainer/global_step"], value))
        for each in (*record.run.config.update, *record.config.update):
            settings[each.key] = json.loads(each.value_json)
        ids |= {record.run.run_id} - {""}
    return scalars, settings, ids


def _records(path):
    """The file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = path.read_bytes(), _HEADER, b""
    while place + _HEADER <= len(data):
        if (left := -place % _BLOCK) and left < _HEADER:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pieces += data[place + _HEADER : (place := place + _HEADER + length)]
        if kind in (1, 4):  # A whole record, or the end of one.
            yield Record.FromString(pieces)
            pieces = b""
