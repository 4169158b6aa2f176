"""A reward for valid JSON."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, NoReturn

from pydantic import AfterValidator

from sapwood.system.extras import import_extra


def _checked(schema: dict[str, Any]) -> dict[str, Any]:
    library = import_extra("jsonschema", "rewards")
    try:
        library.validators.validator_for(schema).check_schema(schema)
    except library.SchemaError as error:
        raise ValueError(f"this is not a JSON schema: {error.message}") from None
    return schema


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def json_schema(
    completion: str, row: Mapping[str, Any], *, schema: Annotated[dict[str, Any], AfterValidator(_checked)]
) -> dict[str, float]:
    """1 if the whole completion is JSON that fits the schema. A `$ref` is never fetched from the network."""
    try:
        value = json.loads(completion, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return {"reward": 0.0, "is_json": 0.0}
    validator = import_extra("jsonschema", "rewards").validators.validator_for(schema)
    no_remotes = import_extra("referencing", "rewards").Registry()
    return {"reward": float(validator(schema, registry=no_remotes).is_valid(value)), "is_json": 1.0}
