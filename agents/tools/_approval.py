"""Whether a call needs a person's yes, and what they said."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import ValidationError

from greenroom.runtime import call_function
from greenroom.state import Approval, Step
from greenroom.state._internal import seconds

from ._errors import ToolError, explain

NeedsApproval = bool | Callable[..., bool | Awaitable[bool]]


class NotApprovedError(ToolError, PermissionError):
    """A tool that needs approval did not get it, and was not run."""


class Gate:
    """Stands before one call. Its `tool`, its `workbench`, both or neither may want it approved."""

    def __init__(self, step: Step | None, name: str, tool: Any, workbench: Any, schema: Any) -> None:
        self._step, self._name, self._tool, self._workbench, self._schema = (
            step,
            name,
            tool,
            workbench,
            schema,
        )

    @property
    def answer(self) -> Approval | None:
        ask = self._ask
        return Approval.from_record(ask) if ask and "answer" in ask else None

    @property
    def remark(self) -> str:
        """What the model is told beside the result of a call that was approved."""
        if not (answer := self.answer):
            return ""
        told = f" Their note: {answer.reason}" if answer.reason else ""
        if answer.arguments is not None:
            edited = json.dumps(answer.arguments, ensure_ascii=False, default=str)
            return f"\nA person changed the arguments to {edited} before this ran.{told}"
        return told and f"\nA person approved this call.{told}"

    async def is_needed(self, arguments: Mapping[str, Any]) -> bool:
        """An ask that is on record stands, even if none is needed today."""
        if self._ask or (self._step and self._step.recorder.policy.was_declined(self._step)):
            return True
        rule = getattr(self._workbench, "needs_approval", False)
        if await call_function(partial(rule, self._name, dict(arguments))) if callable(rule) else rule:
            return True
        rule = getattr(self._tool, "needs_approval", False)
        return bool(await call_function(self._bound(rule, arguments)) if callable(rule) else rule)

    async def pass_through(self, title: str) -> None:
        """Return only once a person has said yes."""
        step = self._step
        if step is None:
            raise NotApprovedError(
                f"{self._name} needs approval, which only a Conversation or a durable actor can ask for"
            )
        if not self._ask:
            self._describe(step)
        if not await step.ask("approval", f"Run {title}?"):
            assert self._ask is not None and self.answer is not None
            if "expired" in self._ask:
                raise NotApprovedError(
                    f"Nobody approved this call of {self._name} in time, so it was not run."
                )
            reason = f" Their reason: {self.answer.reason}" if self.answer.reason else ""
            raise NotApprovedError(f"A person declined this call of {self._name}, so it was not run.{reason}")

    async def ask_again(self, title: str, problem: Exception) -> None:
        """The tool's own checks go further than its schema, by which the edit was taken."""
        assert self._step is not None
        self._describe(self._step)
        why = explain(problem, self._tool)
        if isinstance(problem, ValidationError) and why == str(problem):  # which is written for programmers
            faults = ((".".join(map(str, each["loc"])), each["msg"]) for each in problem.errors())
            why = "; ".join(f"{at and f'{at}: '}{text.removeprefix('Value error, ')}" for at, text in faults)
        await self._step.ask_again("approval", f"The tool refused the edited arguments: {why}\nRun {title}?")

    @property
    def _ask(self) -> Mapping[str, Any] | None:
        entry = self._step and self._step.entry
        return entry.asks.get("approval") if entry else None

    def _describe(self, step: Step) -> None:
        limits = (
            getattr(each, "approval_timeout", None)
            for each in (self._tool, self._workbench, step.recorder.policy)
        )
        timeout = seconds(next((limit for limit in limits if limit is not None), None), "approval_timeout")
        schema = self._schema or getattr(self._tool, "schema", {}).get("parameters")
        step.details = {
            "schema": schema,
            "expires": None if timeout is None else step.recorder.policy.now() + timeout,
        }

    def _bound(self, rule: Callable[..., Any], arguments: Mapping[str, Any]) -> partial[Any]:
        """The rule sees what the tool would: defaults, and 5000 where the model wrote "5000"."""
        with suppress(ValidationError):  # an override may yet mend them
            valid = self._tool.args_type().model_validate(arguments)
            fields = type(valid).model_fields
            arguments = {(name in fields and fields[name].alias) or name: value for name, value in valid}
        parameters = inspect.signature(rule).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        return partial(rule, **arguments)
