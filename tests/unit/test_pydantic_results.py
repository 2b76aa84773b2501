"""A pydantic result gives a caller what `model_dump` gives locally, and no more."""

import datetime as dt
from pathlib import Path

import pytest
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    RootModel,
    computed_field,
    field_serializer,
    model_serializer,
)
from pydantic.dataclasses import dataclass

from mlflow_triton.runtime import codec

pytestmark = pytest.mark.core

SECRET = "hunter2"


class Excluding(BaseModel):
    label: str = "x"
    secret: str = Field(SECRET, exclude=True)


class Computing(BaseModel):
    model_config = ConfigDict(extra="allow")
    side: int = 2

    @computed_field
    def area(self) -> int:
        return self.side**2


class ComputingFromExcluded(Excluding):
    @computed_field
    def length(self) -> int:
        return len(self.secret)


class ComputingFromPrivate(BaseModel):
    _secret: str = PrivateAttr("")

    def model_post_init(self, context):
        self._secret = SECRET

    @computed_field
    def length(self) -> int:
        return len(self._secret)


class Masking(BaseModel):
    card: str = SECRET

    @field_serializer("card")
    def stars(self, card):
        return "*" * len(card)


class Formatting(BaseModel):
    day: dt.date = dt.date(2024, 1, 2)

    @field_serializer("day")
    def text(self, day):
        return day.isoformat()


class Locating(BaseModel):
    file: Path = Path("a.txt")

    @field_serializer("file")
    def text(self, file):
        return str(file)


class Summarising(BaseModel):
    secret: str = SECRET

    @model_serializer
    def summary(self):
        return [len(self.secret)]


class Aliased(BaseModel):
    a: int = Field(1, alias="b")
    b: int = Field(2, alias="a")


class DumpedByAlias(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)
    top_label: str = Field("x", alias="topLabel")


class Scores(RootModel[list[float]]):
    root: list[float] = [0.5]


class User(BaseModel):
    name: str = "ann"


class Login(User):
    password: str = SECRET


@dataclass
class Row:
    label: str = "x"
    secret: str = Field(SECRET, exclude=True)


class Nesting(BaseModel):
    plain: list[Excluding] = [Excluding()]
    computing: ComputingFromExcluded = ComputingFromExcluded()
    narrowed: User = Login()
    row: Row = Row()


KEEP_THEIR_CLASS = [Excluding, Computing, Formatting, Aliased, DumpedByAlias, Scores]
ALL = [*KEEP_THEIR_CLASS, ComputingFromExcluded, ComputingFromPrivate, Masking, Summarising, Nesting]


def returned(value, has_class=True):
    message = codec.dumps(value, result=True)
    return codec.loads(message if has_class else message.replace(__name__.encode(), b"x" * len(__name__)))


@pytest.mark.filterwarnings("error:Pydantic serializer warnings")
@pytest.mark.parametrize("has_class", [True, False])
@pytest.mark.parametrize("kind", [*ALL, Locating])
def test_the_dump_is_the_local_one(kind, has_class):
    assert returned(kind(), has_class).model_dump() == kind().model_dump()


@pytest.mark.parametrize("kind", [*ALL, Row])
def test_what_the_dump_hides_is_not_in_the_reply(kind):
    assert SECRET.encode() not in codec.dumps(kind(), result=True)


@pytest.mark.parametrize("kind", KEEP_THEIR_CLASS)
def test_a_caller_who_has_the_class_gets_it(kind):
    assert type(returned(kind())) is kind


def test_nested_objects_stay_objects():
    assert returned(Nesting(), has_class=False).computing.length == len(SECRET)


def test_a_subclass_in_a_field_of_its_base_stays_an_object():
    class Base(BaseModel):
        label: str = "x"

    class Sub(Base):
        secret: str = SECRET

    class Parent(BaseModel):
        children: list[Base] = [Sub()]

    got = returned(Parent(), has_class=False)
    assert got.children[0].label == "x"
    assert got.model_dump() == Parent().model_dump()


def test_unset_fields_stay_unset():
    assert returned(Aliased(b=5)).model_dump(exclude_unset=True) == {"a": 5}


@pytest.mark.parametrize("kind", ALL)
def test_a_request_carries_the_whole_object(kind):
    assert codec.loads(codec.dumps(kind())) == kind()
