"""The base of flat option sets, which the command line and the flows share."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from nibbleflow.errors import UsageError, summarize


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UsageError(summarize(error).replace("Value error, ", "") + ".") from None
