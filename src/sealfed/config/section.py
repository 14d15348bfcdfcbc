"""The base of every table of settings."""

from typing import Annotated

import pydantic


def one_as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


Names = Annotated[list[str], pydantic.BeforeValidator(one_as_list), pydantic.Field(min_length=1)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
    )
