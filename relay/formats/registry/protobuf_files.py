"""Loads a Protobuf schema and its imports into a pool of their own."""

import base64
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import confluent_kafka.schema_registry.protobuf  # noqa: F401  Loads the files that no registry is asked for.
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet

from relay.formats.registry.codec import SchemaText

_ROOT = "outbox-relay-schema.proto"
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
_IMPORT = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)""")
_COMPILE_TIME = 30

Files = dict[str, FileDescriptorProto]


def load_files(schema: SchemaText) -> tuple[Any, FileDescriptorProto]:
    """Returns the pool, and the schema's own file."""
    files: Files = {}
    for name, text in [*schema.references.items(), (_ROOT, schema.text)]:
        if name not in files:
            is_serialized = _BASE64.fullmatch(text)
            file = (
                FileDescriptorProto.FromString(base64.b64decode(text))
                if is_serialized
                else _compile(text, files)
            )
            for imported in file.dependency:
                _add_well_known(imported, files)
            file.name, files[name] = name, file
    pool: Any = descriptor_pool.DescriptorPool()
    for file in files.values():
        pool.Add(file)
    return pool, files[_ROOT]


def _add_well_known(name: str, files: Files) -> None:
    if name not in files:
        file = FileDescriptorProto.FromString(descriptor_pool.Default().FindFileByName(name).serialized_pb)
        for imported in file.dependency:
            _add_well_known(imported, files)
        files[name] = file


def _compile(text: str, files: Files) -> FileDescriptorProto:
    """For a registry that gives only a schema's text, as Apicurio 2 does."""
    for imported in _IMPORT.findall(text):
        with suppress(KeyError):  # the compiler names it, unless it is in a comment
            _add_well_known(imported, files)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / _ROOT).write_text(text, "utf-8")
        (folder / "imports").write_bytes(FileDescriptorSet(file=files.values()).SerializeToString())
        options = ["-I.", "--descriptor_set_in=imports", "--descriptor_set_out=compiled"]
        command = [sys.executable, "-P", "-m", "grpc_tools.protoc", *options, _ROOT]
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_COMPILE_TIME)
        if ended.returncode:
            raise ValueError(ended.stderr.replace(_ROOT, "line"))
        [file] = FileDescriptorSet.FromString((folder / "compiled").read_bytes()).file
    _put_map_entries_last(file.message_type)
    return file


def _put_map_entries_last(messages: Iterable[DescriptorProto]) -> None:
    """A record's indexes count the messages in the text, and the compiler adds one for each map among them."""
    for message in messages:
        message.nested_type.sort(key=lambda nested: nested.options.map_entry)
        _put_map_entries_last(message.nested_type)
