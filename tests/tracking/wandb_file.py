"""Reads an offline .wandb file, which is a LevelDB log of protobuf records."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def read_records(path):
    data, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (room := -position % BLOCK) < HEADER:
            position += room
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += HEADER + length
        pending += data[position - length : position]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def read_history(path):
    return [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in record.history.item
        }
        for record in read_records(path)
        if record.HasField("history")
    ]
