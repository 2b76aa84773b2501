"""Protobuf classes for the few fields that we read of other projects' formats, without their packages."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto


def message_class(messages: dict[str, dict[str, tuple[int, str]]]) -> Any:
    """The class of the first message. A field is its number and type: "int64", "Other", or "Other[]"."""
    file = FileDescriptorProto(name="messages.proto", syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            label = FieldDescriptorProto.LABEL_REPEATED if "[]" in declared else FieldDescriptorProto.LABEL_OPTIONAL
            type_name = declared.removesuffix("[]")
            if type_name in messages:
                message.field.add(name=name, number=number, label=label, type="TYPE_MESSAGE", type_name=f".{type_name}")
            else:
                message.field.add(name=name, number=number, label=label, type=f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(next(iter(messages))))
