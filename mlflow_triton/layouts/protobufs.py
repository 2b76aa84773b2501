"""Protobuf classes for the few fields that we read of other projects' formats, without their packages."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def message_class(messages: dict[str, dict[str, tuple[int, str]]]) -> Any:
    """The class of the first message. A field is its number and type: "int64", "Other", or "Other[]"."""
    field, file = descriptor_pb2.FieldDescriptorProto, descriptor_pb2.FileDescriptorProto(name="a", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for label, (number, kind) in fields.items():
            entry = message.field.add(name=label, number=number)
            entry.label, kind = field.LABEL_REPEATED if "[]" in kind else field.LABEL_OPTIONAL, kind.rstrip("[]")
            if kind in messages:
                entry.type, entry.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                entry.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(next(iter(messages))))
