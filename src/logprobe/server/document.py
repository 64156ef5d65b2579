"""The OpenAPI document, with each route's table of fields."""

import re
from collections.abc import Mapping

from pydantic.json_schema import models_json_schema

from logprobe.server.dialects.reply_parts import installed_version
from logprobe.server.http.routing import Route
from logprobe.server.http.schemas import Json

_TREATMENTS = {
    "harmless": "Accepted, since they cannot change the result here",
    "refused": "Refused by name, unless they ask for nothing",
}


def document(routes: Mapping[str, Route]) -> Json:
    bodies = dict.fromkeys(route.body for route in routes.values() if route.body)
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )

    def operation(route: Route) -> Json:
        responses = {
            "200": {"description": "The reply."},
            "4XX": {"description": "An error, with its cause."},
        }
        entry: Json = {
            "tags": [route.group],
            "summary": route.handler.__doc__,
            "description": "",
            "responses": responses,
        }
        if route.body:
            content = {"schema": references[route.body, "validation"], "example": route.example}
            entry["requestBody"] = {"required": True, "content": {"application/json": content}}
            for treatment in ("harmless", "refused"):
                names = sorted(n for n, own in route.body.table().items() if own == treatment)
                entry[f"x-{treatment}-fields"] = names
                if names:
                    listed = ", ".join(f"`{name}`" for name in names)
                    entry["description"] += f"{_TREATMENTS[treatment]}: {listed}.\n\n"
        if names := re.findall(r"{(\w+)", route.paths[0]):
            entry["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in names
            ]
        return entry

    return {
        "openapi": "3.1.0",
        "info": {"title": "logprobe", "version": installed_version()},
        "paths": {
            path.replace(":path", ""): {route.methods[0].lower(): operation(route)}
            for path, route in routes.items()
        },
        "security": [{}, {"key": []}],
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
