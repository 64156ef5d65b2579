"""The body fields of every route that renders a conversation."""

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from logprobe.server.http.schemas import Body, Json, Many, Unread
from logprobe.service.chat import Chat


class Message(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)
    role: str
    content: str | Many[Json | str] | None = None
    tool_calls: Many[Json] | None = None


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ReasoningSwitch(Body):
    """OpenAI's `reasoning` object, and SGLang's `reasoning` and `thinking`."""

    unread = Unread(
        # The whole reasoning is given in a summary's place.
        harmless=("summary", "generate_summary"),
        refused=("exclude", "experimental"),
        neutral={
            "context": ("auto",),
            "mode": ("standard",),
            "budget_tokens": (),
            "max_tokens": (),
        },
    )
    effort: Effort | None = Field(None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    enabled: bool | None = Field(None, validation_alias=AliasChoices("enabled", "enable"))
    type: Literal["enabled", "disabled", "adaptive"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_one_value(cls, data: Any) -> Any:
        key = {bool: "enabled", str: "effort"}.get(type(data))
        return {key: data} if key else data

    def is_on(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


def thinking_variables(effort: Effort | None, enabled: bool | None, given: Json) -> Json:
    """The template's variables for a request's switches. Its own `enable_thinking` comes first."""
    variables: Json = {} if effort is None else {"reasoning_effort": effort}
    if enabled is None and effort is not None:
        enabled = effort != "none"
    if enabled is not None:
        variables["enable_thinking"] = given.get("enable_thinking", enabled)
    return variables


class TemplateFields(Body):
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Json = {}
    tools: Many[Json] | None = None
    documents: Many[Json] | None = None

    def chat(self, messages: list[Message], generating: bool, **variables: Any) -> Chat:
        """Builds the service's `Chat`.

        `generating` is the route's default for `add_generation_prompt`.
        """
        opens = self.add_generation_prompt
        if self.documents:
            variables["documents"] = self.documents
        return Chat(
            [message.model_dump(exclude_none=True) for message in messages],
            generating and not self.continue_final_message if opens is None else opens,
            self.continue_final_message,
            self.tools or None,
            self.chat_template,
            self.chat_template_kwargs | variables,
        )


class ThinkingFields(TemplateFields):
    """The template's fields, and each upstream's way to turn reasoning on or off."""

    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    reasoning: ReasoningSwitch | None = None
    thinking: ReasoningSwitch | None = None

    def asked(self, messages: list[Message]) -> Chat:
        """Builds the `Chat` that a model is to answer."""
        effort, enabled = self.reasoning_effort, self.enable_thinking
        given, variables = self.chat_template_kwargs, {}
        for switch, bare in ((self.reasoning, None), (self.thinking, True)):
            effort = (switch and switch.effort) or effort
            if switch and (on := bare if switch.is_on() is None else switch.is_on()) is not None:
                # SGLang's switches also set the variable that Granite's templates read.
                enabled, variables = on, {"thinking": given.get("thinking", on)}
        variables |= thinking_variables(effort, enabled, given)
        return self.chat(messages, generating=True, **variables)
