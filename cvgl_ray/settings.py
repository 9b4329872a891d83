"""The base of every group of recipe settings."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Immutable and strict: an unknown key or a non-finite number is refused. A field's docstring is its help."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
